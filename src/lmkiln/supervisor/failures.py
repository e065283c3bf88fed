"""Explains what a disk, a file's name or a lack of memory can make any call raise.

The command line, the public functions and the worker each use this once, so no other code has to catch these errors.
"""

import errno
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.files.provenance import STAGING_PREFIX
from lmkiln.util.own_code import own_error

P = ParamSpec("P")
T = TypeVar("T")
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FIX_FOR_PATH = {
    errno.EACCES: "Change its permissions, or choose another place.",
    errno.EPERM: "Change its permissions, or choose another place.",
    errno.EROFS: "Choose a place that can be written.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EILSEQ: "Choose another name.",
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "A part of the path is a file.",
    errno.EEXIST: "Move it, or choose another place.",
    errno.EISDIR: "Name a file.",
    errno.ELOOP: "Check the links in the path.",
}
_TOKENIZER_REFUSALS = ("TextEncodeInput must be", "TextInputSequence must be")
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")  # tokenizers and safetensors give the number only in their message.


@contextmanager
def explaining() -> Iterator[None]:
    """Raises an error's explanation in its place. An error in the user's own code keeps its traceback."""
    try:
        yield
    except Exception as error:
        clearer = explanation(error)
        if clearer is None or clearer is error or own_error(error):
            raise
        raise clearer from error


def explained(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a public function, or a generator, with `explaining`."""

    def iterate(*arguments: P.args, **options: P.kwargs) -> Any:
        with explaining():
            yield from cast(Iterator[Any], function(*arguments, **options))

    if inspect.isgeneratorfunction(function):
        return wraps(function)(iterate)
    return explaining()(function)


def explanation(error: Exception) -> LmkilnError | None:
    """Returns an error that gives the cause and the fix, or None for what may be a bug."""
    if isinstance(error, LmkilnError):
        return error
    if is_lack_of_memory(error):
        return LmkilnError("Out of memory. Close other programs, or use a smaller model, batch or input.")
    if system_error := _system_error(error):
        return _explain_system_error(system_error)
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        around = error.object[max(0, error.start - 60) : error.end + 60]
        return InputError(f"This name or text is not UTF-8: {around.strip()}\nRename the file, or convert the text.")
    if isinstance(error, TypeError) and str(error).startswith(_TOKENIZER_REFUSALS):
        return InputError("A prompt or another given text is not a string of valid UTF-8. Convert it.")
    if isinstance(error, ValueError) and "embedded null" in str(error):
        return InputError("A path holds a NUL character, which no file's name can. Remove it.")
    if isinstance(error, RuntimeError) and "Could not determine home directory" in str(error):
        return InputError("A path begins with ~, but names no user's home folder. Give the full path.")
    return None


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Tells whether the error or one of its causes is a lack of memory. Compilers and FSDP wrap such errors."""
    if "lmkiln.devices.device" not in sys.modules:  # This is no time to import torch.
        return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    from lmkiln.devices.device import is_out_of_memory

    while error and not is_out_of_memory(error):
        error = error.__cause__ or error.__context__
    return error is not None


def is_full_disk(error: Exception) -> bool:
    system_error = _system_error(error)
    return system_error is not None and system_error.errno in _FULL_DISK


def _system_error(error: Exception) -> OSError | None:
    """Returns the operating system's error behind this one, if there is any."""
    if isinstance(error, OSError):
        return error
    if found := _RUST_ERROR.search(str(error)):
        number = int(found[1])
        return OSError(number, os.strerror(number))
    return None


def _explain_system_error(error: OSError) -> LmkilnError:
    cause = str(error.strerror or error).rstrip(".")
    place = _place_of(error)
    if error.errno in _FULL_DISK:
        return LmkilnError(f"Can't write to {place}: {cause}. The disk may be full: free some space, and try again.")
    if error.errno in _FIX_FOR_PATH:
        return InputError(f"Can't use {place}: {cause}. {_FIX_FOR_PATH[error.errno]}")
    return LmkilnError(f"Can't use {place}: {cause}.")


def _place_of(error: OSError) -> str:
    """Names the path as the user knows it: a rename's target, and for a staged file its folder."""
    name = error.filename2 or error.filename
    if not isinstance(name, str | bytes | os.PathLike):
        return "a file"
    path = os.fsdecode(name)
    folder, is_staged, _ = path.partition(STAGING_PREFIX)
    return str(Path(folder).absolute()) if is_staged else path
