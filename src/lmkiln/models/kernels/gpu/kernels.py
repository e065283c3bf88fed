"""Uses each Triton kernel where it fits, and torch's own elsewhere."""

import torch
from torch import Tensor

from lmkiln.models.compilation import compiled
from lmkiln.models.kernels.gpu import short_attention
from lmkiln.models.kernels.gpu.cross_entropy import cross_entropy
from lmkiln.models.kernels.gpu.rotary import SplitHeads
from lmkiln.models.kernels.gpu.short_attention import ShortAttention
from lmkiln.models.kernels.reference import Gains, Layout, TorchKernels, apply


class GpuKernels(TorchKernels):
    """Serves compiled runs in half precision, on GPUs that have the flash kernel."""

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, padding: int = 0
    ) -> tuple[Tensor, Tensor]:
        return cross_entropy(logits, targets, smoothing, padding)

    def attention(self, qkv: Tensor, gains: Gains, layout: Layout, heads: int, eps: float) -> Tensor:
        if layout.head_size not in (32, 64, 128):
            return super().attention(qkv, gains, layout, heads, eps)
        query, key, value = apply(SplitHeads, qkv, *gains, layout.cos, layout.sin, heads, eps)
        rows, length = layout.starts.shape
        if key.shape[1] < heads or not short_attention.can_attend(qkv.device, rows, length, layout.head_size):
            return self.attend(query, key, value, layout)
        mixed: Tensor = apply(ShortAttention, query, key, value, layout.starts, layout.starts, layout.causal)
        return mixed.flatten(1)

    def padded_attention(
        self, own: Tensor, other: Tensor | None, real: Tensor | None, heads: int, causal: bool
    ) -> Tensor:
        parts = own.chunk(3, -1) if other is None else (own, *other.chunk(2, -1))
        rows, queries, width = parts[0].shape
        keys = parts[1].shape[1]
        if not short_attention.can_attend(own.device, rows, max(queries, keys), width // heads):
            return super().padded_attention(own, other, real, heads, causal)
        # The keys that pad are in a group of their own.
        query_groups = torch.zeros(rows, queries, dtype=torch.bool, device=own.device)
        key_groups = query_groups if real is None else ~real
        flat = (x.view(-1, heads, width // heads) for x in parts)
        mixed: Tensor = apply(ShortAttention, *flat, query_groups.view(torch.int8), key_groups.view(torch.int8), causal)
        return mixed.view(rows, queries, width)

    def compile(self) -> None:
        self.split_heads = compiled(self.split_heads)  # type: ignore[method-assign]
