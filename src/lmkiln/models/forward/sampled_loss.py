"""A cross-entropy in which each target competes with a sample of the vocabulary, and not with all of it.

Each logit is lowered by the log of its token's chance of being drawn. The weights that minimise this loss are then
those that minimise the full one, so the model is used as any other. This loss is far lower than the full one, so only
its gradient is used, and the value that is returned estimates the full one's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.kernels.reference import TorchKernels, apply
from lmkiln.models.token_sampler import TokenSample

_IMPOSSIBLE = -50.0  # A logit that takes no share of the probability.


def sampled_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    sample: TokenSample,
    kernels: TorchKernels,
    smoothing: float = 0.0,
    is_sparse: bool = False,
) -> Tensor:
    """Returns the summed loss of `hidden @ weight.T`. With `is_sparse`, the weight's gradient holds only used rows."""
    ids = targets.clamp_min(0)
    places = sample.places[ids].where(targets >= 0, targets)
    undrawn = (places == len(sample.tokens)).nonzero()[:, 0]
    used = torch.cat([sample.tokens, ids[undrawn]])
    rows = F.embedding(used, weight, sparse=is_sparse)
    offsets = -sample.log_chances[used]
    target_offsets = -sample.log_chances[ids].where(targets >= 0, 0)
    loss: Tensor = apply(_SampledLoss, hidden, rows, offsets, target_offsets, places, undrawn, kernels, smoothing)
    return loss


class _SampledLoss(torch.autograd.Function):
    """`rows` and `offsets` are the drawn tokens', and then one for each of the positions in `undrawn`.

    The logits have a column for each drawn token, and a last one for a position's own target if that was not drawn.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        rows: Tensor,
        offsets: Tensor,
        target_offsets: Tensor,
        places: Tensor,
        undrawn: Tensor,
        kernels: TorchKernels,
        smoothing: float,
    ) -> Tensor:
        multiply = kernels.matmuls.multiply
        drawn = len(rows) - len(undrawn)
        matrix = F.pad(rows[:drawn].to(hidden.dtype), (0, 0, 0, 1))
        logits = multiply(hidden, matrix.T, F.pad(offsets[:drawn], (0, 1), value=_IMPOSSIBLE).to(hidden.dtype))
        own_hidden = hidden.index_select(0, undrawn).float()
        own_rows = rows[drawn:].float()
        logits[undrawn, drawn] = (torch.linalg.vecdot(own_hidden, own_rows) + offsets[drawn:]).to(hidden.dtype)

        losses, d_logits = kernels.cross_entropy(logits, places, smoothing)
        d_own = d_logits[undrawn, drawn, None]
        d_hidden = multiply(d_logits, matrix).index_add_(0, undrawn, (d_own * own_rows).to(hidden.dtype))
        d_rows = torch.cat([multiply(d_logits.T, hidden)[:drawn].float(), d_own * own_hidden])
        ctx.save_for_backward(d_hidden, d_rows)
        # In the full loss, the other tokens count as they did here, and the target has no offset.
        return (losses + target_offsets + ((-target_offsets).expm1() * (-losses).exp()).log1p()).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_rows = ctx.saved_tensors
        return d_hidden * scale, d_rows * scale, None, None, None, None, None, None
