"""Attention within texts that lie end to end with no padding: in plain torch, and through unpadded.cpp."""

from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.models.kernels.build import load_library
from lmkiln.models.kernels.fused import Call, call_library, queries_and_keys
from lmkiln.models.kernels.reference import apply


class Packing:
    """Says where the real tokens of padded rows are. Packed, they lie end to end, row after row.

    A row that is all padding counts as having one token, so that every row has a first.
    """

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> None:
        self.input_ids = input_ids
        self.token_type_ids = token_type_ids
        self.is_real = attention_mask != 0
        self.is_real[:, 0] |= ~self.is_real.any(1)
        self.lengths = self.is_real.sum(1)
        self.bounds = F.pad(self.lengths.cumsum(0), (1, 0))  # Where each row starts once packed, and then the end.

    @cached_property
    def _places(self) -> Tensor:
        return self.is_real.flatten().nonzero()[:, 0]

    def packed(self, padded: Tensor) -> Tensor:
        """Turns [rows, length, ...] into [real tokens, ...]."""
        return padded.flatten(0, 1).index_select(0, self._places)

    def padded(self, packed: Tensor) -> Tensor:
        """Turns [real tokens, width] into [rows, length, width], with zeros for the padding."""
        zeros = packed.new_zeros(self.is_real.numel(), packed.shape[1])
        return zeros.index_copy_(0, self._places, packed).view(*self.is_real.shape, packed.shape[1])

    def firsts(self, packed: Tensor) -> Tensor:
        """Returns each row's first token."""
        return packed.index_select(0, self.bounds[:-1])


class UnpaddedAttention:
    """Defines the kernel, by padding the rows again."""

    def __call__(self, own: Tensor, other: Tensor | None, packing: Packing, heads: int, dropout: float) -> Tensor:
        """Returns a mix of values for each query.

        `own` is each token's query, key and value, side by side. Or else it is one query for each row, and `other` is
        each token's key and value.
        """
        parts = (
            packing.padded(own).chunk(3, -1) if other is None else (own[:, None], *packing.padded(other).chunk(2, -1))
        )
        query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, packing.is_real[:, None, None], dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        return packing.packed(mixed) if other is None else mixed[:, 0]


class FusedUnpaddedAttention(UnpaddedAttention):
    """Does no work for padding, and keeps neither the attention weights nor their dropout for the backward pass."""

    def __init__(self, precision: Precision) -> None:
        self._call = partial(call_library, load_library("unpadded", precision == "bf16"))

    def __call__(self, own: Tensor, other: Tensor | None, packing: Packing, heads: int, dropout: float) -> Tensor:
        keys = own if other is None else other
        query_bounds = packing.bounds if other is None else torch.arange(len(packing.bounds))
        assert len(own) == query_bounds[-1] and len(keys) == packing.bounds[-1]  # The library trusts these.
        width = own.shape[1] // 3 if other is None else own.shape[1]
        seed = int(torch.randint(2**31, ())) if dropout else 0
        sizes = (len(packing.lengths), own.shape[1], keys.shape[1], heads, width // heads)
        settings = (query_bounds, packing.bounds, *sizes, float(dropout), seed)
        mixed: Tensor = apply(_Attention, self._call, own, other, width, settings)
        return mixed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, own: Tensor, other: Tensor | None, width: int, settings: Any) -> Tensor:
        ctx.call = call
        ctx.settings = settings
        ctx.save_for_backward(own, other)
        out = own.new_empty(len(own), width)
        call("attention", out, None, None, None, *queries_and_keys(own, other, width), *settings)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        own, other = ctx.saved_tensors
        d_own = torch.empty_like(own)
        d_other = None if other is None else torch.empty_like(other)
        inputs = queries_and_keys(own, other, d_out.shape[1])
        d_inputs = queries_and_keys(d_own, d_other, d_out.shape[1])
        ctx.call("attention", None, d_out.contiguous(), *d_inputs, *inputs, *ctx.settings)
        return None, d_own, d_other, None, None
