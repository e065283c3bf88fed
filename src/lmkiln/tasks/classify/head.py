"""Solves for a new head on a trained model's frozen features, which takes steps thousands of examples to match."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model, output_layer
from lmkiln.models.compilation import layers_of
from lmkiln.models.linear_fit import fit_linear
from lmkiln.tasks.batch_source import EvalStep
from lmkiln.tasks.classify.loss import ClassifierLoss, summed_loss

# Within this spread around this centre, tanh, ReLU and GELU are all close to a line.
_CENTRE = 0.5
_SPREAD = 0.2
# The mean costs the whole of the last layer. On banking77, more rows than these hardly improved the map to it.
_ROWS_WITH_MEANS = 1500
_RIDGE = 0.1  # Of the mean variance. It did best there on held-out rows, from 0.01 to 1.
_MOST_SENSITIVITY = 0.13  # Times the log of the classes. It did well on held-out rows of SST-2 and banking77.


class Softening(NamedTuple):
    """Draws a solved output layer's logits towards the best constant ones, so that the layers below it can be trained.

    A solved head magnifies small differences between states, and with them each step's change to those states. The
    first steps would wreck it. Softened, it ranks the classes much as before, and training sharpens it again.
    """

    factor: float = 1.0
    bias: Tensor | None = None

    @torch.no_grad()
    def apply(self, output: nn.Linear) -> None:
        output.weight *= self.factor
        if self.bias is not None:
            output.bias.copy_(self.bias)


def solve_head(
    objective: ClassifierLoss,
    eval_step: EvalStep,
    batches: Iterable[Batch],
    has_time: Callable[[], bool],
    units: tuple[float, float] | None,
) -> Softening:
    """Sets the head from as many of the batches as there is time for. `units` are a score's offset and scale."""
    output = output_layer(objective.model)
    hidden = _hidden_layer(objective.model)
    first_layer = hidden or output
    states = []
    means = []
    labels = []
    rows = 0
    for batch in batches:
        with objective.giving_inputs_of(first_layer, with_means=bool(hidden) and rows < _ROWS_WITH_MEANS):
            found = torch.as_tensor(eval_step(batch)[1], dtype=torch.float32)
        states.append(found[:, : first_layer.in_features])
        means.append(found[:, first_layer.in_features :])
        labels.append(batch.labels)
        rows += len(found)
        if not has_time():
            break

    features = torch.cat(states)
    if not features.isfinite().all():  # The first step meets the same trouble, and explains it.
        return Softening()
    size = float(features.square().mean().sqrt())
    if hidden:
        _estimate_means(hidden, features, torch.cat([part for part in means if part.numel()]))
        features = objective.through_head(features, hidden, output)
    targets = torch.from_numpy(np.concatenate(labels))
    if units:
        targets = (targets - units[0]) / units[1]
    _fit_output(output, features, targets)

    # The sensitivity is how far a logit moves when each state moves at random, by the states' own size.
    weight = output.weight.detach()
    slopes = weight @ hidden.weight.detach() if hidden else weight
    sensitivity = size * float(slopes.norm(dim=1).mean())
    most = _MOST_SENSITIVITY * math.log(max(2, output.out_features))
    if sensitivity <= most:
        return Softening()
    factor = most / sensitivity
    bias = _constant_logits(targets, output.out_features) - factor * weight.cpu() @ features.cpu().mean(0)
    return Softening(factor, None if output.bias is None else bias)


def _constant_logits(targets: Tensor, outputs: int) -> Tensor:
    """Returns the best outputs of a model that can't read the text. Each class counts as seen once more."""
    if targets.ndim == 2:
        return ((targets.sum(0) + 1) / (len(targets) + 2)).logit()
    if outputs == 1:
        return targets.mean(0, keepdim=True)
    logits = (targets.bincount(minlength=outputs) + 1).log()
    return logits - logits.mean()


def _hidden_layer(model: Model) -> nn.Linear | None:
    """Returns the trained layer between the backbone's states and the output layer, such as BERT's pooler."""
    in_layers = {module for layer in layers_of(model) for module in layer.modules()}
    *_, layer, output = (module for module in model.modules() if isinstance(module, nn.Linear))
    is_square = layer.in_features == layer.out_features == output.in_features == model.config.hidden_size
    is_trained = layer.bias is not None and layer.bias.requires_grad
    return layer if is_square and is_trained and layer not in in_layers else None


@torch.no_grad()
def _estimate_means(layer: nn.Linear, states: Tensor, means: Tensor) -> None:
    """Sets the layer to estimate the mean of a text's states from the one state that the stock head reads.

    The mean tells texts apart better, and ridge regression finds the map with no labels. `means` are of the first rows.
    """
    centre = states.mean(0)
    inputs = (states[: len(means)] - centre).double()
    targets = (means - means.mean(0)).double()
    gram = inputs.T @ inputs
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram))
    # Where the rows say nothing, the state is passed on as it is.
    like_size = (targets.norm() + 1e-6) / (inputs.norm() + 1e-6)
    weight = torch.linalg.solve(gram + ridge, inputs.T @ targets + like_size * ridge).T
    spread = (inputs @ weight.T).square().mean().sqrt()
    weight *= _SPREAD / max(float(spread), 0.01 * float(like_size))  # Texts that are all alike have none.
    layer.weight.copy_(weight)
    layer.bias.copy_(_CENTRE - weight @ centre.double())


def _fit_output(output: nn.Linear, features: Tensor, targets: Tensor) -> None:
    device = output.weight.device if output.weight.is_cuda else "cpu"
    has_bias = output.bias is not None
    solved = fit_linear(features.to(device), targets.to(device), summed_loss, output.out_features, has_bias)
    output.weight.detach().copy_(solved.weight)
    if has_bias:
        output.bias.detach().copy_(solved.bias)
