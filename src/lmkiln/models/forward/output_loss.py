"""The output layer and its cross-entropy, a chunk of positions at a time, so the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.models.activation_checkpoints import recomputed
from lmkiln.models.forward.projections import FrozenMatrix
from lmkiln.models.kernels.reference import TorchKernels, apply

_ALIGNMENT = 64
_FROZEN_CHUNK = 128  # A matrix that is converted once loses nothing by small chunks, whose memory is reused.


def chunk_size(vocabulary: int, device: torch.device) -> int:
    """Returns how many positions a chunk has.

    The sizes are estimates: a CPU wants the logits, 4 MB here, to stay in cache, and a GPU wants few, large launches.
    """
    if device.type == "cpu":
        return max(256, 2**20 // vocabulary)
    if device.type == "xla":  # Its cores share the positions, so a chunk would be the work of only some.
        return 2**31
    return max(256, 2 ** (2**29 // vocabulary).bit_length() // 2)


def padding_rows(vocabulary: int, device: torch.device) -> int:
    """Returns how many rows of zeros to add to the output layer's matrix.

    Tensor cores multiply several times as fast when every side is a multiple of 64.
    """
    return -vocabulary % _ALIGNMENT if device.type == "cuda" else 0


def _output_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    padding = padding_rows(len(weight), weight.device)
    return F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)


class _LinearLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are still at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernels: TorchKernels, smoothing: float
    ) -> Tensor:
        matrix = _output_matrix(weight, hidden.dtype)
        chunk = chunk_size(len(weight), hidden.device)
        padding = len(matrix) - len(weight)
        multiply = kernels.matmuls.multiply
        d_hidden = torch.empty_like(hidden)
        d_weight = None
        losses = []
        for part, wanted, d_part in zip(*(x.split(chunk) for x in (hidden, targets, d_hidden)), strict=True):
            loss, d_logits = kernels.cross_entropy(multiply(part, matrix.T), wanted, smoothing, padding)
            losses.append(loss)
            multiply(d_logits, matrix, out=d_part)
            if ctx.needs_input_grad[1]:
                d_weight = _add_matmul(d_weight, d_logits.T, part, kernels)
        ctx.save_for_backward(d_hidden)
        # This is often the model's largest tensor, so it is scaled in place and handed over.
        ctx.d_weight = d_weight[: len(weight)] if d_weight is not None and padding else d_weight
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden = ctx.saved_tensors[0] * scale
        d_weight = ctx.d_weight
        ctx.d_weight = None
        if d_weight is not None:
            d_weight.mul_(scale)
        return d_hidden, d_weight, None, None, None


def _add_matmul(total: Tensor | None, a: Tensor, b: Tensor, kernels: TorchKernels) -> Tensor:
    """Returns `total + a @ b` in fp32. A sum over thousands of positions can be too large for fp16."""
    if a.is_cuda and a.dtype != torch.float32:
        product = torch.mm(a, b, out_dtype=torch.float32)
        return product if total is None else total.add_(product)
    if a.dtype == torch.float16:
        a = a.float()
        b = b.float()
    if total is None:
        return kernels.matmuls.multiply(a, b).float()
    if a.dtype == torch.float32:
        return kernels.matmuls.multiply(a, b, total, out=total)
    return total.add_(a @ b)


def linear_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, kernels: TorchKernels, smoothing: float = 0.0
) -> Tensor:
    """Returns the summed cross-entropy of `hidden @ weight.T`, with the matmul in the precision of `hidden`."""
    if torch.is_grad_enabled():
        loss: Tensor = apply(_LinearLoss, hidden, weight, targets, kernels, smoothing)
        return loss
    matrix = _output_matrix(weight, hidden.dtype)
    chunk = chunk_size(len(weight), hidden.device)
    losses = [
        kernels.cross_entropy(part @ matrix.T, wanted, smoothing, len(matrix) - len(weight))[0]
        for part, wanted in zip(hidden.split(chunk), targets.split(chunk), strict=True)
    ]
    return torch.cat(losses).sum()


def frozen_losses(hidden: Tensor, matrix: FrozenMatrix, targets: Tensor, kernels: TorchKernels) -> Tensor:
    """Returns each target's cross-entropy through an output layer that is frozen, on a CPU."""
    losses: Tensor = apply(_FrozenLosses, hidden, matrix.keeping_copies(), targets, kernels)
    return losses


class _FrozenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: FrozenMatrix, targets: Tensor, kernels: TorchKernels) -> Tensor:
        losses = []
        d_parts = []
        for part, wanted in zip(hidden.split(_FROZEN_CHUNK), targets.split(_FROZEN_CHUNK), strict=True):
            loss, d_logits = kernels.cross_entropy(matrix.forward(part), wanted)
            losses.append(loss)
            if ctx.needs_input_grad[0]:
                d_parts.append(matrix.backward(d_logits))
        ctx.save_for_backward(torch.cat(d_parts) if d_parts else None)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        states = ctx.saved_tensors[0]
        return (states * scales[:, None]).to(states.dtype), None, None, None


def head_loss(hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, chunk: int) -> Tensor:
    """Returns the summed cross-entropy through any output layer, such as one with a bias or a cap."""
    return head_losses(hidden, head, targets, chunk).sum()


def head_losses(hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, chunk: int) -> Tensor:
    """Returns each target's cross-entropy. The backward pass recomputes each chunk's logits."""

    def part_losses(part: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(head(part).float(), wanted, ignore_index=NO_TARGET, reduction="none")

    parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([recomputed(part_losses, *part) for part in parts])
