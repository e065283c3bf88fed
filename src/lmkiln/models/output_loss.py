"""The output layer and its cross-entropy, a chunk of positions at a time, so the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lmkiln.data.rows import NO_TARGET
from lmkiln.models.kernels.reference import TorchKernels, apply


def chunk_size(vocabulary: int, device: torch.device) -> int:
    """Positions in a chunk. A CPU wants the logits to stay in cache; a GPU wants few, large launches."""
    if device.type == "cpu":
        return max(256, 2**20 // vocabulary)
    return max(256, 2 ** (2**28 // vocabulary).bit_length() // 2)


class _LinearLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are still at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernels: TorchKernels, smoothing: float
    ) -> Tensor:
        matrix, chunk = weight.to(hidden.dtype), chunk_size(len(weight), hidden.device)
        multiply = kernels.products.multiply
        d_hidden, d_weight, losses = torch.empty_like(hidden), None, []
        for part, wanted, d_part in zip(*(x.split(chunk) for x in (hidden, targets, d_hidden)), strict=True):
            loss, d_logits = kernels.cross_entropy(multiply(part, matrix.T), wanted, smoothing)
            losses.append(loss)
            multiply(d_logits, matrix, out=d_part)
            if not ctx.needs_input_grad[1]:
                continue
            if d_weight is None:
                d_weight = multiply(d_logits.T, part).float()
            elif part.dtype == d_weight.dtype:
                multiply(d_logits.T, part, d_weight, out=d_weight)
            else:
                d_weight += d_logits.T @ part
        ctx.save_for_backward(d_hidden)
        ctx.d_weight = d_weight  # Often the model's largest tensor, so it is scaled in place and handed over.
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_weight, ctx.d_weight = ctx.d_weight, None
        return ctx.saved_tensors[0] * scale, None if d_weight is None else d_weight.mul_(scale), None, None, None


def linear_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, kernels: TorchKernels, smoothing: float = 0.0
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, with the product in the precision of `hidden`."""
    if torch.is_grad_enabled():
        loss: Tensor = apply(_LinearLoss, hidden, weight, targets, kernels, smoothing)
        return loss
    matrix, chunk = weight.to(hidden.dtype), chunk_size(len(weight), hidden.device)
    parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([kernels.cross_entropy(part @ matrix.T, wanted, smoothing)[0] for part, wanted in parts]).sum()


def head_loss(hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, chunk: int) -> Tensor:
    """The same through any output layer, such as one with a bias or a cap. Backward recomputes each chunk."""

    def part_loss(part: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(head(part).float(), wanted, ignore_index=NO_TARGET, reduction="sum")

    parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.stack([checkpoint(part_loss, *part, use_reentrant=False) for part in parts]).sum()
