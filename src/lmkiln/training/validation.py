"""Validates, and keeps the best weights so far where a later model can be worse."""

import math

from lmkiln.config.plan import Plan
from lmkiln.tasks.base import Metrics, Task
from lmkiln.training.state import TrainState
from lmkiln.training.stepping import Stepper


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


class Validator:
    def __init__(self, task: Task, plan: Plan, stepper: Stepper) -> None:
        self._task, self._plan, self._stepper, self._weights = task, plan, stepper, stepper.optimizer.parameters
        self.best = {name: x.detach().cpu().clone() for name, x in self._weights.items() if plan.validation.keep_best}

    def measure(self, length: int) -> Metrics:
        return self._task.validate(self._stepper.assess, self._plan, length)

    def is_best(self, metrics: Metrics, state: TrainState) -> bool:
        badness = self._task.badness
        return math.isfinite(metrics["loss"]) and (
            state.best_metrics is None or badness(metrics) <= badness(state.best_metrics)
        )

    def keep_if_best(self, metrics: Metrics, state: TrainState) -> None:
        if self.best and self.is_best(metrics, state):
            state.best_metrics, state.best_step = metrics, state.step
            for name, weight in self._weights.items():
                self.best[name].copy_(weight.detach())

    def restore_best(self) -> None:
        for name, weight in self._weights.items():
            weight.detach().copy_(self.best[name])
