"""The kernels in plain torch. They run on any device, and torch.compile fuses them."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.devices.device import DTYPES
from lmkiln.models.compilation import compiled
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.kernels import flash
from lmkiln.models.kernels.matmuls import matmuls_for

Gains = tuple[Tensor, Tensor] | tuple[None, None]  # Of the queries' and keys' norms, if they have any.
Span = tuple[Tensor, Tensor]  # For each token, a first place and the place after the last.


class Layout:
    """Says where each token of a batch of packed rows stands, in the forms that attention kernels want."""

    def __init__(self, inputs: Inputs, frequencies: Tensor, causal: bool) -> None:
        self._batch = inputs.batch
        self.causal = causal
        self.starts = inputs["starts"]  # [rows, length]: the column at which each token's document starts.
        self.boundaries = inputs.tensors.get("boundaries")  # Only where the flash kernel can run.
        self.head_size = 2 * len(frequencies)
        # Rotary attention sees only distances, so positions needn't restart with each document.
        angles = torch.arange(self.starts.shape[1], device=frequencies.device)[:, None] * frequencies
        self.cos = angles.cos()
        self.sin = angles.sin()

    @cached_property
    def flat_angles(self) -> tuple[Tensor, Tensor]:
        """The cosines and sines for each token, [tokens, head size / 2]."""
        rows = len(self.starts)
        return self.cos.repeat(rows, 1), self.sin.repeat(rows, 1)

    @cached_property
    def ends(self) -> Tensor | None:
        """The column after each token's document, for the CPU's kernels. Causal attention needs none."""
        return None if self.causal else torch.from_numpy(self._batch.ends)

    @cached_property
    def spans(self) -> tuple[Span, Span]:
        """The keys that each query sees, and the queries that see each key, as places in the flattened batch."""
        assert self.boundaries is not None
        places = torch.arange(self.starts.numel(), dtype=torch.int32, device=self.starts.device)
        documents = torch.searchsorted(self.boundaries, places, right=True)
        first = self.boundaries[documents - 1]
        end = self.boundaries[documents]
        return ((first, places + 1), (places, end)) if self.causal else ((first, end), (first, end))

    @cached_property
    def mask(self) -> Tensor | None:
        """Which keys each query sees, [rows, 1, length, length]. Rows of one document each need none."""
        starts = self.starts
        if not self._batch.is_packed:
            return None
        if not self.causal:
            return (starts[:, None] == starts[:, :, None])[:, None]
        columns = torch.arange(starts.shape[1], device=starts.device)
        return ((columns <= columns[:, None]) & (columns >= starts[:, :, None]))[:, None]


def apply(function: Any, *arguments: Any) -> Any:
    """Calls a torch.autograd.Function, whose own `apply` has no annotations."""
    return function.apply(*arguments)


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), eps)


class TorchKernels:
    """Defines each kernel. Subclasses give faster ones with the same results."""

    def __init__(self, precision: Precision) -> None:
        self.dtype = DTYPES[precision]
        self.matmuls = matmuls_for(precision)

    def add_norm(
        self, stream: Tensor, update: Tensor | None, gain: Tensor, eps: float, centred: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Adds a block's output to the fp32 residual stream, and returns the sum and the sum normalised.

        The norm is a LayerNorm if `centred`, and otherwise an RMSNorm.
        """
        if update is not None:
            stream = stream + update
        gain = gain.float()
        normed = F.layer_norm(stream, gain.shape, gain, eps=eps) if centred else _norm(stream, gain, eps)
        return stream, normed.to(self.dtype)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, padding: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Returns each position's loss, and its gradient with respect to the logits, which it may overwrite.

        The last `padding` columns are no part of the vocabulary, and hold zeros.
        """
        counted = targets >= 0
        index = targets.clamp_min(0)[:, None]
        size = logits.shape[1] - padding
        if torch.compiler.is_compiling():
            return self._fusible_cross_entropy(logits, counted, index, smoothing, size)
        log_probabilities = logits[:, :size].log_softmax(-1, dtype=torch.float32)
        losses = -(1 - smoothing) * log_probabilities.gather(1, index)[:, 0]
        if smoothing:
            losses = losses - smoothing * log_probabilities.mean(1)
        losses = losses * counted
        gradient = log_probabilities.exp_()
        if smoothing:
            gradient -= smoothing / size
        gradient.scatter_(1, index, gradient.gather(1, index) - (1 - smoothing))
        torch.mul(gradient, counted[:, None], out=logits[:, :size])
        return losses, logits

    def _fusible_cross_entropy(
        self, logits: Tensor, counted: Tensor, index: Tensor, smoothing: float, size: int
    ) -> tuple[Tensor, Tensor]:
        """Does the same with comparisons in place of slices and scatters, so that it compiles to one kernel."""
        columns = torch.arange(logits.shape[1], device=logits.device)
        scores = logits.float()
        is_real = columns < size
        log_total = scores.masked_fill(~is_real, -torch.inf).logsumexp(1, keepdim=True)
        losses = log_total - (1 - smoothing) * scores.gather(1, index)
        if smoothing:
            losses = losses - smoothing / size * scores.sum(1, keepdim=True)
        gradient = (scores - log_total).exp() - smoothing / size - (1 - smoothing) * (columns == index).float()
        return losses[:, 0] * counted, torch.where(is_real & counted[:, None], gradient, 0).to(logits.dtype)

    def split_heads(
        self, qkv: Tensor, gains: Gains, cos: Tensor, sin: Tensor, heads: int, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values as [tokens, heads, head size], the first two normalised and rotated."""

        def rotated(x: Tensor, gain: Tensor | None) -> Tensor:
            first, second = (x if gain is None else _norm(x, gain, eps)).chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(self.dtype)

        qkv = qkv.unflatten(1, (-1, 2 * cos.shape[1]))
        cos = cos[:, None]
        sin = sin[:, None]
        key_heads = (qkv.shape[1] - heads) // 2
        query, key, value = qkv.split([heads, key_heads, key_heads], dim=1)
        return rotated(query, gains[0]), rotated(key, gains[1]), value

    def attention(self, qkv: Tensor, gains: Gains, layout: Layout, heads: int, eps: float) -> Tensor:
        """Attends within documents, given the joined projections [tokens, features]."""
        return self.attend(*self.split_heads(qkv, gains, *layout.flat_angles, heads, eps), layout)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
        """Attends within documents, from [tokens, heads, head size] to [tokens, features]."""
        rows, length = layout.starts.shape
        heads = query.shape[1]
        if layout.boundaries is not None:
            return flash.attend(query, key, value, layout.boundaries, length, layout.causal).flatten(1)
        if key.shape[1] < heads:
            key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
        query, key, value = (x.unflatten(0, (rows, length)).transpose(1, 2) for x in (query, key, value))
        causal = layout.causal and layout.mask is None
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=layout.mask, is_causal=causal)
        return mixed.transpose(1, 2).reshape(rows * length, -1)

    def padded_attention(
        self, own: Tensor, other: Tensor | None, real: Tensor | None, heads: int, causal: bool
    ) -> Tensor:
        """Attends on padded rows, with no rotary positions.

        `own` is [rows, length, queries], with the keys and values joined on unless `other` has those. `real` marks
        the keys that come before a row's padding.
        """
        parts = own.chunk(3, -1) if other is None else (own, *other.chunk(2, -1))
        query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
        mask = None if real is None else real[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(2)

    def compile(self) -> None:
        """Compiles the kernels that stand between the compiled parts of a layer. Attention keeps its own kernel."""
        for name in ("cross_entropy", "split_heads"):
            setattr(self, name, compiled(getattr(self, name)))
