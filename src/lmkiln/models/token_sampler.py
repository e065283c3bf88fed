"""Draws a few hundred tokens to stand for the whole vocabulary in a softmax, as Jean et al. (2015) do."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_FLATTENING = 0.75  # The power of a token's count that its chance follows, as in word2vec.


class TokenSample(NamedTuple):
    """The drawn `tokens`, and for every token of the vocabulary its place among them and its chance of being drawn.

    A token that was not drawn has the place after the last.
    """

    tokens: Tensor
    places: Tensor
    log_chances: Tensor


class TokenSampler:
    """Draws `size` different tokens. The commonest are in every sample."""

    def __init__(self, counts: Tensor | np.ndarray, size: int) -> None:
        self.size = min(size, len(counts))
        chances = _chances((torch.as_tensor(counts).double() + 1) ** _FLATTENING, self.size)
        self._ends = chances.cumsum(0)[:-1]
        self.log_chances = chances.log().float()

    def draw(self, seed: int) -> TokenSample:
        """Lays the chances end to end, and takes the tokens under points that are one apart."""
        offset = torch.rand((), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        numbers = torch.arange(self.size)
        tokens = torch.searchsorted(self._ends, offset + numbers, right=True)
        places = torch.full(self.log_chances.shape, self.size)
        places[tokens] = numbers
        return TokenSample(tokens, places, self.log_chances)


def _chances(weights: Tensor, total: int) -> Tensor:
    """Returns chances that add up to `total`, and follow the weights except where that would take them past 1."""
    is_certain = torch.zeros(len(weights), dtype=torch.bool)
    while True:
        scale = (total - is_certain.sum()) / weights[~is_certain].sum()
        chances = (weights * scale).where(~is_certain, 1)
        if not (chances > 1).any():
            return chances
        is_certain |= chances > 1
