"""Attention within the documents of packed rows, by FlashAttention's method (Dao, 2023).

torch's own flash kernel doesn't use Hopper's matrix instructions. The rows are taken as one long sequence, in which a
tile of queries meets only the keys of its own documents. No two programs add to one sum, so the result is repeatable.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.models.kernels.reference import Span

_LOG2_E = tl.constexpr(1.4426950408889634)  # A GPU has an instruction for powers of two.
_UNSEEN = tl.constexpr(-1e30)  # With minus infinity, a query that sees no key of a tile would get NaN.
# A program holds so many tokens, and goes through the others that they meet so many at a time.
# On an H100, these came within a tenth of the quickest sizes tried, for heads of 32 to 128.
_OWN = tl.constexpr(64)
_OTHER = tl.constexpr(32)


@triton.jit
def _load(tensor, stride, head, positions, tokens, SIZE: tl.constexpr):
    """Returns one head of these tokens, as [positions, SIZE]."""
    addresses = tensor + positions[:, None].to(tl.int64) * stride + head * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(addresses, mask=positions[:, None] < tokens, other=0.0)


@triton.jit
def _store(tensor, tile, head, positions, tokens, SIZE: tl.constexpr):
    rows = positions[:, None].to(tl.int64) * tl.num_programs(1) + head
    tl.store(tensor + rows * SIZE + tl.arange(0, SIZE)[None, :], tile, mask=positions[:, None] < tokens)


@triton.jit
def _spans(firsts, ends, positions, tokens):
    """Returns where the tokens that each of these meets begin and end."""
    within = tl.minimum(positions, tokens - 1)
    return tl.load(firsts + within), tl.load(ends + within)


@triton.jit
def _masked(scores, others, first, end):
    return tl.where((others[None, :] >= first[:, None]) & (others[None, :] < end[:, None]), scores, _UNSEEN)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    output,
    log_totals,
    query,
    key,
    value,
    firsts,
    ends,
    tokens,
    STRIDES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
):
    head = tl.program_id(1)
    queries = tl.program_id(0) * _OWN + tl.arange(0, _OWN)
    first, end = _spans(firsts, ends, queries, tokens)
    q = _load(query, STRIDES[0], head, queries, tokens, SIZE)
    scale = SIZE**-0.5 * _LOG2_E
    largest = tl.full([_OWN], _UNSEEN, tl.float32)
    total = tl.zeros([_OWN], tl.float32)
    mixed = tl.zeros([_OWN, SIZE], tl.float32)
    latest_first = tl.max(first, 0)
    earliest_end = tl.min(end, 0)
    for start in range(tl.min(first, 0) // _OTHER * _OTHER, tl.max(end, 0), _OTHER):
        keys = start + tl.arange(0, _OTHER)
        k = _load(key, STRIDES[1], head // GROUP, keys, tokens, SIZE)
        v = _load(value, STRIDES[2], head // GROUP, keys, tokens, SIZE)
        scores = tl.dot(q, tl.trans(k))
        if (start < latest_first) | (start + _OTHER > earliest_end):  # Most tiles are seen whole.
            scores = _masked(scores, keys, first, end)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2((scores - new_largest[:, None]) * scale)
        shrinking = tl.exp2((largest - new_largest) * scale)
        total = total * shrinking + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrinking[:, None])
        largest = new_largest
    _store(output, mixed / total[:, None], head, queries, tokens, SIZE)
    tl.store(log_totals + head * tokens + queries, largest * scale + tl.log2(total), mask=queries < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _backward_of_queries(
    d_query,
    means,
    d_output,
    output,
    log_totals,
    query,
    key,
    value,
    firsts,
    ends,
    tokens,
    STRIDES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
):
    head = tl.program_id(1)
    queries = tl.program_id(0) * _OWN + tl.arange(0, _OWN)
    first, end = _spans(firsts, ends, queries, tokens)
    q = _load(query, STRIDES[0], head, queries, tokens, SIZE)
    width = tl.num_programs(1) * SIZE
    d_mixed = _load(d_output, width, head, queries, tokens, SIZE)
    # The weighted mean of the weights' gradients, which the keys' kernel needs too.
    mean = tl.sum(d_mixed.to(tl.float32) * _load(output, width, head, queries, tokens, SIZE), 1)
    tl.store(means + head * tokens + queries, mean, mask=queries < tokens)
    log_total = tl.load(log_totals + head * tokens + queries, mask=queries < tokens, other=0.0)
    d_q = tl.zeros([_OWN, SIZE], tl.float32)
    latest_first = tl.max(first, 0)
    earliest_end = tl.min(end, 0)
    for start in range(tl.min(first, 0) // _OTHER * _OTHER, tl.max(end, 0), _OTHER):
        keys = start + tl.arange(0, _OTHER)
        k = _load(key, STRIDES[1], head // GROUP, keys, tokens, SIZE)
        v = _load(value, STRIDES[2], head // GROUP, keys, tokens, SIZE)
        scores = tl.dot(q, tl.trans(k))
        if (start < latest_first) | (start + _OTHER > earliest_end):  # Most tiles are seen whole.
            scores = _masked(scores, keys, first, end)
        weights = tl.exp2(scores * (SIZE**-0.5 * _LOG2_E) - log_total[:, None])
        d_scores = weights * (tl.dot(d_mixed, tl.trans(v)) - mean[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    _store(d_query, d_q * SIZE**-0.5, head, queries, tokens, SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _backward_of_keys(
    d_key,
    d_value,
    means,
    d_output,
    log_totals,
    query,
    key,
    value,
    firsts,
    ends,
    tokens,
    STRIDES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
):
    key_head = tl.program_id(1)
    keys = tl.program_id(0) * _OWN + tl.arange(0, _OWN)
    first, end = _spans(firsts, ends, keys, tokens)
    k = _load(key, STRIDES[1], key_head, keys, tokens, SIZE)
    v = _load(value, STRIDES[2], key_head, keys, tokens, SIZE)
    d_k = tl.zeros([_OWN, SIZE], tl.float32)
    d_v = tl.zeros([_OWN, SIZE], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for start in range(tl.min(first, 0) // _OTHER * _OTHER, tl.max(end, 0), _OTHER):
            queries = start + tl.arange(0, _OTHER)
            q = _load(query, STRIDES[0], head, queries, tokens, SIZE)
            d_mixed = _load(d_output, tl.num_programs(1) * GROUP * SIZE, head, queries, tokens, SIZE)
            log_total = tl.load(log_totals + head * tokens + queries, mask=queries < tokens, other=0.0)
            mean = tl.load(means + head * tokens + queries, mask=queries < tokens, other=0.0)
            scores = _masked(tl.dot(k, tl.trans(q)), queries, first, end)
            weights = tl.exp2(scores * (SIZE**-0.5 * _LOG2_E) - log_total[None, :])
            d_v = tl.dot(weights.to(v.dtype), d_mixed, d_v)
            d_scores = weights * (tl.dot(v, tl.trans(d_mixed)) - mean[None, :])
            d_k = tl.dot(d_scores.to(k.dtype), q, d_k)
    _store(d_key, d_k * SIZE**-0.5, key_head, keys, tokens, SIZE)
    _store(d_value, d_v, key_head, keys, tokens, SIZE)


def can_attend(device: torch.device) -> bool:
    """Tells whether the card is a Hopper. Earlier ones have nothing that torch's kernel leaves unused."""
    return torch.cuda.get_device_capability(device)[0] == 9


