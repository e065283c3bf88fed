"""The losses over a whole batch of vectors. Each is summed over the batch's queries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.data.batching.batch import NO_TARGET


def batch_loss(vectors: Tensor, batch: Any, temperature: float) -> Tensor:
    """Returns the loss of a batch from `batch_of_pairs`, whose arrays are tensors."""
    units = F.normalize(vectors, dim=1)
    numbers = batch.extra["text_number"]
    passages = (batch.labels == NO_TARGET).nonzero()[:, 0]
    # A passage has no label, and a query's passage is missing only from a part of a batch, in a trial of the compiler.
    queries, right = (batch.labels[:, None] == numbers[passages]).nonzero().unbind(1)
    if not len(queries):
        return 0 * units.sum()
    if "score" in batch.extra:
        cosines = (units[queries] * units[passages[right]]).sum(1)
        return len(queries) * _cosent(cosines / temperature, batch.extra["score"][queries])
    logits = units[queries] @ units[passages].T / temperature
    is_no_negative = _other_answers(numbers[queries], numbers[passages], right)
    return F.cross_entropy(logits.masked_fill(is_no_negative, -torch.inf), right, reduction="sum")


def _other_answers(queries: Tensor, passages: Tensor, right: Tensor) -> Tensor:
    """Returns a mask of [queries, passages], given the numbers of their texts and each query's right column.

    It marks the passages that the same query has in other pairs, and one that is the query's own text.
    """
    distinct, which = queries.unique(return_inverse=True)
    answers: Tensor = distinct[:, None] == passages
    answers[which, right] = True
    return answers.index_select(0, which).scatter_(1, right[:, None], False)


def _cosent(logits: Tensor, scores: Tensor) -> Tensor:
    """Returns CoSENT's loss, which wants pairs with higher scores to be closer. So the scores may have any scale."""
    excess = (logits[:, None] - logits)[scores[:, None] < scores]
    return F.pad(excess, (1, 0)).logsumexp(0)
