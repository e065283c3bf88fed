"""A stopwatch that stands still while the machine sleeps or the process is suspended."""

import threading
import time
import weakref
from collections.abc import Callable

_TICK = 0.25
_LONGEST_GAP = 2.0


class AwakeClock:
    """A thread looks at the time four times a second. A long gap in which no CPU time passed was a sleep.

    No system clock does this everywhere: Windows' monotonic clock counts sleep, and all count Ctrl-Z.
    """

    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds, self._wall, self._cpu = seconds, time.monotonic(), time.process_time()
        self._lock = threading.Lock()
        threading.Thread(target=_tick, args=(weakref.WeakMethod(self.now),), daemon=True, name="clock").start()

    def now(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            gap = wall - self._wall
            self._seconds += gap if gap < _LONGEST_GAP else min(gap, cpu - self._cpu + _TICK)
            self._wall, self._cpu = wall, cpu
            return self._seconds

    def set(self, seconds: float) -> None:
        with self._lock:
            self._seconds, self._wall, self._cpu = seconds, time.monotonic(), time.process_time()


def _tick(look: weakref.WeakMethod[Callable[[], float]]) -> None:
    while now := look():
        now()
        del now
        time.sleep(_TICK)
