"""Vectors for tokens, fitted to counts of which tokens occur together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.kernels.matmuls import Matmuls

_PASSES, _PARTS = 10, 16
_PRIOR_COUNT = 20  # How many sightings of a token it takes to outweigh the overall frequencies.


def count_bigrams(passages: Iterable[np.ndarray], size: int) -> Tensor:
    counts = np.zeros(size * size, np.float32)
    for ids in passages:
        np.add.at(counts, ids[:-1].astype(np.int64) * size + ids[1:], np.float32(1))
    return torch.from_numpy(counts).view(size, size)


def fit_bigrams(counts: Tensor, width: int, matmuls: Matmuls) -> tuple[Tensor, Tensor]:
    """A vector for each row and each column, whose products are the columns' logits. It overwrites the counts."""
    seen = counts.sum(1, keepdim=True) + _PRIOR_COUNT
    overall = counts.sum(0) + 0.5
    overall /= overall.sum()
    following = counts.add_(_PRIOR_COUNT * overall).div_(seen)
    inputs, outputs = _factorise(following, seen**0.35, overall, width)
    return _refine(inputs, outputs, following, seen**0.75 / (seen**0.75).sum(), matmuls)


def normalised(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[1:], eps=1e-6)


def _factorise(following: Tensor, row_weights: Tensor, overall: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Frequent tokens weigh more. The last dimension is alike in all inputs, and carries the overall frequencies."""
    lift, column_weights = (following / overall).add_(0.1).log_(), overall**0.35
    lift -= (lift @ overall)[:, None]
    lift -= (usual := overall @ lift)
    left, values, right = torch.svd_lowrank(lift.mul_(row_weights).mul_(column_weights), min(width - 1, len(lift)), 1)
    inputs, outputs = left / row_weights * values.sqrt(), right / column_weights[:, None] * values.sqrt()
    spread, constant = _spread(inputs), 0.7 * width**0.5
    inputs, outputs = (F.pad(side, (0, width - len(values))) for side in (inputs / spread, outputs * spread))
    bias = overall.log() + usual
    inputs[:, -1], outputs[:, -1] = constant, (bias - bias.mean()) / constant
    return normalised(inputs), outputs * _spread(inputs)


def _spread(vectors: Tensor) -> Tensor:
    return vectors.square().mean().sqrt() + 1e-12


def _refine(
    inputs: Tensor, outputs: Tensor, following: Tensor, weights: Tensor, matmuls: Matmuls
) -> tuple[Tensor, Tensor]:
    """Descends the real loss, on one part of the rows at a time."""
    parts, multiply = [inputs[first::_PARTS].clone().requires_grad_() for first in range(_PARTS)], matmuls.multiply
    optimizer = torch.optim.Adam([{"params": parts}, {"params": [outputs]}], betas=(0.6, 0.95), eps=1e-12, fused=True)
    for step in range(_PASSES * _PARTS):
        first, factor = step % _PARTS, min(1, 2 * (1 - step / (_PASSES * _PARTS)))
        for group, rate in zip(optimizer.param_groups, (0.3, 0.008 * min(1, (step + 1) / 6)), strict=True):
            group["lr"] = rate * factor
        optimizer.zero_grad()
        with torch.enable_grad():
            hidden = normalised(parts[first])
        error = multiply(hidden, outputs.T).softmax(1).sub_(following[first::_PARTS])
        outputs.grad = multiply(error.T, hidden * weights[first::_PARTS])
        hidden.backward(multiply(error, outputs))
        optimizer.step()
    for first, part in enumerate(parts):
        inputs[first::_PARTS] = normalised(part)
    return inputs, outputs


def count_partners(pairs: Sequence[tuple[list[int], list[int]]], size: int) -> Tensor:
    """Each target token is shared out between its source's tokens, most to those at a like place in the sentence."""
    counts = np.zeros(size * size, np.float32)
    alike: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for source, target in pairs:
        alike[len(source), len(target)].append(source + target)
    for (first, second), rows in alike.items():
        ids, places = np.array(rows), [(np.arange(length) + 0.5) / length for length in (first, second)]
        shares = np.exp(-4 * np.abs(places[0][:, None] - places[1]), dtype=np.float32)
        cells = ids[:, :first, None] * size + ids[:, None, first:]
        np.add.at(counts, cells.ravel(), np.tile((shares / shares.sum(0)).ravel(), len(ids)))
    return torch.from_numpy(counts).view(size, size)


def fit_partners(counts: Tensor, width: int) -> Tensor:
    """A vector for each token, near those of its likely translations. Zero for one that was never counted."""
    as_source, as_target = counts.sum(1, keepdim=True), counts.sum(0)[:, None]
    lift = counts.mul_(as_source.sum()).div_(as_source + 1).div_(as_target.T + 1).log1p_()
    lift.mul_((as_source + 1) ** 0.25).mul_((as_target.T + 1) ** 0.25)
    left, values, right = torch.svd_lowrank(lift, min(width + 1, len(lift)), 2)
    # The first direction says only how common a token is.
    vectors = ((left * as_source + right * as_target) * values.sqrt())[:, 1:]
    return normalised(F.pad(vectors, (0, width - vectors.shape[1])))
