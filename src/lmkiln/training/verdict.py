"""Compares the end of a run with its beginning, so that one that did harm never looks like a success."""

import math
from dataclasses import dataclass

from lmkiln.config.plan import Plan
from lmkiln.runs.state import TrainState
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training import guard
from lmkiln.training.evaluator import Evaluator

_NOISE_OF_ONE_BATCH = 0.02  # An estimate, as a share of an untrained model's loss.


@dataclass(frozen=True)
class Verdict:
    """What the summary and the user are told of a run's outcome."""

    diverged: bool = False  # Of the last weights.
    worse_than_start: bool = False  # Of those that are kept.
    notice: str | None = None


class Judge:
    """Gives a run's verdict. It must be made while the last weights, which scored `last`, are still in place.

    Only a base model is validated before training. For a new one that would take time from the budget, so its first
    step's loss stands in, unless the task knows what an untrained model scores.
    """

    def __init__(self, task: PreparedTask, plan: Plan, evaluator: Evaluator, state: TrainState, last: Metrics) -> None:
        self._task = task
        self._plan = plan
        self._state = state
        self._last = last
        # A solved head is the run's own work, so such a run began with an untrained one.
        validated_start = None if plan.head_examples else state.initial_metrics
        self._start = validated_start or task.recipe.untrained_metrics(plan)
        self._chance_loss = math.log(plan.model.vocab_size)
        if self._start:
            self._start_loss = self._start["loss"]
        elif state.first_step:
            self._start_loss = state.first_step.loss
        else:
            self._start_loss = self._chance_loss
        self._diverged = self._has_diverged(evaluator)

    def _has_diverged(self, evaluator: Evaluator) -> bool:
        """Tells whether the loss has risen on the training data too. Overfitting raises only the validation loss."""
        loss = self._last["loss"]
        first = self._state.first_step
        if not loss <= 10 * (abs(self._start_loss) + 1):  # Far beyond what overfitting does, or not a number.
            return True
        if first is None or not _has_risen(self._start_loss, loss):
            return False
        batch = self._task.batches.batch(self._plan, first.position, first.blocks, first.length)
        return _has_risen(first.loss, evaluator.mean_loss(batch))

    def _is_worse(self, kept: Metrics) -> bool:
        """Tells whether the kept weights are worse than those that the run began with."""
        if self._diverged:
            return kept["loss"] > self._start_loss
        if self._start:  # The loss can rise while the task's own metric improves.
            selection_metric = self._task.recipe.selection_metric
            return kept["loss"] > self._start_loss and selection_metric(kept) > selection_metric(self._start)
        # A start from counts has fitted the training text, so its first loss says little about other text.
        limit = max(self._start_loss, self._chance_loss) if self._plan.bigram_tokens else self._start_loss
        return kept["loss"] > limit + _NOISE_OF_ONE_BATCH * abs(limit)

    def verdict(self, kept: Metrics, kept_step: int | None) -> Verdict:
        """Judges the weights that become the run's model, by their metrics. An average of weights has no step."""
        is_worse = (kept_step == 0 and not self._plan.head_examples) or self._is_worse(kept)
        if not (self._diverged or is_worse):
            return Verdict()
        start = f"{self._start_loss:.4g}" if self._start else f"about {self._start_loss:.4g}"
        change = f"the validation loss went from {start} to {self._last['loss']:.4g}"
        if kept_step == self._state.step:
            model = "The saved model is worse than the one that the run began with."
        elif kept_step == 0 and self._plan.head_examples:
            model = "The saved model is the base with its solved head, from before the first step."
        elif kept_step == 0:
            model = "No step improved on the model that the run began with, so that is the one saved."
        else:
            which = "an average of earlier weights" if kept_step is None else f"that of step {kept_step:,}"
            model = f"The saved model is {which}, with a loss of {kept['loss']:.4g}."
        if self._diverged:
            return Verdict(True, is_worse, f"Training has diverged: {change}. {model}\n{guard.ADVICE}")
        advice = "Try more data, a lower rate (--optimizer.lr), or validation data that is more like the training data."
        return Verdict(False, True, f"The run ended worse than it began: {change}. {model}\n{advice}")


def _has_risen(before: float, after: float) -> bool:
    """Tells whether a loss has risen by more than noise, or is no longer a number."""
    return not after <= before + 0.1 * abs(before) + 0.1
