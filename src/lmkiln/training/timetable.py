"""Decides when a run validates, saves and writes a sample, from how long each has taken."""

from collections.abc import Iterator
from contextlib import contextmanager

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Validation
from lmkiln.config.units import Duration, parse_duration
from lmkiln.runs.state import TrainState
from lmkiln.training.budget import Budget
from lmkiln.training.clock import RunClock

# The most of a run's time that each may take.
_CHECKPOINT_SHARE = 0.01
_VALIDATION_SHARE = 0.1
_SAMPLE_SHARE = 0.005

_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 30
_VALIDATION_MARGIN = 1.3  # An estimate of how much longer a validation can take than the one before.
_SAMPLE_MARKS = (0.1, 0.3, 0.6)  # Shares of the budget.


class Timetable:
    """`validation_seconds` and `save_seconds` are first guesses, which the real times then replace."""

    def __init__(
        self,
        options: TrainOptions,
        validation: Validation,
        state: TrainState,
        budget: Budget,
        clock: RunClock,
        validation_seconds: float,
        save_seconds: float,
        model_save_seconds: float,
    ) -> None:
        self._options = options
        self._validation = validation
        self._state = state
        self._budget = budget
        self._clock = clock
        self._validation_seconds = validation_seconds
        self._has_validated = False
        self.save_seconds = save_seconds
        self._model_save_seconds = model_save_seconds
        self._saved_at = state.seconds
        self._sample_seconds = 0.0

    def restart_checkpoint_interval(self) -> None:
        """Counts the time to the next checkpoint from now."""
        self._saved_at = self._state.seconds

    @contextmanager
    def timing_validation(self) -> Iterator[None]:
        started = self._clock.read()
        yield
        self._validation_seconds = self._clock.read() - started
        self._has_validated = True
        self._state.validation_seconds += self._validation_seconds

    @contextmanager
    def timing_checkpoint(self) -> Iterator[None]:
        started = self._clock.read()
        yield
        self._saved_at = self._clock.read()
        self.save_seconds = self._saved_at - started

    @contextmanager
    def timing_sample(self) -> Iterator[None]:
        started = self._state.seconds
        yield
        self._sample_seconds += self._clock.read() - started

    def validation_is_due(self, before: TrainState) -> bool:
        """Tells whether to validate after the step that began in the state `before`."""
        if self._options.evaluate_every:
            return _crossed(parse_duration(self._options.evaluate_every), before, self._state)
        if self._budget.total.is_time and not self._can_afford_validation():
            return False
        times = self._validation.times
        return int(self._budget.progress() * times) > int(self._state.progress * times)

    def _can_afford_validation(self) -> bool:
        seconds = self._budget.total.amount
        if self._validation.cost > 1 and not self._has_validated:
            # The cost of decoding can't be guessed well, and the time kept for the end rests on it. So it is measured.
            return self._state.seconds + self._ending_seconds(validations=2) < seconds
        still_to_come = (2 + self._validation.averages) * self._validation_seconds
        return self._state.validation_seconds + still_to_come <= _VALIDATION_SHARE * seconds

    def checkpoint_is_due(self, before: TrainState) -> bool:
        """Tells whether to save after the step that began in the state `before`."""
        if self._state.guard.bad_in_a_row:
            return False  # The weights may be damaged, and saving them would push out a good checkpoint.
        if self._options.checkpoint_every:
            return _crossed(parse_duration(self._options.checkpoint_every), before, self._state)
        interval = max(_LEAST_SECONDS_BETWEEN_CHECKPOINTS, self.save_seconds / _CHECKPOINT_SHARE)
        return self._state.seconds - self._saved_at >= interval

    def milestone_is_due(self, before: TrainState) -> bool:
        """Tells whether to keep a model after the step that began in the state `before`."""
        interval = self._options.keep_every
        return bool(interval) and _crossed(parse_duration(str(interval)), before, self._state)

    def sample_is_due(self, has_validated: bool) -> bool:
        """Tells whether to write a sample, which follows each validation and a few fixed points of the run."""
        state = self._state
        if state.guard.bad_in_a_row or self._sample_seconds > _SAMPLE_SHARE * state.seconds:
            return False
        total = self._budget.total
        # A sample takes about as long as a few steps, which for a large model is much of a short budget.
        if total.is_time and self._budget.step_seconds > _SAMPLE_SHARE * total.amount:
            return False
        if has_validated:
            return True
        return state.seconds > 3 and any(state.progress < mark <= self._budget.progress() for mark in _SAMPLE_MARKS)

    def reserved_seconds(self) -> float:
        """Returns how much of a time budget must be kept for what follows the last step."""
        seconds = self._budget.total.amount
        # An average of weights needs a validation of its own. It exists only after an earlier one.
        is_cheap = self._validation_seconds <= _VALIDATION_SHARE / 2 * seconds
        validations = 2 if self._state.averaged and is_cheap else 1
        tuning = self._validation.tuning_share * (seconds - self._state.leg.start)
        return self._ending_seconds(validations) + tuning

    def _ending_seconds(self, validations: int) -> float:
        """Returns how long this many validations and the last saves may take."""
        model_save = max(self.save_seconds, self._model_save_seconds)  # A checkpoint has no frozen weights.
        return validations * _VALIDATION_MARGIN * self._validation_seconds + self.save_seconds + model_save + 0.2


def _crossed(interval: Duration, before: TrainState, after: TrainState) -> bool:
    """Tells whether a multiple of the interval lies in between. It needs no memory, so resuming can't shift it."""
    return after.used(interval.unit) // interval.amount > before.used(interval.unit) // interval.amount
