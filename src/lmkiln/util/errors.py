"""The errors that lmkiln raises on purpose. Each maps to an exit status."""

import difflib
import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType


class LmkilnError(Exception):
    """A failure that lmkiln can explain. The message holds the cause and what to do."""

    status = 1


class InputError(LmkilnError):
    """The data or the options are wrong."""

    status = 2


class Unreachable(InputError):
    """A server of data did not answer, however long lmkiln waited. Trying again later may work."""


class Stopped(LmkilnError):
    """A signal stopped the work, after whatever could be saved was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest right spelling, with a leading space, or else nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, which may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else ""


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Says how to install an optional library that is missing, without the cost of importing one that is there."""
    if importlib.util.find_spec(module) is None:
        import_extra(module, extra, purpose)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which could not be imported ({error}).\n"
            f'Install it with: pip install "lmkiln[{extra}]"'
        ) from error
