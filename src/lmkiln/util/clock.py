"""A stopwatch that stands still while the machine sleeps or the process is suspended."""

import threading
import time
import weakref
from collections.abc import Callable

_TICK = 0.25
_LONGEST_GAP = 2.0  # Eight missed ticks. Even a busy machine lets the thread run sooner.


class AwakeClock:
    """A thread looks at the time four times a second. A long gap in which no CPU time passed was a sleep.

    No system clock does this everywhere: Windows' monotonic clock counts sleep, and all count Ctrl-Z.
    """

    _seconds: float
    _wall: float  # The wall clock and the CPU time at the last reading.
    _cpu: float

    def __init__(self, seconds: float = 0.0) -> None:
        self._lock = threading.Lock()
        self.set(seconds)
        threading.Thread(target=_tick, args=(weakref.WeakMethod(self.now),), daemon=True, name="clock").start()

    def now(self) -> float:
        """Returns the seconds on the clock."""
        with self._lock:
            wall = time.monotonic()
            cpu = time.process_time()
            gap = wall - self._wall
            if gap >= _LONGEST_GAP:  # Either a sleep, or a long call that held the interpreter and used the CPU.
                gap = min(gap, cpu - self._cpu + _TICK)
            self._seconds += gap
            self._wall = wall
            self._cpu = cpu
            return self._seconds

    def set(self, seconds: float) -> None:
        with self._lock:
            self._seconds = seconds
            self._wall = time.monotonic()
            self._cpu = time.process_time()


def _tick(look: weakref.WeakMethod[Callable[[], float]]) -> None:
    """Reads the clock for as long as it exists. The reference is weak, so that this thread does not keep it alive."""
    while now := look():
        now()
        del now
        time.sleep(_TICK)
