"""Calls cpu.cpp on torch tensors, with autograd."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.models.kernels.build import load_library
from lmkiln.models.kernels.reference import Gains, Layout, TorchKernels, apply

_BLOCK = 32  # As in cpu.cpp.
Call = Callable[..., None]


class FusedKernels(TorchKernels):
    """One pass over memory for each kernel, where eager torch makes five to ten."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(precision)
        self._library = load_library("cpu", precision == "bf16")

    def _call(self, name: str, *arguments: Tensor | int | float | None) -> None:
        def convert(value: Tensor | int | float | None) -> object:
            if isinstance(value, Tensor):
                assert value.is_contiguous() and value.is_cpu
                return ctypes.c_void_p(value.data_ptr())
            if value is None:
                return None
            return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)

        if getattr(self._library, name)(*map(convert, arguments)):
            raise MemoryError(f"no scratch memory for {name}")

    def add_norm(
        self, stream: Tensor, update: Tensor | None, gain: Tensor, eps: float, centred: bool = False
    ) -> tuple[Tensor, Tensor]:
        result: tuple[Tensor, Tensor] = apply(_AddNorm, self._call, self.dtype, stream, update, gain, eps, centred)
        return result

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        result: Tensor = apply(_Swiglu, self._call, gate_and_up)
        return result

    def cross_entropy(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        if (largest := int(targets.max())) >= logits.shape[1]:
            raise IndexError(f"target {largest} is beyond a vocabulary of {logits.shape[1]}")
        losses = torch.empty(len(logits))
        self._call("cross_entropy", losses, logits, targets.contiguous(), *logits.shape, float(smoothing))
        return losses, logits

    def attention(self, qkv: Tensor, gains: Gains, layout: Layout, heads: int, eps: float) -> Tensor:
        if layout.head_size % _BLOCK:
            return super().attention(qkv, gains, layout, heads, eps)
        result: Tensor = apply(_Attention, self._call, qkv, *gains, layout, heads, float(eps))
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
        ctx.call, ctx.settings = call, (float(eps), int(centred))
        total, normed = torch.empty_like(stream), torch.empty_like(stream, dtype=dtype)
        call("add_norm", total, normed, stream, update, gain, *stream.shape, *ctx.settings)
        ctx.save_for_backward(total, gain)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, gain = ctx.saved_tensors
        d_stream, d_update = torch.empty_like(total), torch.empty_like(total, dtype=d_normed.dtype)
        d_gains = torch.zeros(-(-len(total) // _BLOCK), len(gain))
        inputs = d_total.contiguous(), d_normed.contiguous(), total, gain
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
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        qkv: Tensor,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        layout: Layout,
        heads: int,
        eps: float,
    ) -> Tensor:
        size = layout.head_size
        key_heads = (qkv.shape[1] // size - heads) // 2
        ctx.shape = (
            layout.cos,
            layout.sin,
            layout.starts,
            layout.ends,
            *layout.starts.shape,
            heads,
            key_heads,
            size,
            eps,
        )
        ctx.call, ctx.gains_shape = call, (len(layout.starts) * key_heads, 2, size)
        ctx.save_for_backward(qkv, query_gain, key_gain)
        out = qkv.new_empty(len(qkv), heads * size)
        call("attention", out, None, None, None, qkv, query_gain, key_gain, *ctx.shape)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, query_gain, key_gain = ctx.saved_tensors
        d_qkv, d_gains = torch.empty_like(qkv), torch.zeros(ctx.gains_shape)
        ctx.call("attention", None, d_out.contiguous(), d_qkv, d_gains, qkv, query_gain, key_gain, *ctx.shape)
        return None, d_qkv, *((None, None) if query_gain is None else d_gains.sum(0)), None, None, None
