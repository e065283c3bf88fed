"""Lets SIGTERM and SIGHUP end a command as Ctrl-C does, so that half-written files are removed."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from lmkiln.util.signals import handling_signals


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turns these signals into SystemExit within the block.

    Training sets its own handler for SIGTERM while it runs, so that it can save first.
    """
    handlers = {signal.SIGTERM: _unwind}
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        handlers[signal.SIGHUP] = _terminate
    with handling_signals(handlers):
        yield


def _unwind(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A scheduler may send it again, which must not cut the cleaning short.
    raise SystemExit(128 + number)


def _terminate(number: int, _frame: object) -> None:
    signal.raise_signal(signal.SIGTERM)
