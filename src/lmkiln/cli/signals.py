"""Lets SIGTERM and SIGHUP end a command as Ctrl-C does, so that half-written files are removed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Training sets its own handler for SIGTERM while it runs, so that it can save first."""
    handlers = {signal.SIGTERM: _unwind}
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        handlers[signal.SIGHUP] = _terminate
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items() if is_main}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _unwind(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A scheduler may send it again, which must not cut the cleaning short.
    raise SystemExit(128 + number)


def _terminate(number: int, _frame: object) -> None:
    signal.raise_signal(signal.SIGTERM)
