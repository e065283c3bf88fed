"""Cross-entropy and its gradient in one kernel. A row of logits is still in the cache when it is read again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# On an H100, these came within a tenth of the quickest sizes tried, for vocabularies of 8,000 to 150,000.
BLOCK = 8192
WARPS = 16
_RUN = tl.constexpr(8)  # The logits that a thread loads at once.
_LEAST = tl.constexpr(-1e30)  # With minus infinity, a run that is all padding would give NaN.


@triton.jit
def _kernel(
    logits, targets, losses, SIZE: tl.constexpr, WIDTH: tl.constexpr, SMOOTHING: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    counted = tl.where(target >= 0, 1.0, 0.0)
    wanted = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)

    # Each run keeps its part of the softmax's denominator, relative to its own largest logit so far.
    # The threads then wait for each other only once.
    runs = tl.arange(0, BLOCK // _RUN)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    largest = tl.full([BLOCK // _RUN], _LEAST, tl.float32)
    totals = tl.zeros([BLOCK // _RUN], tl.float32)
    sums = tl.zeros([BLOCK // _RUN], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + runs
        scores = tl.load(logits + columns, mask=columns < WIDTH, other=0.0, eviction_policy="evict_last").to(tl.float32)
        if SMOOTHING > 0:
            sums += tl.sum(scores, 1)
        scores = tl.where(columns < SIZE, scores, _LEAST)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        totals = totals * tl.exp(largest - new_largest) + tl.sum(tl.exp(scores - new_largest[:, None]), 1)
        largest = new_largest
    peak = tl.max(largest, 0)
    log_total = peak + tl.log(tl.sum(totals * tl.exp(largest - peak), 0))
    loss = log_total - (1 - SMOOTHING) * wanted - SMOOTHING / SIZE * tl.sum(sums, 0)
    tl.store(losses + row, loss * counted)

    tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
    for start in range(0, WIDTH, BLOCK):
        columns = start + runs
        exists = columns < WIDTH
        scores = tl.load(logits + columns, mask=exists, other=0.0, eviction_policy="evict_first").to(tl.float32)
        gradient = tl.exp(scores - log_total) - SMOOTHING / SIZE - tl.where(columns == target, 1 - SMOOTHING, 0.0)
        gradient = tl.where(columns < SIZE, gradient * counted, 0.0)
        tl.store(logits + columns, gradient, mask=exists, eviction_policy="evict_first")


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, padding: int) -> tuple[Tensor, Tensor]:
    """Does what `TorchKernels.cross_entropy` does."""
    rows, width = logits.shape
    losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
    block = min(BLOCK, triton.next_power_of_2(width))
    warps = max(4, WARPS * block // BLOCK)
    _kernel[(rows,)](logits, targets, losses, width - padding, width, float(smoothing), block, num_warps=warps)
    return losses, logits
