"""A decoder's summed loss on packed rows, as one module around the stock model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.models.builder import Model
from lmkiln.models.configs import has_fast_forward, own_class_of
from lmkiln.models.forward.distillation import Head
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import FastObjective, Objective
from lmkiln.models.forward.output_loss import chunk_size, head_losses
from lmkiln.models.forward.stock_decoder import OwnModelLoss, StockLoss
from lmkiln.models.kernels import flash
from lmkiln.models.kernels.reference import Layout


def decoder_loss(model: Model, setup: Setup, dropout: float = 0.0) -> Objective:
    """Returns the fastest objective that suits this decoder."""
    if own_class_of(model.config):
        return OwnModelLoss(model, setup)
    if has_fast_forward(model.config):
        return Qwen3Loss(model, setup, dropout)
    return StockLoss(model, setup)


class Qwen3Loss(FastObjective):
    """Runs a faster forward pass over stock Qwen3's own parameters, with joined projections and fused kernels."""

    def __init__(self, model: Model, setup: Setup, dropout: float) -> None:
        super().__init__(model, setup, dropout)
        self._heads = model.config.num_attention_heads
        self._eps = model.config.rms_norm_eps
        head_size = model.model.layers[0].self_attn.head_dim
        self._uses_flash = flash.can_attend(torch.device(setup.device), self.dtype, head_size)

    def loss(self, inputs: Inputs) -> Tensor:
        hidden, targets = self._with_targets(self._flat_hidden(inputs), inputs)
        return self._output_loss(hidden, self.model.lm_head.weight, targets)

    def target_losses(self, inputs: Inputs) -> Tensor:
        """Returns the cross-entropy at each of the places that `inputs["positions"]` lists."""
        return self._losses_at(self._flat_hidden(inputs).index_select(0, inputs["positions"]), inputs["targets"])

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        states = self._flat_hidden(inputs).index_select(0, inputs["positions"])
        return states, self._linear_head(self.model.lm_head.weight)

    def _losses_at(self, hidden: Tensor, targets: Tensor) -> Tensor:
        weight = self.model.lm_head.weight.to(hidden.dtype)
        head = partial(self.kernels.matmuls.linear, weight=weight)
        return head_losses(hidden, head, targets, chunk_size(len(weight), hidden.device))

    def _flat_hidden(self, inputs: Inputs) -> Tensor:
        """Returns each token's last hidden state, as [tokens, features]."""
        backbone = self.model.model
        layout = Layout(inputs, backbone.rotary_emb.inv_freq, causal=True)
        stream = self._drop(backbone.embed_tokens(inputs["input_ids"].flatten()).float())
        update = None
        if self.is_compiled:  # Otherwise the first layer would need a graph of its own.
            stream.requires_grad_()
            update = torch.zeros_like(stream, dtype=self.dtype, requires_grad=True)
        for layer in backbone.layers:
            stream, update = self._run(layer, (layout,), stream, update)
        return self.kernels.add_norm(stream, update, backbone.norm.weight, self._eps)[1]

    def _layer(self, layer: Any, layout: Layout, stream: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        stream, qkv = self._before_attention(layer, stream, update)
        gains = (layer.self_attn.q_norm.weight, layer.self_attn.k_norm.weight)
        mixed = self.kernels.attention(qkv, gains, layout, self._heads, self._eps)
        return self._after_attention(layer, stream, mixed)

    def _before_attention(self, layer: Any, stream: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        attention = layer.self_attn
        stream, hidden = self.kernels.add_norm(stream, update, layer.input_layernorm.weight, self._eps)
        return stream, self._project(hidden, attention.q_proj, attention.k_proj, attention.v_proj)

    def _after_attention(self, layer: Any, stream: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        update = self._drop(self._project(mixed, layer.self_attn.o_proj))
        stream, hidden = self.kernels.add_norm(stream, update, layer.post_attention_layernorm.weight, self._eps)
        inner = self.kernels.swiglu(self._project(hidden, layer.mlp.gate_proj, layer.mlp.up_proj))
        return stream, self._drop(self._project(inner, layer.mlp.down_proj))
