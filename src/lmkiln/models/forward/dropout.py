"""Dropout that costs little on a CPU, which draws random numbers one at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class KeptRows(NamedTuple):
    """Says which rows of a larger matrix a tensor holds."""

    numbers: Tensor
    total: int


def quick_dropout(x: Tensor, rate: float, kept: KeptRows | None = None) -> Tensor:
    """Applies dropout to [tokens, features]. On a CPU, its rate is rounded to a multiple of 1/256.

    There, with `kept`, each row gets the draws that it would get in the larger matrix.
    """
    rows = kept.total if kept else x.shape[0]
    if not x.is_cpu or rows * x.shape[1] % 8:
        return F.dropout(x, rate)
    # Each random number serves eight values.
    draws = torch.randint(-(2**63), 2**63 - 1, (rows * x.shape[1] // 8,)).view(torch.uint8).view(rows, x.shape[1])
    if kept:
        draws = draws.index_select(0, kept.numbers)
    dropped = min(255, max(1, round(256 * rate)))
    return x * (draws >= dropped).to(x.dtype).mul_(256 / (256 - dropped))
