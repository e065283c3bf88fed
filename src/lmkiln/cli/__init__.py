"""The command line: parse, call, print."""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from lmkiln import __version__
from lmkiln.cli import catalog, completion
from lmkiln.cli.signals import unwinding_on_signals
from lmkiln.cli.streams import flush_streams, open_streams, print_error
from lmkiln.supervisor.failures import explaining
from lmkiln.util.errors import LmkilnError


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    open_streams()
    status = 0
    try:
        # A broken pipe means that the reader, such as `head`, has seen enough.
        with unwinding_on_signals(), explaining(), suppress(BrokenPipeError):
            status = _run(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()  # A result that can't be written is a failure.
        return status
    except LmkilnError as error:
        print_error(str(error) if error.status > 128 else f"Error: {error}")
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        flush_streams()


def _run(words: list[str]) -> int:
    """Imports the parser and the commands late, so that what needs neither answers at once."""
    first, *rest = words or ["--help"]
    if first in ("-h", "--help", "help"):
        print(catalog.overview())
        raise SystemExit(0)
    if first == "--version":
        print(f"lmkiln {__version__}")
        raise SystemExit(0)
    if first == "--completion":
        print(completion.script(" ".join(rest)))
        return 0
    if first == "--complete":
        print(*completion.completions(rest), sep="\n")
        return 0
    from lmkiln.cli.parser import parse

    invocation = parse(words)
    from lmkiln.cli.commands import run

    return run(invocation)