def _launch(kernel: Any, results: list[Tensor], inputs: list[Tensor], span: Span) -> None:
    """Runs a program for each tile and head of the first result."""
    query, key, value = inputs[-3:]
    tokens, heads, size = results[0].shape
    strides = (query.stride(0), key.stride(0), value.stride(0))
    group = query.shape[1] // key.shape[1]  # The query heads that share a key head.
    kernel[(triton.cdiv(tokens, _OWN.value), heads)](*results, *inputs, *span, tokens, strides, group, size)


class DocumentAttention(torch.autograd.Function):
    """Attends on tensors of [tokens, heads, head size], given `Layout.spans`. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, seen_keys: Span, seeing_queries: Span) -> Tensor:
        output = query.new_empty(query.shape)
        log_totals = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch(_forward, [output, log_totals], [query, key, value], seen_keys)
        ctx.save_for_backward(output, log_totals, query, key, value)
        ctx.spans = (seen_keys, seeing_queries)
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        output, log_totals, *inputs = ctx.saved_tensors
        seen_keys, seeing_queries = ctx.spans
        d_output = d_outputs[0].contiguous()
        d_query, d_key, d_value = (x.new_empty(x.shape) for x in inputs)
        means = torch.empty_like(log_totals)
        _launch(_backward_of_queries, [d_query, means], [d_output, output, log_totals, *inputs], seen_keys)
        _launch(_backward_of_keys, [d_key, d_value], [means, d_output, log_totals, *inputs], seeing_queries)
        return d_query, d_key, d_value, None, None
