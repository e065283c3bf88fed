"""Compares the end of a run with its beginning, so that one that did harm never looks like a success."""

import math
from dataclasses import dataclass

from lmkiln.config.plan import Plan
from lmkiln.runs.state import TrainState
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training import guard
from lmkiln.training.step import Stepper

_NOISE_OF_ONE_BATCH = 0.02  # As a share of an untrained model's loss.


@dataclass(frozen=True)
class Verdict:
    diverged: bool = False  # Of the last weights.
    worse_than_start: bool = False  # Of those that are kept.
    notice: str | None = None


class Judge:
    """Only a base model is validated before training. For a new one that would take time from the budget, so its
    first step's loss stands in, unless the task knows what an untrained model scores."""

    def __init__(self, task: PreparedTask, plan: Plan, stepper: Stepper, state: TrainState, last: Metrics) -> None:
        """Made while the last weights, which scored `last`, are still in place."""
        self._task = task
        self._plan = plan
        self._state = state
        self._last = last
        self._start = state.initial_metrics or task.recipe.untrained_metrics(plan)
        self._chance_loss = math.log(plan.model.vocab_size)
        if self._start:
            self._start_loss = self._start["loss"]
        else:
            self._start_loss = state.first_step.loss if state.first_step else self._chance_loss
        self._diverged = self._has_diverged(stepper)

    def _has_diverged(self, stepper: Stepper) -> bool:
        """Overfitting also raises the validation loss. Only divergence raises the loss on the training data too."""
        loss = self._last["loss"]
        first = self._state.first_step
        if not loss <= 10 * (abs(self._start_loss) + 1):  # Far beyond what overfitting does, or not a number.
            return True
        if first is None or not _has_risen(self._start_loss, loss):
            return False
        batch = self._task.batches.batch(self._plan, first.position, first.blocks, first.length)
        return _has_risen(first.loss, stepper.eval_step(batch)[0] / max(1, batch.targets))

    def _is_worse(self, kept: Metrics) -> bool:
        if self._diverged:
            return kept["loss"] > self._start_loss
        if self._start:  # The loss can rise while the task's own metric improves.
            return kept["loss"] > self._start_loss and self._task.recipe.selection_metric(
                kept
            ) > self._task.recipe.selection_metric(self._start)
        # A start from counts has fitted the training text, so its first loss says little about other text.
        limit = max(self._start_loss, self._chance_loss) if self._plan.bigram_tokens else self._start_loss
        return kept["loss"] > limit + _NOISE_OF_ONE_BATCH * abs(limit)

    def verdict(self, kept: Metrics, kept_step: int | None) -> Verdict:
        """`kept` are the metrics of the weights that become the run's model. An average of weights has no step."""
        is_worse = kept_step == 0 or self._is_worse(kept)
        if not (self._diverged or is_worse):
            return Verdict()
        change = (
            f"the validation loss went from {'' if self._start else 'about '}{self._start_loss:.4g} "
            f"to {self._last['loss']:.4g}"
        )
        if kept_step == self._state.step:
            model = "The saved model is worse than the one that the run began with."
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
    """By more than noise. Not-a-number counts too."""
    return not after <= before + 0.1 * abs(before) + 0.1
