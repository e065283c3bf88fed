"""Attention on rows so short that one program holds a whole head of one.

The flash kernels work in tiles of 128 and keep several buffers, so that on sentences most of their time is waste.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_BLOCK = 32  # Each size of block is compiled once.
_VARYING = ["queries", "keys", "causal"]


@triton.jit
def _head_of(tensor, stride, length, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the addresses of this program's [BLOCK, SIZE] tile, and which of them exist."""
    position = tl.arange(0, BLOCK)[:, None]
    token = tl.program_id(1).to(tl.int64) * length + position
    return tensor + token * stride + tl.program_id(0) * SIZE + tl.arange(0, SIZE)[None, :], position < length


@triton.jit
def _load(tensor, stride, length, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    addresses, exists = _head_of(tensor, stride, length, SIZE, BLOCK)
    return tl.load(addresses, mask=exists, other=0.0)


@triton.jit
def _store(tensor, stride, tile, length, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    addresses, exists = _head_of(tensor, stride, length, SIZE, BLOCK)
    tl.store(addresses, tile, mask=exists)


@triton.jit
def _weights(q, k, query_groups, key_groups, queries, keys, causal, scale, BLOCK: tl.constexpr):
    """Returns the softmax of the scores, over the keys that each query sees."""
    row = tl.program_id(1)
    position = tl.arange(0, BLOCK)
    query_group = tl.load(query_groups + row * queries + position, mask=position < queries, other=0).to(tl.int32)
    key_group = tl.load(key_groups + row * keys + position, mask=position < keys, other=-1).to(tl.int32)
    last_seen = tl.where(causal != 0, position, BLOCK)
    sees = (query_group[:, None] == key_group[None, :]) & (position[None, :] <= last_seen[:, None])
    scores = tl.where(sees, tl.dot(q, tl.trans(k)) * scale, -1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    output,
    output_stride,
    query,
    key,
    value,
    query_groups,
    key_groups,
    query_stride,
    key_stride,
    value_stride,
    queries,
    keys,
    causal,
    scale,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    q = _load(query, query_stride, queries, SIZE, BLOCK)
    k = _load(key, key_stride, keys, SIZE, BLOCK)
    v = _load(value, value_stride, keys, SIZE, BLOCK)
    weights = _weights(q, k, query_groups, key_groups, queries, keys, causal, scale, BLOCK)
    _store(output, output_stride, tl.dot(weights.to(v.dtype), v), queries, SIZE, BLOCK)


@triton.jit(do_not_specialize=_VARYING)
def _backward(
    d_output,
    d_query,
    d_key,
    d_value,
    d_output_stride,
    d_query_stride,
    d_key_stride,
    d_value_stride,
    query,
    key,
    value,
    query_groups,
    key_groups,
    query_stride,
    key_stride,
    value_stride,
    queries,
    keys,
    causal,
    scale,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    q = _load(query, query_stride, queries, SIZE, BLOCK)
    k = _load(key, key_stride, keys, SIZE, BLOCK)
    v = _load(value, value_stride, keys, SIZE, BLOCK)
    d_mixed = _load(d_output, d_output_stride, queries, SIZE, BLOCK)
    weights = _weights(q, k, query_groups, key_groups, queries, keys, causal, scale, BLOCK)
    _store(d_value, d_value_stride, tl.dot(tl.trans(weights.to(v.dtype)), d_mixed), keys, SIZE, BLOCK)
    d_weights = tl.dot(d_mixed, tl.trans(v))
    d_scores = (weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None]) * scale).to(q.dtype)
    _store(d_query, d_query_stride, tl.dot(d_scores, k), queries, SIZE, BLOCK)
    _store(d_key, d_key_stride, tl.dot(tl.trans(d_scores), q), keys, SIZE, BLOCK)


def can_attend(device: torch.device, rows: int, length: int, head_size: int) -> bool:
    """Tells whether a batch of this size fits the kernel."""
    # Without Hopper's matrix instructions, tiles of 128 don't fit in the registers.
    longest = 128 if torch.cuda.get_device_capability(device)[0] == 9 else 64
    return head_size in (32, 64) and length <= longest and rows < 2**16


def _parts(joined: Sequence[Tensor]) -> list[Tensor]:
    """Returns views of the queries, the keys and the values."""
    width = sum(x.shape[1] for x in joined) // 3
    return [part for x in joined for part in x.split(width, dim=1)]


def _launch(kernel: Any, results: list[Tensor], inputs: Sequence[Tensor], causal: bool, heads: int) -> None:
    """Runs one program for each head of each row."""
    query_groups, key_groups, *joined = inputs
    parts = _parts(joined)
    rows, queries = query_groups.shape
    keys = key_groups.shape[1]
    size = parts[0].shape[1] // heads
    block = max(_SMALLEST_BLOCK, triton.next_power_of_2(max(queries, keys)))
    written = (*results, *(x.stride(0) for x in results))
    read = (*parts, query_groups, key_groups, *(x.stride(0) for x in parts))
    kernel[(heads, rows)](*written, *read, queries, keys, int(causal), size**-0.5, size, block, num_warps=block // 16)


class ShortAttention(torch.autograd.Function):
    """Attends on tensors of [rows * length, features], which hold the queries, keys and values in that order.

    Those that come joined get a joined gradient, with no copy. A query sees the keys in its row that have the same
    group as it has. The groups are [rows, length], and not negative.
    """

    @staticmethod
    def forward(
        ctx: Any, query_groups: Tensor, key_groups: Tensor, causal: bool, heads: int, *joined: Tensor
    ) -> Tensor:
        inputs = (query_groups.contiguous(), key_groups.contiguous(), *joined)
        ctx.save_for_backward(*inputs)
        ctx.settings = (causal, heads)
        query = _parts(joined)[0]
        output = query.new_empty(query.shape)
        _launch(_forward, [output], inputs, causal, heads)
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in inputs[2:]]
        _launch(_backward, [d_outputs[0].contiguous(), *_parts(gradients)], inputs, *ctx.settings)
        return None, None, None, None, *gradients
