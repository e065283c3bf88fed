"""The standard streams, which may be closed, full or without a reader."""

import io
import os
import sys
from contextlib import suppress


def open_streams() -> None:
    """Makes the output UTF-8, and puts the null device in the place of a stream that is closed.

    Otherwise the next file to be opened would get that stream's descriptor, and with it whatever is printed.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def flush_streams() -> None:
    """Drops output that can't be written. Python would try it again at exit, and end with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_error(message: str) -> None:
    """Prints on standard error, if that can be written."""
    from lmkiln.api.display import printable

    with suppress(OSError):  # The exit status still tells.
        print(printable(message), file=sys.stderr)
