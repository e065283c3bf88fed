"""Cross-entropy and its gradient in one kernel. A row of logits is still in the cache when it is read again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# These are estimates. 32 warps are the most that a program can have, and each of their threads takes eight logits.
BLOCK = 8192
WARPS = 32


@triton.jit
def _kernel(logits, targets, losses, size, width: tl.constexpr, smoothing, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    target = tl.load(targets + row)
    counted = tl.where(target >= 0, 1.0, 0.0)
    wanted = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)

    # The softmax's denominator, kept relative to the largest logit so far.
    largest = -float("inf")
    total = 0.0
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32)
        sums += scores
        scores = tl.where(columns < size, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(scores - new_largest), 0)
        largest = new_largest
    log_total = largest + tl.log(total)
    loss = log_total - (1 - smoothing) * wanted - smoothing / size * tl.sum(sums, 0)
    tl.store(losses + row, loss * counted)

    tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32)
        gradient = tl.exp(scores - log_total) - smoothing / size - tl.where(columns == target, 1 - smoothing, 0.0)
        tl.store(logits + columns, tl.where(columns < size, gradient * counted, 0.0), mask=columns < width)


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, padding: int) -> tuple[Tensor, Tensor]:
    """Does what `TorchKernels.cross_entropy` does."""
    rows, width = logits.shape
    losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
    block = min(BLOCK, triton.next_power_of_2(width))
    warps = max(4, WARPS * block // BLOCK)
    _kernel[(rows,)](logits, targets, losses, width - padding, width, float(smoothing), block, num_warps=warps)
    return losses, logits
