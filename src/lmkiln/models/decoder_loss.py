"""A decoder's summed loss on packed rows, as one module around the stock model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.rows import Batch
from lmkiln.errors import InputError
from lmkiln.models.building import Model
from lmkiln.models.configs import has_fast_forward, own_class_of
from lmkiln.models.kernels.reference import Layout, TorchKernels
from lmkiln.models.lora import has_adapters
from lmkiln.models.objective import FastObjective, Objective
from lmkiln.models.output_loss import chunk_size, head_loss, linear_loss


def decoder_loss(model: Model, setup: Setup, dropout: float = 0.0) -> Objective:
    if own_class_of(model.config):
        return OwnModelLoss(model, setup)
    is_fast = has_fast_forward(model.config) and not has_adapters(model)
    return Qwen3Loss(model, setup, dropout) if is_fast else StockLoss(model, setup)


class Qwen3Loss(FastObjective):
    """A faster forward pass over stock Qwen3's own parameters: joined projections and fused kernels."""

    def forward(self, batch: Batch) -> Tensor:
        kernels = self._kernels_for(batch)
        input_ids, backbone = self._tensor(batch.input_ids), self.model.model
        layout = Layout.of(batch, backbone.rotary_emb.inv_freq, causal=True)
        stream, update = self._drop(backbone.embed_tokens(input_ids.flatten())), None
        for layer in backbone.layers:
            stream, update = self._run(layer, (kernels, layout), stream, update)
        _, hidden = kernels.add_norm(stream, update, backbone.norm.weight, self.model.config.rms_norm_eps)
        hidden, targets = self._with_targets(hidden, batch)
        return linear_loss(hidden, self.model.lm_head.weight, targets, kernels)

    def _layer(
        self, layer: Any, kernels: TorchKernels, layout: Layout, stream: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention, mlp, heads = layer.self_attn, layer.mlp, self.model.config.num_attention_heads
        eps = self.model.config.rms_norm_eps
        stream, hidden = kernels.add_norm(stream, update, layer.input_layernorm.weight, eps)
        qkv = self._project(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        mixed = kernels.attention(qkv, (attention.q_norm.weight, attention.k_norm.weight), layout, heads, eps)
        update = self._drop(self._project(mixed, attention.o_proj))
        stream, hidden = kernels.add_norm(stream, update, layer.post_attention_layernorm.weight, eps)
        inner = kernels.swiglu(self._project(hidden, mlp.gate_proj, mlp.up_proj))
        return stream, self._drop(self._project(inner, mlp.down_proj))


class StockLoss(Objective):
    """Any decoder, through its own backbone. Families differ in ways that no config field tells reliably,
    so two tiny forward passes find out how this one makes its logits and keeps documents apart."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self._compiled: Callable[..., Any] = self._hidden
        was_training = model.training
        model.eval()
        with torch.no_grad():
            self._head = self._find_head()
            self._needs_mask = self._documents_leak()
        model.train(was_training)

    def compile_for(self, tokens: int) -> None:
        super().compile_for(tokens)
        self._compiled = torch.compile(self._hidden, dynamic=False)

    def forward(self, batch: Batch) -> Tensor:
        model, input_ids = self.model, self._tensor(batch.input_ids)
        backbone = self._compiled if self._runs_compiled(batch) else self._hidden
        with self._stock_pass():
            hidden = backbone(input_ids, **self._packing(batch, self._needs_mask)).flatten(0, 1)
            hidden, targets = self._with_targets(hidden, batch)
            if self._head is not None:
                return head_loss(hidden, self._head, targets, chunk_size(model.config.vocab_size, model.device))
        return linear_loss(hidden.to(self.dtype), model.get_output_embeddings().weight, targets, self.kernels)

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        hidden: Tensor = self.model.base_model(input_ids=input_ids, use_cache=False, **packing)[0]
        return hidden

    def _packing(self, batch: Batch, with_mask: bool) -> dict[str, Tensor]:
        if not batch.is_packed:
            return {}
        starts = self._tensor(batch.starts)
        columns = torch.arange(starts.shape[1], device=starts.device)
        if not with_mask:
            return {"position_ids": columns - starts}
        hidden = (columns > columns[:, None]) | (columns < starts[:, :, None])
        return {"position_ids": columns - starts, "attention_mask": hidden[:, None] * -1e9}

    def _find_head(self) -> Callable[[Tensor], Tensor] | None:
        """None for a plain matrix, which has the faster loss."""
        model, ids = self.model, torch.arange(1, 3, device=self.model.device)[None]
        linear, config = model.get_output_embeddings(), model.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = linear(hidden) * scale
            return torch.tanh(logits / cap) * cap if cap else logits

        if not torch.allclose(head(self._hidden(ids)), model(input_ids=ids).logits, rtol=1e-3, atol=1e-4):
            raise InputError(f"lmkiln can't reproduce the logits of a {config.model_type} model. Choose another.")
        return head if cap or scale != 1 or linear.bias is not None else None

    def _documents_leak(self) -> bool:
        """Whether restarted positions alone fail to separate documents, so that a mask is needed."""
        ids = np.array([[1, 3], [2, 3]])
        batch = Batch(ids, ids, np.array([[0, 1], [0, 1]]))
        for with_mask in (False, True):
            with suppress(RuntimeError, TypeError, ValueError):
                hidden = self._hidden(self._on_device(batch)[0], **self._packing(batch, with_mask))
                if torch.allclose(hidden[0, 1], hidden[1, 1], rtol=1e-5, atol=1e-5):
                    return with_mask
        raise InputError(
            f"A {self.model.config.model_type} model can't keep the documents of a packed row apart. Choose another."
        )


class OwnModelLoss(StockLoss):
    """A user's class can do anything in its forward pass, so all of that runs, and its logits are taken as they are."""

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False, **packing).logits
        return logits

    def _find_head(self) -> Callable[[Tensor], Tensor]:
        self._hidden(torch.arange(1, 3, device=self.model.device)[None])  # Any error in it shows here, in full.
        return lambda logits: logits

    def _documents_leak(self) -> bool:
        with suppress(InputError):
            return super()._documents_leak()
        return False  # It ignores positions and masks, so it sees across the documents of a row.
