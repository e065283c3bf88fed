"""How far through its budget a run is, and the learning rate that goes with that."""

import math

from lmkiln.config.plan import Plan, Schedule
from lmkiln.config.units import Duration, format_seconds, parse_duration
from lmkiln.runs.state import TrainState
from lmkiln.tasks.prepared_task import PreparedTask

_REWARM_SHARE = 0.05


class Budget:
    """A time budget ends with the clock or at the plan's limit on passes. The schedule follows whichever is nearer."""

    def __init__(self, state: TrainState, plan: Plan, task: PreparedTask) -> None:
        self._state, self._plan, self._task = state, plan, task
        self.total = parse_duration(state.leg.budget)
        self._most_passes = _most_passes(plan, self.total)
        self.reserve_seconds = 0.0  # For the last evaluation and save.
        self.step_seconds = 0.0

    def progress(self) -> float:
        """From 0 to 1 over the current leg."""
        if not self._state.step:  # Starting may have used up a time budget, and the one step must still count.
            return 0.0
        state, end = self._state, self.total.amount - (self.reserve_seconds if self.total.is_time else 0)
        share = (state.used(self.total.unit) - state.leg.start) / max(end - state.leg.start, 1e-9)
        return min(1.0, max(state.progress, share, state.epochs / self._most_passes))

    def why_unused(self) -> str | None:
        """What to tell the user, if the limit on passes has ended the run."""
        state = self._state
        if state.epochs < self._most_passes:
            return None
        return (
            f"The budget of {state.leg.budget} was more than this data could use: training ended at "
            f"{format_seconds(state.seconds)}, after {state.epochs:.0f} passes. "
            + self._plan.advice_on_small_data(state.epochs)
        )

    def is_spent(self) -> bool:
        state = self._state
        if state.epochs >= self._most_passes:
            return True
        if self.total.is_time:
            end = self.total.amount - self.reserve_seconds
            return state.step > 0 and state.seconds + self.step_seconds >= end
        return state.used(self.total.unit) >= self.total.amount

    def next_shape(self) -> tuple[int, int]:
        """Blocks and row length. The last step takes only the blocks that the budget has left."""
        state, plan = self._state, self._plan
        state.stage = max(state.stage, sum(stage.start <= self.progress() for stage in plan.stages) - 1)
        stage, left = plan.stages[state.stage], math.inf
        if self.total.unit == "epochs":
            left = self.total.amount * self._task.batches.blocks_per_epoch(plan) - state.position
        elif self.total.unit == "tokens":
            left = (self.total.amount - state.tokens) / plan.tokens_per_block
        return max(
            1, math.ceil(min(self._task.batches.blocks_in_step(plan, state.position, stage.tokens), left))
        ), stage.length

    def rate_factor(self, blocks: int) -> float:
        """The next step's rate as a share of its peak."""
        state, schedule = self._state, self._plan.schedule
        factor = _decay(schedule, self.progress())
        if state.leg.start_factor is not None:
            rewarmed = min(1.0, self._share_of_later_leg(blocks) / _REWARM_SHARE)
            return factor * (state.leg.start_factor + (1 - state.leg.start_factor) * rewarmed)
        if isinstance(schedule.warmup, str):
            warmup = parse_duration(schedule.warmup)
            return factor * min(1.0, (state.used(warmup.unit) + self._one_step(warmup, blocks)) / warmup.amount)
        if schedule.warmup:
            return factor * min(1.0, (self.progress() + self._share_of_one_step(blocks)) / schedule.warmup)
        return factor

    def _share_of_later_leg(self, blocks: int) -> float:
        """After the next step. The limit counts earlier legs' passes too, so under it `progress` starts above 0."""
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
        return max(share, blocks / self._task.batches.blocks_per_epoch(self._plan) / self._most_passes)

    def _one_step(self, measure: Duration, blocks: int) -> float:
        if measure.unit == "epochs":
            return blocks / self._task.batches.blocks_per_epoch(self._plan)
        sizes = {
            "seconds": max(self.step_seconds, 1e-3),
            "steps": 1,
            "tokens": blocks * self._plan.tokens_per_block,
        }
        return sizes[measure.unit]


def _most_passes(plan: Plan, total: Duration) -> float:
    """Steps, tokens and epochs are asked for by name, and never cut."""
    return plan.pass_limit.passes if plan.pass_limit and total.is_time else math.inf


def share_used(state: TrainState, plan: Plan, total: Duration) -> float:
    """From 0 to 1 over the whole run, to show."""
    return min(1.0, max(state.used(total.unit) / total.amount, state.epochs / _most_passes(plan, total)))


def _decay(schedule: Schedule, progress: float) -> float:
    if schedule.name == "constant":
        return 1.0
    flat = max(schedule.flat, schedule.warmup if isinstance(schedule.warmup, float) else 0)
    remaining = min(1.0, (1 - progress) / (1 - flat))
    return (1 - math.cos(math.pi * remaining)) / 2 if schedule.name == "cosine" else remaining


def crossed(interval: Duration, before: TrainState, after: TrainState) -> bool:
    """Whether a multiple of the interval lies in between. It needs no memory, so resuming can't shift it."""
    return after.used(interval.unit) // interval.amount > before.used(interval.unit) // interval.amount
