"""A faster pass for tuning published decoders of Llama's design, with or without adapters and frozen layers."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.models.builder import Model
from lmkiln.models.configs import Config, own_class_of
from lmkiln.models.forward.decoder import Qwen3Loss
from lmkiln.models.forward.distillation import Head
from lmkiln.models.forward.inputs import Arrays, Inputs
from lmkiln.models.forward.output_loss import frozen_losses, linear_loss
from lmkiln.models.forward.projections import Projector
from lmkiln.models.forward.shared_tokens import shared_tokens
from lmkiln.models.kernels.reference import Layout

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROTATIONS = ("default", "linear", "llama3")  # The others change with a row's length, or scale the attention.
_MOST_COMPUTED_SHARE = 0.98  # An estimate. Beyond it, gathering tokens costs more than leaving some out saves.


def is_llama_like(config: Config) -> bool:
    """Tells whether `LlamaLoss` can run a model with this config."""
    if config.model_type not in _FAMILIES or own_class_of(config):
        return False
    kinds = getattr(config, "layer_types", None)
    has_window = set(kinds) != {"full_attention"} if kinds else bool(getattr(config, "sliding_window", None))
    has_fixed_rotations = config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
    return config.hidden_act == "silu" and has_fixed_rotations and not (has_window or config.attention_dropout)


class LlamaLoss(Qwen3Loss):
    """Does no work that the loss and the trained weights don't need.

    The frozen lowest layers get no backward pass, and frozen weights are converted once. After the last layer's
    attention, only tokens with a target go on. On a CPU, where shapes may vary freely, tokens that documents share are
    computed once, and padding never. Matmuls are in the setup's precision even with no gradient.
    """

    def __init__(self, model: Model, setup: Setup, dropout: float = 0.0) -> None:
        super().__init__(model, setup, dropout)
        self._projector = Projector(model, setup)
        self._is_on_cpu = setup.device == "cpu" and setup.compiler != "torch.compile"

    def arrays(self, batch: Batch, rounded: bool = False) -> Arrays:
        arrays = super().arrays(batch, rounded)
        if not len(arrays["positions"]):  # The last layer needs a token to work on.
            arrays |= {"positions": np.array([0]), "targets": np.array([NO_TARGET])}
        if self._is_on_cpu and not (rounded or batch.is_fixed):
            shared = shared_tokens(batch)
            if len(shared.computed) < _MOST_COMPUTED_SHARE * batch.input_ids.size:
                arrays |= shared._asdict()
        return arrays

    def loss(self, inputs: Inputs) -> Tensor:
        hidden, targets = self.final_states(inputs)
        weight = self.model.lm_head.weight
        if self._is_on_cpu and (matrix := self._projector.frozen(weight)):
            return frozen_losses(hidden, matrix, targets, self.kernels).sum()
        return linear_loss(hidden, weight, targets, self.kernels)

    def target_losses(self, inputs: Inputs) -> Tensor:
        hidden, targets = self.final_states(inputs)
        if self._is_on_cpu and (matrix := self._projector.frozen(self.model.lm_head.weight)):
            return frozen_losses(hidden, matrix, targets, self.kernels)
        return self._losses_at(hidden, targets)

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        return self.final_states(inputs)[0], self._linear_head(self.model.lm_head.weight)

    def final_states(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns the output layer's input at the places that `inputs["positions"]` lists, and the targets there."""
        backbone = self.model.model
        layout = Layout(inputs, backbone.rotary_emb.inv_freq.float(), causal=True)
        ids = inputs["input_ids"].flatten()
        computed = inputs.tensors.get("computed")
        stream = self._drop(backbone.embed_tokens(ids if computed is None else ids[computed]).float())
        update = torch.zeros_like(stream, dtype=self.dtype) if self.is_compiled else None
        for layer in backbone.layers:
            is_needed = stream.requires_grad or _is_trained(layer)
            if self.is_compiled and is_needed:  # Otherwise the first trained layer would need a graph of its own.
                assert update is not None
                stream = _wanting_gradient(stream)
                update = _wanting_gradient(update)
            with nullcontext() if is_needed else torch.no_grad():
                stream, update = self._run(layer, (layout, inputs, layer is backbone.layers[-1]), stream, update)
        return self.kernels.add_norm(stream, update, backbone.norm.weight, self._eps)[1], inputs["targets"]

    def _layer(  # type: ignore[override]
        self, layer: Any, layout: Layout, inputs: Inputs, is_last: bool, stream: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention = layer.self_attn
        gains = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (None, None)
        sources = inputs.tensors.get("sources")
        stream, qkv = self._before_attention(layer, stream, update)
        if sources is not None:  # Attention takes whole rows.
            qkv = qkv.index_select(0, sources)
        mixed = self.kernels.attention(qkv, gains, layout, self._heads, self._eps)
        if is_last:
            positions = inputs["positions"]
            stream = stream.index_select(0, positions if sources is None else sources[positions])
            mixed = mixed.index_select(0, positions)
        elif sources is not None:
            mixed = mixed.index_select(0, inputs["computed"])
        return self._after_attention(layer, stream, mixed)

    def _project(self, hidden: Tensor, *linears: nn.Linear) -> Tensor:
        return self._projector(hidden, *linears)


def _wanting_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_()


def _is_trained(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())
