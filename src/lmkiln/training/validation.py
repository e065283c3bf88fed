"""Validates. Where a later model can be worse, it keeps the best weights so far, and perhaps their average."""

import math

from torch import Tensor

from lmkiln.config.plan import Plan
from lmkiln.distributed.fsdp import is_sharded, local
from lmkiln.models.builder import are_finite
from lmkiln.runs.state import TrainState
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.step import Stepper

_SHARE_OF_NEWEST = 0.6


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _kept(weight: Tensor) -> Tensor:
    """Off the device, unless it is only a rank's share."""
    return (weight.detach() if is_sharded(weight) else weight.detach().cpu()).clone()


def _beside(weight: Tensor, kept: Tensor) -> Tensor:
    return local(weight).to(kept.device)


class Validator:
    def __init__(self, task: PreparedTask, plan: Plan, stepper: Stepper) -> None:
        self._task, self._plan, self._stepper, self._weights = task, plan, stepper, stepper.optimizer.parameters
        self.best = {name: _kept(x) for name, x in self._weights.items() if plan.validation.keep_best}
        self.average = {name: x.clone() for name, x in self.best.items() if plan.validation.averages}

    def measure(self, length: int) -> Metrics:
        """Weights that are not finite get a loss of NaN, even if the validation data never meets them."""
        with self._stepper.plain_model() as model:
            metrics = self._task.validate(self._stepper.eval_step, model, self._plan, length)
        if not self._has_finite_weights():
            metrics["loss"] = math.nan
        return self._stepper.group.broadcast(metrics)

    def _has_finite_weights(self) -> bool:
        return bool(self._stepper.group.numbers([are_finite(map(local, self._weights.values()))]).all())

    def gives_numbers(self) -> bool:
        """Whether the weights, and their loss on two rows, are finite. It costs far less than validating."""
        rows = self._task.batches.dry_batch(2, self._plan.block_length)
        return self._has_finite_weights() and math.isfinite(self._stepper.eval_step(rows)[0])

    def beats(self, metrics: Metrics, other: Metrics | None) -> bool:
        selection_metric = self._task.recipe.selection_metric
        return math.isfinite(metrics["loss"]) and (
            other is None or selection_metric(metrics) <= selection_metric(other)
        )

    def note(self, metrics: Metrics, state: TrainState) -> None:
        """Takes account of the present weights, which scored these metrics."""
        state.validations_since_best += 1
        if self.best and self.beats(metrics, state.best_metrics):
            state.best_metrics, state.best_step, state.validations_since_best = metrics, state.step, 0
            for name, weight in self._weights.items():
                local(self.best[name]).copy_(_beside(weight, self.best[name]))
        if self.average and state.step and math.isfinite(metrics["loss"]):
            state.averaged += 1
            for name, weight in self._weights.items():
                share = 1.0 if state.averaged == 1 else _SHARE_OF_NEWEST
                local(self.average[name]).lerp_(_beside(weight, self.average[name]), share)

    def is_out_of_patience(self, state: TrainState) -> bool:
        return 0 < self._plan.validation.patience <= state.validations_since_best

    def choose(self, metrics: Metrics, state: TrainState, may_average: bool) -> tuple[Metrics, int | None]:
        """Puts in place the best of the last weights, the best earlier ones and the average. Returns its metrics
        and its step, which for the average is None. The state stays as the last checkpoint has it."""
        if not self.best:
            return metrics, state.step
        state = state.model_copy()
        self.note(metrics, state)
        if may_average and state.averaged > 1:
            self._load(self.average)
            if self.beats(averaged := self.measure(self._plan.block_length), state.best_metrics):
                return averaged, None
        if state.best_metrics is None:
            return metrics, state.step
        self._load(self.best)
        return state.best_metrics, state.best_step

    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            local(weight).copy_(local(weights[name]))
        self._stepper.device.end_graph()
