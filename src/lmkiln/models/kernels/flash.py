"""Attention within the documents of packed rows, with no mask: torch's flash kernel for sequences of any lengths."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "lmkiln"  # What this attention is registered as in transformers.
_SDPA = AttentionInterface()["sdpa"]
_LARGEST_HEAD = 128


def is_available(device: torch.device) -> bool:
    """Tells whether the device can run the flash kernel, which needs Ampere or later."""
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def can_attend(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return dtype != torch.float32 and head_size % 8 == 0 and head_size <= _LARGEST_HEAD and is_available(device)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    longest: int,
    causal: bool,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attends within each document. Tensors are [tokens, heads, head size]. Keys and values may have fewer heads."""
    # This is the operator beneath torch.nn.attention.varlen, which torch 2.9 lacks and which has no dropout.
    # The operator has its own backward pass.
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, boundaries, boundaries, longest, longest, dropout, causal, False, scale=scale
    )[0]
    return mixed


def suits(model: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether a stock decoder's attention can be replaced, and spans the whole document in every layer."""
    config = model.config
    return (
        model.is_backend_compatible()
        and config._attn_implementation in ("sdpa", _NAME)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and not any(getattr(config, name, None) for name in ("sliding_window", "kv_lora_rank", "lmkiln_class"))
        and can_attend(
            device, dtype, getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        )
    )


def install(model: Any) -> None:
    """Has a stock decoder attend this way whenever it is given `cu_seq_lens_q`, and as before otherwise."""
    AttentionInterface.register(_NAME, _stock_attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_NAME)


def _stock_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **named: Any
) -> Any:
    """Attends in transformers' form: from [rows, heads, length, head size] to [rows, length, heads, head size]."""
    boundaries = named.get("cu_seq_lens_q")
    if boundaries is None:
        return _SDPA(module, query, key, value, attention_mask, **named)
    rows, _, length, _ = query.shape
    scale = named.get("scaling")
    # Under autocast, rotary positions turn queries and keys into fp32.
    query, key, value = (x.transpose(1, 2).flatten(0, 1).to(value.dtype) for x in (query, key, value))
    if value.dtype == torch.float32:
        mixed = _each_document(query, key, value, boundaries, scale)
    else:
        mixed = attend(query, key, value, boundaries, length, True, named.get("dropout", 0.0), scale)
    return mixed.unflatten(0, (rows, length)), None


def _each_document(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float | None) -> Tensor:
    """Does what `attend` does, slowly and on any device, so that a model can first be checked in fp32."""
    parts = []
    for start, end in pairwise(boundaries.tolist()):
        q, k, v = (x[start:end].transpose(0, 1) for x in (query, key, value))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        parts.append(mixed.transpose(0, 1))
    return torch.cat(parts)
