"""Temporary signal handlers."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def handling_signals(handlers: Mapping[signal.Signals, Callable[[int, object], None]]) -> Iterator[None]:
    """Sets these handlers within the block. Outside the main thread, where Python allows none, it does nothing."""
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
