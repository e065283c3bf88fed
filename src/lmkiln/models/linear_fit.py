"""Fits a linear layer to fixed features, to convergence: logistic or ridge regression, as the loss has it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]  # From outputs and labels to the loss, summed over the rows.

# On half the squared weights of standardised features. Beside a summed loss, the best depends little on the rows.
_PENALTIES = (3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)
_MOST_ROWS_TO_CHOOSE = 2000
_HELD_OUT_ONE_IN = 5
_FEWEST_ROWS_TO_CHOOSE = 20
_USUAL_PENALTY = 30.0
# A penalty that ranks the classes best leaves the outputs too timid. So each is judged at its best magnification.
_MAGNIFICATIONS = (1.0, 1.2, 1.5, 2.0, 3.0)
# L-BFGS's, when it starts from the fit of a nearby penalty.
_ITERATIONS_TO_CHOOSE = 10
_ITERATIONS_TO_FINISH = 20


class Linear(NamedTuple):
    weight: Tensor  # [outputs, features]
    bias: Tensor


def fit_linear(features: Tensor, labels: Tensor, loss: Loss, outputs: int, has_bias: bool) -> Linear:
    """Returns the layer with the least penalised loss. Some held-out rows choose the penalty."""
    mean = features.mean(0) * has_bias
    deviation = features.std(0, correction=0)
    # A feature that hardly varies holds only rounding, which must not be scaled up.
    deviation = deviation.clamp(min=max(0.1 * float(deviation.mean()), 1e-4))
    standard = (features - mean) / deviation
    if has_bias:  # A large constant, so that the penalty hardly touches its weight.
        constant = features.shape[1] ** 0.5
        standard = torch.cat([standard, standard.new_full((len(standard), 1), constant)], 1)

    # Along these axes the features are uncorrelated, so that scaling each one is all that L-BFGS needs to be quick.
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
    problem = _Problem(standard @ axes, labels, variances.clamp(min=0), loss)
    penalty, start = problem.choose_penalty(outputs)
    weights = axes @ problem.solve(penalty, start, _ITERATIONS_TO_FINISH)

    weight = weights[: len(mean)].T / deviation
    bias = constant * weights[-1] - weight @ mean if has_bias else weights.new_zeros(outputs)
    return Linear(weight, bias)


class _Problem(NamedTuple):
    features: Tensor
    labels: Tensor
    variances: Tensor
    loss: Loss

    def choose_penalty(self, outputs: int) -> tuple[float, Tensor]:
        """Weakens the penalty for as long as that helps. Returns the last that did, and the weights that it gave."""
        weights = self.features.new_zeros(self.features.shape[1], outputs)
        if len(self.features) < _FEWEST_ROWS_TO_CHOOSE:
            return _USUAL_PENALTY, weights
        rows = torch.randperm(len(self.features), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS_TO_CHOOSE]
        count = len(rows) // _HELD_OUT_ONE_IN
        held_out = self._of_rows(rows[:count])
        fitted = self._of_rows(rows[count:])
        best = (_USUAL_PENALTY, weights)
        least = torch.inf
        for penalty in _PENALTIES:
            weights = fitted.solve(penalty, weights, _ITERATIONS_TO_CHOOSE)
            loss = held_out.least_loss(weights)
            if not loss < least:
                break
            best = (penalty, weights)
            least = loss
        return best

    def least_loss(self, weights: Tensor) -> float:
        outputs = self.features @ weights
        mean = outputs.mean(0)
        factors = _MAGNIFICATIONS if outputs.shape[1] > 1 else [1.0]  # A score is not calibrated afterwards.
        return min(float(self.loss(mean + factor * (outputs - mean), self.labels)) for factor in factors)

    def _of_rows(self, rows: Tensor) -> "_Problem":
        return self._replace(features=self.features[rows], labels=self.labels[rows])

    @torch.enable_grad()
    def solve(self, penalty: float, start: Tensor, iterations: int) -> Tensor:
        """Returns the weights, [features, outputs], that L-BFGS reaches from `start`."""
        rows = len(self.features)
        curvature = 0.25 / start.shape[1]  # About the loss's, for one output of one row.
        scale = (curvature * self.variances + penalty / rows).rsqrt()[:, None]
        scaled = (start / scale).contiguous().requires_grad_()
        optimizer = torch.optim.LBFGS([scaled], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def penalised_loss() -> Tensor:
            optimizer.zero_grad()
            weights = scaled * scale
            total = (self.loss(self.features @ weights, self.labels) + penalty / 2 * weights.square().sum()) / rows
            total.backward()
            return total

        optimizer.step(penalised_loss)
        return scaled.detach() * scale
