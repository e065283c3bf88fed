"""The kernels in plain torch. They run on any device, and torch.compile fuses them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.data.rows import Batch
from lmkiln.devices.device import DTYPES
from lmkiln.models.kernels.products import products_for

Gains = tuple[Tensor, Tensor] | tuple[None, None]  # Of the queries' and keys' norms, if they have any.


@dataclass
class Layout:
    """Where each token of a batch of packed rows stands, in the forms that attention kernels want."""

    starts: Tensor  # [rows, length], on the CPU: the column at which each token's document starts.
    cos: Tensor  # [length, head size / 2]
    sin: Tensor
    ends: Tensor | None = None  # Like `starts`, the column after each document. Without it, attention is causal.
    packed: bool = True

    @classmethod
    def of(cls, batch: Batch, frequencies: Tensor, causal: bool) -> "Layout":
        """Rotary attention sees only distances, so positions needn't restart with each document."""
        angles = torch.arange(batch.starts.shape[1], device=frequencies.device)[:, None] * frequencies
        ends = None if causal else torch.from_numpy(batch.ends)
        return cls(torch.from_numpy(batch.starts), angles.cos(), angles.sin(), ends, batch.is_packed)

    @property
    def head_size(self) -> int:
        return 2 * self.cos.shape[1]

    @cached_property
    def mask(self) -> Tensor:
        starts = self.starts.to(self.cos.device, non_blocking=True)
        if self.ends is not None:
            return (starts[:, None] == starts[:, :, None])[:, None]
        columns = torch.arange(starts.shape[1], device=starts.device)
        return ((columns <= columns[:, None]) & (columns >= starts[:, :, None]))[:, None]

    @cached_property
    def boundaries(self) -> Tensor:
        """Where each document starts in the flattened batch, and the end. Found on the CPU: no sync."""
        firsts = (self.starts == torch.arange(self.starts.shape[1])).flatten().nonzero()[:, 0]
        boundaries = F.pad(firsts, (0, 1), value=self.starts.numel()).int()
        return boundaries.to(self.cos.device, non_blocking=True)


def apply(function: Any, *arguments: Any) -> Any:
    """Calls a torch.autograd.Function, whose own `apply` has no annotations."""
    return function.apply(*arguments)


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain, eps)


class TorchKernels:
    def __init__(self, precision: Precision) -> None:
        self.dtype, self.products = DTYPES[precision], products_for(precision)

    def add_norm(
        self, stream: Tensor, update: Tensor | None, gain: Tensor, eps: float, centred: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Add a block's output to the fp32 residual stream. Returns the sum, and the sum normalised."""
        stream = stream if update is None else stream + update
        normed = F.layer_norm(stream, gain.shape, gain, eps=eps) if centred else _norm(stream, gain, eps)
        return stream, normed.to(self.dtype)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def cross_entropy(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """Each position's loss, and its gradient with respect to the logits, which it may overwrite."""
        counted, index = targets >= 0, targets.clamp_min(0)[:, None]
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
        losses = -(1 - smoothing) * log_probabilities.gather(1, index)[:, 0]
        losses = (losses - smoothing * log_probabilities.mean(1) if smoothing else losses) * counted
        gradient = log_probabilities.exp_()
        if smoothing:
            gradient -= smoothing / logits.shape[1]
        if torch.compiler.is_compiling():  # A comparison fuses, where a scatter doesn't.
            gradient = (
                gradient - (1 - smoothing) * (torch.arange(logits.shape[1], device=logits.device) == index).float()
            )
        else:
            gradient.scatter_(1, index, gradient.gather(1, index) - (1 - smoothing))
        return losses, gradient.mul_(counted[:, None]).to(logits.dtype)

    def norm_and_rotate(self, x: Tensor, gain: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        first, second = (x if gain is None else _norm(x, gain, eps)).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(self.dtype)

    def attention(self, qkv: Tensor, gains: Gains, layout: Layout, heads: int, eps: float) -> Tensor:
        """Attention within documents, from the joined projections [tokens, features]."""
        rows, length = layout.starts.shape
        qkv = qkv.view(rows * length, -1, layout.head_size)
        key_heads = (qkv.shape[1] - heads) // 2
        query, key, value = qkv.split([heads, key_heads, key_heads], dim=1)
        # Tokens stay flat until here, so that one compiled graph serves every row length.
        cos, sin = (table.repeat(rows, 1)[:, None] for table in (layout.cos, layout.sin))
        query = self.norm_and_rotate(query, gains[0], cos, sin, eps)
        key = self.norm_and_rotate(key, gains[1], cos, sin, eps)
        if key_heads < heads:
            key, value = (x.repeat_interleave(heads // key_heads, dim=1) for x in (key, value))
        if layout.packed and _has_flash_attention(query):
            return _variable_length_attention(query, key, value, layout).flatten(1)
        query, key, value = (x.unflatten(0, (rows, length)).transpose(1, 2) for x in (query, key, value))
        mask = layout.mask if layout.packed else None
        causal = mask is None and layout.ends is None
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal)
        return mixed.transpose(1, 2).reshape(rows * length, -1)

    def padded_attention(
        self, own: Tensor, other: Tensor | None, real: Tensor | None, heads: int, causal: bool
    ) -> Tensor:
        """`own` is [rows, length, queries], with the keys and values joined on unless `other` has those.
        `real` marks the keys that come before a row's padding."""
        parts = own.chunk(3, -1) if other is None else (own, *other.chunk(2, -1))
        query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
        mask = None if real is None else real[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(2)

    def compile(self) -> None:
        """Compile each kernel alone: every layer then shares it, and attention keeps its own kernel."""
        for name in ("add_norm", "swiglu", "cross_entropy", "norm_and_rotate"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False))


def _has_flash_attention(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _variable_length_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    # This is the operator beneath torch.nn.attention.varlen, which torch 2.9 lacks and whose signature
    # has changed since. It has its own backward pass.
    boundaries, longest = layout.boundaries, layout.starts.shape[1]
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, boundaries, boundaries, longest, longest, 0.0, layout.ends is None, False
    )[0]
    return mixed
