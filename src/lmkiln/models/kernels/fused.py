"""Calls cpu.cpp on torch tensors, with autograd."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.models.kernels.build import load_library
from lmkiln.models.kernels.reference import Gains, Layout, TorchKernels, apply

_BLOCK = 32  # As in shared.h.
Call = Callable[..., None]


def call_library(library: ctypes.CDLL, name: str, *arguments: Tensor | int | float | None) -> None:
    """Calls a function of the library, with each tensor passed as its address."""

    def convert(value: Tensor | int | float | None) -> object:
        if isinstance(value, Tensor):
            assert value.is_contiguous() and value.is_cpu
            return ctypes.c_void_p(value.data_ptr())
        if value is None:
            return None
        return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)

    if getattr(library, name)(*map(convert, arguments)):
        raise MemoryError(f"no scratch memory for {name}")


class FusedKernels(TorchKernels):
    """Makes one pass over memory for each kernel, where eager torch makes five to ten."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(precision)
        self._call = partial(call_library, load_library("cpu", precision == "bf16"))

    def add_norm(
        self, stream: Tensor, update: Tensor | None, gain: Tensor, eps: float, centred: bool = False
    ) -> tuple[Tensor, Tensor]:
        inputs = (stream, update, gain.float())
        result: tuple[Tensor, Tensor] = apply(_AddNorm, self._call, self.dtype, *inputs, eps, centred)
        return result

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        result: Tensor = apply(_Swiglu, self._call, gate_and_up)
        return result

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, padding: int = 0
    ) -> tuple[Tensor, Tensor]:
        assert not padding
        if (largest := int(targets.max())) >= logits.shape[1]:
            raise IndexError(f"target {largest} is beyond a vocabulary of {logits.shape[1]}")
        losses = torch.empty(len(logits))
        self._call("cross_entropy", losses, logits, targets.contiguous(), *logits.shape, float(smoothing))
        return losses, logits

    def attention(self, qkv: Tensor, gains: Gains, layout: Layout, heads: int, eps: float) -> Tensor:
        if layout.head_size % _BLOCK:
            return super().attention(qkv, gains, layout, heads, eps)
        own = qkv.view(*layout.starts.shape, -1)
        size = layout.head_size
        key_heads = (own.shape[2] // size - heads) // 2
        tables = (layout.cos, layout.sin, layout.starts, layout.ends)
        sizes = (heads, key_heads, size, float(eps))
        in_fp32 = [None if gain is None else gain.float() for gain in gains]
        result: Tensor = apply(_Attention, self._call, own, None, *in_fp32, tables, sizes)
        return result.flatten(0, 1)

    def padded_attention(
        self, own: Tensor, other: Tensor | None, real: Tensor | None, heads: int, causal: bool
    ) -> Tensor:
        size = own.shape[2] // heads // (3 if other is None else 1)
        if size % _BLOCK:
            return super().padded_attention(own, other, real, heads, causal)
        starts = torch.zeros(own.shape[:2], dtype=torch.int64)
        if causal:
            ends = None
        elif real is not None:
            ends = starts + real.sum(1, keepdim=True)
        else:
            ends = starts + (own if other is None else other).shape[1]
        tables = (None, None, starts, ends)
        result: Tensor = apply(_Attention, self._call, own, other, None, None, tables, (heads, heads, size, 0.0))
        return result


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        dtype: torch.dtype,
        stream: Tensor,
        update: Tensor | None,
        gain: Tensor,
        eps: float,
        centred: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.call = call
        ctx.settings = (float(eps), int(centred))
        total = torch.empty_like(stream)
        normed = torch.empty_like(stream, dtype=dtype)
        call("add_norm", total, normed, stream, update, gain, *stream.shape, *ctx.settings)
        ctx.save_for_backward(total, gain)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, gain = ctx.saved_tensors
        d_stream = torch.empty_like(total)
        d_update = torch.empty_like(total, dtype=d_normed.dtype)
        d_gains = torch.zeros(math.ceil(len(total) / _BLOCK), len(gain))  # Each block of tokens has a row of its own.
        inputs = (d_total.contiguous(), d_normed.contiguous(), total, gain)
        ctx.call("add_norm_backward", d_stream, d_update, d_gains, *inputs, *total.shape, *ctx.settings)
        return None, None, d_stream, d_update if ctx.needs_input_grad[3] else None, d_gains.sum(0), None, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, gate_and_up: Tensor) -> Tensor:
        out = gate_and_up.new_empty(len(gate_and_up), gate_and_up.shape[1] // 2)
        call("swiglu", out, gate_and_up, *out.shape)
        ctx.save_for_backward(gate_and_up)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor]:
        (gate_and_up,) = ctx.saved_tensors
        gradient = torch.empty_like(gate_and_up)
        ctx.call("swiglu_backward", gradient, d_out.contiguous(), gate_and_up, *d_out.shape)
        return None, gradient


class _Attention(torch.autograd.Function):
    """Runs attention, with any norms and rotary positions of its queries and keys.

    `own` holds each token's queries, and then its keys and values unless `other` has those. `tables` are the cosines,
    the sines, and the start and end of the keys that each token sees. `sizes` are the heads, the key heads, the head
    size and the norms' epsilon.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        own: Tensor,
        other: Tensor | None,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        tables: tuple[Tensor | None, ...],
        sizes: tuple[int, int, int, float],
    ) -> Tensor:
        heads, key_heads, size, _ = sizes
        with_keys = own if other is None else other
        ctx.call = call
        ctx.gains_shape = (len(own) * key_heads, 2, size)
        ctx.width = heads * size
        ctx.settings = (*tables, *own.shape, *with_keys.shape[1:], *sizes)
        ctx.save_for_backward(own, other, query_gain, key_gain)
        out = own.new_empty(*own.shape[:2], ctx.width)
        inputs = queries_and_keys(own, other, ctx.width)
        call("attention", out, None, None, None, None, *inputs, query_gain, key_gain, *ctx.settings)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        own, other, *gains = ctx.saved_tensors
        d_own = torch.empty_like(own)
        d_other = None if other is None else torch.empty_like(other)
        d_gains = torch.zeros(ctx.gains_shape)
        inputs = queries_and_keys(own, other, ctx.width)
        d_inputs = queries_and_keys(d_own, d_other, ctx.width)
        ctx.call("attention", None, d_out.contiguous(), *d_inputs, d_gains, *inputs, *gains, *ctx.settings)
        d_query_gain, d_key_gain = (None, None) if gains[0] is None else d_gains.sum(0)
        return None, d_own, d_other, d_query_gain, d_key_gain, None, None


def queries_and_keys(own: Tensor, other: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    """Returns tensors that start at the first query and at the first key. Only their addresses are used."""
    return own, own.view(-1)[width:] if other is None else other
