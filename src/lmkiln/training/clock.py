"""The one clock by which all ranks decide."""

from collections.abc import Callable

from lmkiln.distributed.group import Group
from lmkiln.runs.state import TrainState
from lmkiln.util.clock import AwakeClock


class RunClock:
    """Reads rank 0's time. The same exchange tells every rank whether any has been asked to stop."""

    def __init__(self, state: TrainState, stopwatch: AwakeClock, group: Group, should_stop: Callable[[], bool]) -> None:
        self._state = state
        self._stopwatch = stopwatch
        self._group = group
        self._should_stop = should_stop
        self.is_stopping = False

    def read(self) -> float:
        """Brings `state.seconds` and `is_stopping` up to date, and returns the time. All ranks must call it at once."""
        seconds, stopping = self._group.numbers([self._stopwatch.now(), self._should_stop()]).T
        self._state.seconds = float(seconds[0])
        self.is_stopping = bool(stopping.any())
        return self._state.seconds
