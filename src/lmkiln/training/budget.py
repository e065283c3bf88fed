"""How far through its budget a run is, and the batch and learning rate that go with that."""

import math

from lmkiln.config.plan import Plan, Schedule
from lmkiln.config.units import Duration, format_seconds, parse_duration
from lmkiln.runs.state import Leg, TrainState
from lmkiln.tasks.prepared_task import PreparedTask

_REWARM_SHARE = 0.05  # Of a later leg. An estimate, of the order of a first leg's warm-up.
_FEW_STEPS = 10
# A long row needs more attention for each token, and new memory. On a CPU, that has taken half as long again.
_LONG_STEP_MARGIN = 1.6


class Budget:
    """A time budget ends with the clock or at the plan's limit on passes. The schedule follows whichever is nearer.

    A leg is one pass through the schedule. Resuming with another budget starts a new one.
    """

    def __init__(self, state: TrainState, plan: Plan, task: PreparedTask) -> None:
        self._state = state
        self._plan = plan
        self._batches = task.batches
        self._as_written = task.options.budget
        self.total = parse_duration(self._as_written)
        self._most_passes = math.inf  # Steps, tokens and epochs are asked for by name, and never cut.
        if plan.pass_limit and self.total.is_time:
            self._most_passes = plan.pass_limit.passes
        self._counts_epochs = _counts_epochs(task, plan)
        self._reserved_seconds = 0.0
        self.step_seconds = 0.0  # Of a step of the usual size.
        self.next_step_size = 1.0

    def has_changed(self) -> bool:
        """Tells whether the run has been resumed with another budget."""
        return self.total != parse_duration(self._state.leg.budget)

    def start_new_leg(self) -> None:
        """Starts the schedule again, over what the new budget adds."""
        state = self._state
        start_factor = state.factor if state.step else None
        state.leg = Leg(budget=self._as_written, start=state.used(self.total.unit), start_factor=start_factor)
        state.progress = 0.0
        state.last_row = None
        state.validations_since_best = 0

    def start_schedule_now(self) -> None:
        """Keeps the time that starting or compiling has taken out of a time budget's schedule."""
        if self.total.is_time:
            self._state.leg.start = self._state.seconds

    def reserve(self, seconds: float) -> None:
        """Keeps so much of a time budget for the last validation and save."""
        self._reserved_seconds = seconds

    def count_epochs(self) -> None:
        """Brings `state.epochs` up to date."""
        if self._counts_epochs:
            self._state.epochs = self._state.position / self._batches.blocks_per_epoch(self._plan)

    def time_step(self, seconds: float) -> None:
        """Takes a step's duration into the moving average that predicts the next one's."""
        seconds /= self.next_step_size
        self.step_seconds = 0.7 * self.step_seconds + 0.3 * seconds if self.step_seconds else seconds

    def progress(self) -> float:
        """Returns how far the current leg has come, from 0 to 1."""
        state = self._state
        if not state.step:  # Starting may have used up a time budget, and the one step must still count.
            return 0.0
        end = self.total.amount
        if self.total.is_time:
            end -= self._reserved_seconds
        share = (state.used(self.total.unit) - state.leg.start) / max(end - state.leg.start, 1e-9)
        return min(1.0, max(state.progress, share, state.epochs / self._most_passes))

    def share_used(self) -> float:
        """Returns how far the whole run has come, from 0 to 1, for display."""
        state = self._state
        return min(1.0, max(state.used(self.total.unit) / self.total.amount, state.epochs / self._most_passes))

    def is_spent(self) -> bool:
        """Tells whether there is no room for another step."""
        state = self._state
        if state.epochs >= self._most_passes:
            return True
        if self.total.is_time:
            return not self.has_time_for(self.next_step_size)
        return state.used(self.total.unit) >= self.total.amount

    def has_time_for(self, size: float) -> bool:
        """Tells whether a step of so many times the usual tokens would end in time. The first is always taken."""
        state = self._state
        seconds = size * self.step_seconds * (_LONG_STEP_MARGIN if size > 2 else 1)
        return not state.step or state.seconds + seconds < self.total.amount - self._reserved_seconds

    def closing_notices(self) -> list[str]:
        """Returns what to tell the user of a budget that proved too short, or too long for the data."""
        state = self._state
        notices = []
        if self.total.is_time and state.step < _FEW_STEPS and self.is_spent() and not self._plan.head_examples:
            notices.append(
                f"The budget of {self._as_written} left time for fewer than {_FEW_STEPS} steps, so the model has "
                "learnt little. Resume the run with a larger --budget."
            )
        if state.epochs >= self._most_passes:
            notices.append(
                f"The budget of {state.leg.budget} was more than this data could use: training ended at "
                f"{format_seconds(state.seconds)}, after {state.epochs:.0f} passes. "
                + self._plan.advice_on_small_data(state.epochs)
            )
        return notices

    def next_shape(self) -> tuple[int, int]:
        """Returns the next step's blocks and row length. The last step takes only the blocks that are left."""
        state = self._state
        plan = self._plan
        state.stage = max(state.stage, sum(stage.start <= self.progress() for stage in plan.stages) - 1)
        stage = plan.stages[state.stage]
        left = math.inf
        if self.total.unit == "epochs":
            left = self.total.amount * self._batches.blocks_per_epoch(plan) - state.position
        elif self.total.unit == "tokens":
            left = (self.total.amount - state.tokens) / plan.tokens_per_block
        blocks = min(self._batches.blocks_in_step(plan, state.position, stage.tokens), left)
        return max(1, math.ceil(blocks)), stage.length

    def rate_factor(self, blocks: int) -> float:
        """Returns the next step's learning rate as a share of its peak."""
        return _decay(self._plan.schedule, self.progress()) * self._warmup_factor(blocks)

    def _warmup_factor(self, blocks: int) -> float:
        state = self._state
        warmup = self._plan.schedule.warmup
        if state.leg.start_factor is not None:  # A later leg rises from where the last one ended.
            rewarmed = min(1.0, self._share_of_later_leg(blocks) / _REWARM_SHARE)
            return state.leg.start_factor + (1 - state.leg.start_factor) * rewarmed
        if isinstance(warmup, str):
            duration = parse_duration(warmup)
            return min(1.0, (state.used(duration.unit) + self._one_step(duration, blocks)) / duration.amount)
        if warmup:
            return min(1.0, (self.progress() + self._share_of_one_step(blocks)) / warmup)
        return 1.0

    def _share_of_later_leg(self, blocks: int) -> float:
        """Returns how much of the leg the next step completes.

        The limit on passes counts earlier legs too, so under it `progress` starts above 0 and can't serve.
        """
        state = self._state
        if math.isinf(self._most_passes):
            return self.progress() + self._share_of_one_step(blocks)
        seconds_at_limit = state.seconds * self._most_passes / state.epochs  # At the pace so far.
        length = min(self.total.amount, seconds_at_limit) - state.leg.start
        return (state.seconds + self._one_step(self.total, blocks) - state.leg.start) / max(length, 1e-9)

    def _share_of_one_step(self, blocks: int) -> float:
        share = self._one_step(self.total, blocks) / max(self.total.amount - self._state.leg.start, 1e-9)
        if math.isinf(self._most_passes):  # A stream would have to be read through to count its blocks.
            return share
        return max(share, blocks / self._batches.blocks_per_epoch(self._plan) / self._most_passes)

    def _one_step(self, measure: Duration, blocks: int) -> float:
        """Returns the size of a step of so many blocks, in the unit of `measure`."""
        if measure.unit == "epochs":
            return blocks / self._batches.blocks_per_epoch(self._plan)
        if measure.unit == "tokens":
            return blocks * self._plan.tokens_per_block
        if measure.unit == "steps":
            return 1
        return max(self.step_seconds, 1e-3)


def _counts_epochs(task: PreparedTask, plan: Plan) -> bool:
    """Tells whether the run counts epochs. A stream must be read through for that, so only if an option needs it."""
    options = task.options
    amounts = (options.budget, options.evaluate_every, options.checkpoint_every, plan.schedule.warmup)
    return not task.data.is_stream or any("epoch" in str(amount).lower() for amount in amounts)


def _decay(schedule: Schedule, progress: float) -> float:
    """Returns the schedule's factor without its warm-up."""
    if schedule.name == "constant":
        return 1.0
    flat = schedule.flat
    if isinstance(schedule.warmup, float):
        flat = max(flat, schedule.warmup)
    remaining = min(1.0, (1 - progress) / (1 - flat))
    if schedule.name == "cosine":
        return (1 - math.cos(math.pi * remaining)) / 2
    return remaining
