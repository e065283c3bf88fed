"""Vectors for tokens, fitted to counts of which tokens occur together.

The exponents, rates and passes here are estimates. The races in benchmarks/race.py measure them only together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.kernels.matmuls import Matmuls

_PASSES = 10  # How often refining goes over the table.
_PARTS = 16  # How many steps a pass takes.
_PRIOR_COUNT = 20  # How many sightings of a token it takes to outweigh the overall frequencies.


def count_bigrams(passages: Iterable[np.ndarray], size: int) -> Tensor:
    """Returns how often each column's token follows each row's, as a [size, size] table."""
    counts = np.zeros(size * size, np.float32)
    for ids in passages:
        np.add.at(counts, ids[:-1].astype(np.int64) * size + ids[1:], np.float32(1))
    return torch.from_numpy(counts).view(size, size)


def fit_bigrams(counts: Tensor, width: int, matmuls: Matmuls) -> tuple[Tensor, Tensor]:
    """Returns a vector for each row and each column, whose dot products are logits. It overwrites the counts."""
    seen = counts.sum(1, keepdim=True) + _PRIOR_COUNT
    overall = counts.sum(0) + 0.5
    overall /= overall.sum()
    following = counts.add_(_PRIOR_COUNT * overall).div_(seen)
    inputs, outputs = _factorise(following, seen**0.35, overall, width)
    return _refine(inputs, outputs, following, seen**0.75 / (seen**0.75).sum(), matmuls)


def normalised(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[1:], eps=1e-6)


def _factorise(following: Tensor, row_weights: Tensor, overall: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns a first fit, by a low-rank SVD of the pointwise mutual information in which frequent tokens weigh more.

    The last dimension is alike in all inputs, and carries the overall frequencies.
    """
    pmi = (following / overall).add_(0.1).log_()
    column_weights = overall**0.35
    pmi -= (pmi @ overall)[:, None]
    column_means = overall @ pmi
    pmi -= column_means
    left, values, right = torch.svd_lowrank(pmi.mul_(row_weights).mul_(column_weights), min(width - 1, len(pmi)), 1)
    inputs = left / row_weights * values.sqrt()
    outputs = right / column_weights[:, None] * values.sqrt()
    scale = _rms(inputs)
    padding = (0, width - len(values))
    inputs = F.pad(inputs / scale, padding)
    outputs = F.pad(outputs * scale, padding)
    constant = 0.7 * width**0.5
    bias = overall.log() + column_means
    inputs[:, -1] = constant
    outputs[:, -1] = (bias - bias.mean()) / constant
    return normalised(inputs), outputs * _rms(inputs)


def _rms(vectors: Tensor) -> Tensor:
    return vectors.square().mean().sqrt() + 1e-12


def _refine(
    inputs: Tensor, outputs: Tensor, following: Tensor, weights: Tensor, matmuls: Matmuls
) -> tuple[Tensor, Tensor]:
    """Improves the vectors with Adam on the real cross-entropy, taking one part of the rows at a time."""
    parts = [inputs[first::_PARTS].clone().requires_grad_() for first in range(_PARTS)]
    multiply = matmuls.multiply
    optimizer = torch.optim.Adam([{"params": parts}, {"params": [outputs]}], betas=(0.6, 0.95), eps=1e-12, fused=True)
    input_group, output_group = optimizer.param_groups
    for step in range(_PASSES * _PARTS):
        first = step % _PARTS
        warmup = min(1, (step + 1) / 6)
        decay = min(1, 2 * (1 - step / (_PASSES * _PARTS)))
        input_group["lr"] = 0.3 * decay
        output_group["lr"] = 0.008 * warmup * decay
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
    """Returns how often each row's token is in a source whose target has each column's, as a [size, size] table.

    Each target token is shared out between its source's tokens, most to those at a like place in the sentence.
    """
    counts = np.zeros(size * size, np.float32)
    by_lengths: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for source, target in pairs:
        by_lengths[len(source), len(target)].append(source + target)
    for (source_length, target_length), rows in by_lengths.items():
        ids = np.array(rows)
        source_places = (np.arange(source_length) + 0.5) / source_length
        target_places = (np.arange(target_length) + 0.5) / target_length
        shares = np.exp(-4 * np.abs(source_places[:, None] - target_places), dtype=np.float32)
        cells = ids[:, :source_length, None] * size + ids[:, None, source_length:]
        np.add.at(counts, cells.ravel(), np.tile((shares / shares.sum(0)).ravel(), len(ids)))
    return torch.from_numpy(counts).view(size, size)


def fit_partners(counts: Tensor, width: int) -> Tensor:
    """Returns a vector for each token, near those of its likely translations, or zero if it was never counted."""
    as_source = counts.sum(1, keepdim=True)
    as_target = counts.sum(0)[:, None]
    pmi = counts.mul_(as_source.sum()).div_(as_source + 1).div_(as_target.T + 1).log1p_()
    pmi.mul_((as_source + 1) ** 0.25).mul_((as_target.T + 1) ** 0.25)
    left, values, right = torch.svd_lowrank(pmi, min(width + 1, len(pmi)), 2)
    # The first direction says only how common a token is.
    vectors = ((left * as_source + right * as_target) * values.sqrt())[:, 1:]
    return normalised(F.pad(vectors, (0, width - vectors.shape[1])))
