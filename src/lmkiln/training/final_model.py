"""Decides which weights become the run's model."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lmkiln.config.plan import Plan
from lmkiln.config.units import parse_duration
from lmkiln.runs.state import TrainState
from lmkiln.scoring.findings import dumped
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.tasks.review import Review
from lmkiln.training import guard
from lmkiln.training.clock import RunClock
from lmkiln.training.evaluator import Evaluator
from lmkiln.training.model_saver import ModelSaver
from lmkiln.training.timetable import Timetable
from lmkiln.training.validation import Validator, prefixed
from lmkiln.training.verdict import Judge
from lmkiln.util.events import Reporter


@dataclass(frozen=True)
class FinalModel:
    """Never lets ruined weights become the model, or replace an earlier one."""

    task: PreparedTask
    plan: Plan
    state: TrainState
    clock: RunClock
    timetable: Timetable
    evaluator: Evaluator
    validator: Validator
    saver: ModelSaver
    reporter: Reporter

    def keep_initial_outputs(self) -> None:
        """Keeps what the base model writes, which the report sets beside what the finished one does."""
        self.reporter.phase("trying the model out", opaque=True)
        with self.evaluator.plain_model() as model:
            self.state.initial_outputs = self.task.recipe.outputs(model, self._review())

    def review_seconds(self) -> float:
        """Returns how much of a time budget must be kept for trying the finished model out."""
        seconds = self._review().budget_seconds
        return self.task.recipe.review_seconds(seconds) if seconds else 0.0

    def _review(self) -> Review:
        total = parse_duration(self.task.options.budget)
        seconds = total.amount if total.is_time else None
        return Review(self.state.initial_outputs, seconds, self.plan.expected_tokens, self.clock.read)

    def save_unvalidated(self) -> bool:
        """Saves the present weights as the run's model, unless they are ruined. Returns whether it did."""
        if not self.validator.gives_numbers():
            return False
        self.saver.save(self.state, {})
        return True

    def save_unless_one_exists(self) -> bool:
        """Does the same, but leaves an earlier model until its successor is known to be sound."""
        return not self.saver.exists() and self.save_unvalidated()

    def choose_and_save(self, last: Metrics, may_average: bool, is_saved: bool) -> dict[str, Any]:
        """Saves the best weights, tuned if the task tunes them, and returns the summary's results.

        `last` are the present weights' metrics, and `is_saved` says that those weights are the model already.
        """
        state = self.state
        judge = Judge(self.task, self.plan, self.evaluator, state, last)
        metrics, kept_step = self.validator.choose(last, state, may_average)
        is_last = kept_step == state.step
        loss = metrics["loss"]
        ends_in_spikes = is_last and state.guard.bad_in_a_row > 1 and guard.is_spike(loss, state.guard)
        if not math.isfinite(loss) or ends_in_spikes:
            if is_saved:
                self.saver.remove()
            raise guard.diverged(f"the final validation loss is {loss:.4g}, so these weights were not saved as a model")
        verdict = judge.verdict(metrics, kept_step)
        if verdict.notice:
            self.reporter.notice(verdict.notice)

        is_tuned = self._tune()
        if is_tuned:
            metrics = self.validator.measure(self.plan.block_length)
        findings = self.validator.findings
        if findings.calibration:
            metrics = metrics | self.task.recipe.calibrate(self.evaluator.model, findings.calibration)
        if is_saved and is_last and not (is_tuned or findings.calibration):
            self.saver.update_card(state, metrics)
        else:
            self.saver.save(state, metrics)
        self.reporter.phase("trying the model out", opaque=True)
        with self.evaluator.plain_model() as model:
            sections = [*findings.sections, *self.task.recipe.sections(model, self._review())]
        self.clock.read()
        return {
            "best_step": kept_step,
            "stopped_early": self.validator.is_out_of_patience(state),
            "diverged": verdict.diverged,
            "worse_than_start": verdict.worse_than_start,
            **prefixed("valid", metrics),
            **prefixed("initial_valid", state.initial_metrics or {}),
            **dumped(sections),
        }

    def _tune(self) -> bool:
        """Lets the task tune the finished model in the time that is left. Returns whether that changed it."""
        if not self.plan.validation.tuning_share:
            return False
        self.reporter.phase("tuning")
        total = parse_duration(self.task.options.budget)
        times = [self.clock.read()]

        def has_time(trials: int) -> bool:
            times.append(self.clock.read())
            trial = max(later - earlier for earlier, later in pairwise(times[-3:]))
            return not total.is_time or times[-1] + (trials + 1) * trial + self.timetable.save_seconds < total.amount

        with self.evaluator.plain_model() as model:
            return self.task.recipe.tune(model, self.plan, has_time)
