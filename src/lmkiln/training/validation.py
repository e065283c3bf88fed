"""Validates. Where a later model can be worse, it keeps the best weights so far, and perhaps their average."""

import math

from torch import Tensor

from lmkiln.config.plan import Plan
from lmkiln.distributed.fsdp import is_sharded, local
from lmkiln.models.builder import are_finite
from lmkiln.runs.state import TrainState
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.evaluator import Evaluator

_QUICK_CHECK_LENGTH = 32
_SHARE_OF_NEWEST = 0.6  # In the moving average. An estimate: the average is kept only if it validates best.


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    """Returns the metrics under names such as `valid_loss`."""
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


class Validator:
    """Scores the model, and keeps `best` and `average` copies of its trained `weights` if the plan wants them."""

    def __init__(self, task: PreparedTask, plan: Plan, evaluator: Evaluator, weights: dict[str, Tensor]) -> None:
        self._task = task
        self._plan = plan
        self._evaluator = evaluator
        self._weights = weights
        self.findings = Findings()  # Of the latest validation, or after `choose` of the chosen weights.
        self.best: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        if plan.validation.keep_best:
            self.best = {name: _copy_to_keep(weight) for name, weight in weights.items()}
        if plan.validation.averages:
            self.average = {name: weight.clone() for name, weight in self.best.items()}

    def measure(self, length: int) -> Metrics:
        """Validates. Weights that are not finite get a loss of NaN, even if the validation data never meets them."""
        with self._evaluator.plain_model() as model:
            metrics = self._task.validate(self._evaluator.eval_step, model, self._plan, length)
        if not self._has_finite_weights():
            metrics["loss"] = math.nan
        metrics, findings = self._evaluator.group.broadcast((metrics, self._task.batches.findings().model_dump()))
        self.findings = Findings(**findings)
        return metrics

    def gives_numbers(self) -> bool:
        """Tells whether the weights, and their loss on two short rows, are finite. It costs little."""
        rows = self._task.batches.dry_batch(2, min(self._plan.block_length, _QUICK_CHECK_LENGTH))
        return self._has_finite_weights() and math.isfinite(self._evaluator.mean_loss(rows))

    def _has_finite_weights(self) -> bool:
        is_finite_here = are_finite(map(local, self._weights.values()))
        return bool(self._evaluator.group.numbers([is_finite_here]).all())

    def track(self, metrics: Metrics, state: TrainState) -> None:
        """Takes the present weights, which scored these metrics, into the best and the average."""
        state.validations_since_best += 1
        if self.best and self._beats(metrics, state.best_metrics):
            state.best_metrics = metrics
            state.best_findings = self.findings
            state.best_step = state.step
            state.validations_since_best = 0
            for name, weight in self._weights.items():
                best = self.best[name]
                local(best).copy_(local(weight).to(best.device))
        if self.average and state.step and math.isfinite(metrics["loss"]):
            state.averaged += 1
            share = 1.0 if state.averaged == 1 else _SHARE_OF_NEWEST
            for name, weight in self._weights.items():
                average = self.average[name]
                local(average).lerp_(local(weight).to(average.device), share)

    def _beats(self, metrics: Metrics, other: Metrics | None) -> bool:
        if not math.isfinite(metrics["loss"]):
            return False
        selection_metric = self._task.recipe.selection_metric
        return other is None or selection_metric(metrics) <= selection_metric(other)

    def is_out_of_patience(self, state: TrainState) -> bool:
        """Tells whether the run should stop early."""
        return 0 < self._plan.validation.patience <= state.validations_since_best

    def choose(self, metrics: Metrics, state: TrainState, may_average: bool) -> tuple[Metrics, int | None]:
        """Puts in place the best of the last weights, the best earlier ones and the average.

        Returns its metrics and its step, which for the average is None. The state stays as the last checkpoint has it.
        """
        if not self.best:
            return metrics, state.step
        state = state.model_copy()
        if self._is_level_with_best(metrics, state):
            return metrics, state.step
        self.track(metrics, state)
        if may_average and state.averaged > 1:
            self._load(self.average)
            averaged = self.measure(self._plan.block_length)
            if self._beats(averaged, state.best_metrics):
                return averaged, None
        if state.best_metrics is None:
            return metrics, state.step
        self._load(self.best)
        self.findings = state.best_findings
        return state.best_metrics, state.best_step

    def _is_level_with_best(self, metrics: Metrics, state: TrainState) -> bool:
        """Tells whether the last weights trail the best by no more than chance would have them, on so few examples."""
        recipe = self._task.recipe
        margin = recipe.selection_margin(metrics) if self._plan.fine_tuning else 0.0
        if not (margin and state.best_metrics and math.isfinite(metrics["loss"])):
            return False
        return recipe.selection_metric(metrics)[0] < recipe.selection_metric(state.best_metrics)[0] + margin

    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            local(weight).copy_(local(weights[name]))
        self._evaluator.device.end_graph()


def _copy_to_keep(weight: Tensor) -> Tensor:
    """Returns a copy that is off the device, unless it is only a rank's share."""
    if is_sharded(weight):
        return weight.detach().clone()
    return weight.detach().cpu().clone()
