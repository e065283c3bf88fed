"""The queries' and keys' norms and rotary positions, with one trip through memory each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 2048  # One program takes so many, from a single head of several tokens. It is an estimate.


@triton.jit(do_not_specialize=["tokens", "length"])
def _forward(
    inputs, outputs, gain, cosines, sines, tokens, length, stride, eps, HALF: tl.constexpr, BLOCK: tl.constexpr
):
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    token = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    feature = tl.arange(0, HALF)[None, :]
    real = token < tokens
    cos = tl.load(cosines + token % length * HALF + feature)
    sin = tl.load(sines + token % length * HALF + feature)
    inputs += token.to(tl.int64) * stride + head * 2 * HALF + feature
    first = tl.load(inputs, mask=real, other=0.0).to(tl.float32)
    second = tl.load(inputs + HALF, mask=real, other=0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= scale * tl.load(gain + feature)
        second *= scale * tl.load(gain + HALF + feature)
    outputs += (token.to(tl.int64) * heads + head) * 2 * HALF + feature
    tl.store(outputs, first * cos - second * sin, mask=real)
    tl.store(outputs + HALF, second * cos + first * sin, mask=real)


@triton.jit(do_not_specialize=["tokens", "length"])
def _backward(
    inputs,
    d_outputs,
    d_inputs,
    gain,
    d_gains,
    cosines,
    sines,
    tokens,
    length,
    stride,
    eps,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    token = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    feature = tl.arange(0, HALF)[None, :]
    real = token < tokens
    cos = tl.load(cosines + token % length * HALF + feature)
    sin = tl.load(sines + token % length * HALF + feature)
    d_outputs += (token.to(tl.int64) * heads + head) * 2 * HALF + feature
    upper = tl.load(d_outputs, mask=real, other=0.0).to(tl.float32)
    lower = tl.load(d_outputs + HALF, mask=real, other=0.0).to(tl.float32)
    d_first = upper * cos + lower * sin
    d_second = lower * cos - upper * sin
    place = token.to(tl.int64) * stride + head * 2 * HALF + feature
    if gain is not None:
        first = tl.load(inputs + place, mask=real, other=0.0).to(tl.float32)
        second = tl.load(inputs + place + HALF, mask=real, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first = first * scale
        second = second * scale
        d_gains += (tl.program_id(1) * heads + head) * 2 * HALF + feature  # Each program has a row of its own.
        tl.store(d_gains, tl.sum(d_first * first, 0)[None, :])
        tl.store(d_gains + HALF, tl.sum(d_second * second, 0)[None, :])
        d_first *= tl.load(gain + feature)
        d_second *= tl.load(gain + HALF + feature)
        along = (tl.sum(d_first * first + d_second * second, 1) / (2 * HALF))[:, None]
        d_first = scale * (d_first - first * along)
        d_second = scale * (d_second - second * along)
    tl.store(d_inputs + place, d_first, mask=real)
    tl.store(d_inputs + place + HALF, d_second, mask=real)


def _parts(qkv: Tensor, heads: int, head_size: int) -> list[Tensor]:
    """Returns views of the queries, the keys and the values, each as [tokens, heads, head size]."""
    qkv = qkv.unflatten(1, (-1, head_size))
    key_heads = (qkv.shape[1] - heads) // 2
    return list(qkv.split([heads, key_heads, key_heads], dim=1))


class SplitHeads(torch.autograd.Function):
    """Does what `TorchKernels.split_heads` does, given one row's angles. The head size must be a power of two."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        heads: int,
        eps: float,
    ) -> tuple[Tensor, ...]:
        length, half = cos.shape
        block = ELEMENTS // (2 * half)
        ctx.heads = heads
        ctx.blocks = triton.cdiv(len(qkv), block)
        ctx.settings = (len(qkv), length, qkv.stride(0), eps, half, block)
        ctx.save_for_backward(qkv, query_gain, key_gain, cos, sin)
        query, key, value = _parts(qkv, heads, 2 * half)
        outputs = []
        for part, gain in ((query, query_gain), (key, key_gain)):
            outputs.append(part.new_empty(part.shape))
            _forward[(part.shape[1], ctx.blocks)](part, outputs[-1], gain, cos, sin, *ctx.settings)
        return *outputs, value

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *gains, cos, sin = ctx.saved_tensors
        head_size = 2 * cos.shape[1]
        d_qkv = torch.empty_like(qkv)
        parts = _parts(qkv, ctx.heads, head_size)
        d_parts = _parts(d_qkv, ctx.heads, head_size)
        d_gains = []
        for part, d_output, d_part, gain in zip(parts, d_outputs, d_parts, gains, strict=False):
            heads = part.shape[1]
            rows = None if gain is None else cos.new_empty(ctx.blocks * heads, head_size)
            _backward[(heads, ctx.blocks)](part, d_output.contiguous(), d_part, gain, rows, cos, sin, *ctx.settings)
            d_gains.append(None if rows is None else rows.sum(0).to(gain.dtype))
        # torch copies strided tensors an element at a time, so wider elements go faster.
        d_parts[2].view(torch.int64).copy_(d_outputs[2].contiguous().view(torch.int64))
        return d_qkv, *d_gains, None, None, None, None
