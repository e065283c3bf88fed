"""Starts a small decoder as the best bigram model that its width can hold.

Its blocks start as the identity, so the embedding and output layer alone decide its first predictions. Fitting
those to a table of counts costs a second or so, and saves the many steps that would find the same by sampling.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.building import Model

_STEPS = 30
_PRIOR_COUNT = 20  # How many sightings of a token it takes to outweigh the overall frequencies.


def start_from_bigrams(model: Model, passages: Iterable[np.ndarray], seed: int) -> None:
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    counts = _count_pairs(passages, len(embedding))
    seen = counts.sum(1, keepdim=True)
    overall = (counts.sum(0) + 0.5) / (seen.sum() + 0.5 * len(counts))
    following = counts.add_(_PRIOR_COUNT * overall).div_(seen + _PRIOR_COUNT)
    torch.manual_seed(seed)
    inputs, outputs = _factorise(following, overall, embedding.shape[1])
    _refine(inputs, outputs, following, (seen + 1) / (seen + 1).sum())
    with torch.no_grad():
        embedding.copy_(_normalised(inputs))
        output.copy_(outputs)


def _count_pairs(passages: Iterable[np.ndarray], size: int) -> Tensor:
    counts = np.zeros(size * size, np.int64)
    for ids in passages:
        counts += np.bincount(ids[:-1].astype(np.int64) * size + ids[1:], minlength=size * size)
    return torch.from_numpy(counts.astype(np.float32)).view(size, size)


def _normalised(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[1:], eps=1e-6)


def _factorise(following: Tensor, overall: Tensor, width: int) -> tuple[Tensor, Tensor]:
    logits = (following + 0.1 * overall).log_()
    left, values, right = torch.svd_lowrank(logits.sub_(logits.mean(1, keepdim=True)), min(width, len(logits)), 1)
    inputs, outputs = (F.pad(side * values.sqrt(), (0, width - len(values))) for side in (left, right))
    return _normalised(inputs), outputs * inputs.square().mean().sqrt()


def _refine(inputs: Tensor, outputs: Tensor, following: Tensor, weights: Tensor) -> None:
    """The factorisation fits rare pairs as closely as common ones. Descending the real loss mends that."""
    inputs.requires_grad_()
    rates = (0.15, 0.02)
    optimizer = torch.optim.Adam([{"params": [inputs]}, {"params": [outputs]}], betas=(0.8, 0.95), eps=1e-12)
    for step in range(_STEPS):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(1, (step + 1) / 3, 2 * (1 - step / _STEPS))
        hidden = _normalised(inputs)
        with torch.no_grad():
            error = (hidden @ outputs.T).softmax(1).sub_(following)
            outputs.grad = error.T @ (hidden * weights)
        inputs.grad = None
        hidden.backward((error @ outputs) * weights)
        optimizer.step()
