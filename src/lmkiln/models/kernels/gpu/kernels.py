"""Uses each Triton kernel where it fits, and torch's own elsewhere."""

import torch
from torch import Tensor

from lmkiln.models.compilation import compiled
from lmkiln.models.kernels.gpu import document_attention, short_attention
from lmkiln.models.kernels.gpu.cross_entropy import cross_entropy
from lmkiln.models.kernels.gpu.document_attention import DocumentAttention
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
        mixed: Tensor
        if key.shape[1] == heads and short_attention.can_attend(qkv.device, rows, length, layout.head_size):
            parts = (x.flatten(1) for x in (query, key, value))
            mixed = apply(ShortAttention, layout.starts, layout.starts, layout.causal, heads, *parts)
        elif layout.boundaries is not None and document_attention.can_attend(qkv.device):
            mixed = apply(DocumentAttention, query, key, value, *layout.spans).flatten(1)
        else:
            mixed = self.attend(query, key, value, layout)
        return mixed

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
        groups = (query_groups.view(torch.int8), key_groups.view(torch.int8))
        joined = (x.flatten(0, 1) for x in (own, other) if x is not None)
        mixed: Tensor = apply(ShortAttention, *groups, causal, heads, *joined)
        return mixed.view(rows, queries, width)

    def compile(self) -> None:
        self.split_heads = compiled(self.split_heads)  # type: ignore[method-assign]
