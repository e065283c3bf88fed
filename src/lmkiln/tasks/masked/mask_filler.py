"""Fills an encoder's masks."""

from collections.abc import Sequence

import numpy as np
import torch

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch, padded
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.forward.encoder import encoder_loss

_CANDIDATES = 5  # As many as transformers' fill-mask pipeline gives.
_TOKENS_AT_ONCE = 4096
Candidates = list[tuple[int, float]]  # Ids with their probabilities, likeliest first.


@torch.no_grad()
def fill_masks(
    model: Model, tokenizer: TextTokenizer, texts: Sequence[list[int]]
) -> list[tuple[list[int], list[Candidates]]]:
    """Returns each text with its masks filled, and each mask's candidates. A long text is seen a context at a time."""
    template = tokenizer.single
    context = context_of(model.config)
    room = context - template.size
    windows = (ids[start : start + room] for ids in texts for start in range(0, len(ids), room))
    rows = [template.fill(window, [], context)[0] for window in windows if tokenizer.mask_id in window]
    found = iter(_candidates(model, tokenizer, rows) if rows else [])
    results = []
    for ids in texts:
        masks = [next(found) for token in ids if token == tokenizer.mask_id]
        best = (candidates[0][0] for candidates in masks)
        results.append(([next(best) if token == tokenizer.mask_id else token for token in ids], masks))
    return results


def _candidates(model: Model, tokenizer: TextTokenizer, rows: list[list[int]]) -> list[Candidates]:
    """Returns the likeliest ordinary tokens for each mask of the rows, in order."""
    ids = padded(rows, tokenizer.pad_id)
    real = padded([[1] * len(row) for row in rows], 0)
    starts = np.where(real, 0, real.sum(1, keepdims=True))
    batch = Batch(ids, np.where(ids == tokenizer.mask_id, 0, NO_TARGET), starts, {"attention_mask": real})
    objective = encoder_loss(model, Setup()).eval()
    found: list[Candidates] = []
    for part in batch.split(_TOKENS_AT_ONCE):
        probabilities = objective.logits(part).softmax(1)[:, : tokenizer.size]
        probabilities[:, tokenizer.special_ids] = 0
        shares, tokens = probabilities.topk(_CANDIDATES)
        found += (list(zip(*each, strict=True)) for each in zip(tokens.tolist(), shares.tolist(), strict=True))
    return found
