"""A faster pass over the stock parameters of BERT and its kin, for a CPU. It does no work for padding."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.devices.device import DTYPES
from lmkiln.models.activation_checkpoints import recomputed
from lmkiln.models.builder import Model
from lmkiln.models.configs import Config, own_class_of
from lmkiln.models.forward.dropout import quick_dropout
from lmkiln.models.forward.projections import Projector
from lmkiln.models.kernels.unpadded import FusedUnpaddedAttention, Packing, UnpaddedAttention
from lmkiln.models.onnx_model import OnnxModel

__all__ = ["FastEncoder", "Packing", "fast_encoder", "is_bert_like", "kept_encoder"]

_ROBERTAS = ("roberta", "xlm-roberta", "camembert", "data2vec-text")
_FAMILIES = ("bert", "distilbert", "electra", *_ROBERTAS)


def is_bert_like(config: Config) -> bool:
    """Tells whether `FastEncoder` can run a model with this config."""
    has_plain_positions = getattr(config, "position_embedding_type", None) in (None, "absolute")
    is_encoder = not getattr(config, "is_decoder", False)
    return config.model_type in _FAMILIES and has_plain_positions and is_encoder and not own_class_of(config)


def fast_encoder(model: Model, setup: Setup | None = None) -> "FastEncoder | None":
    """Returns the faster pass over a stock backbone or a model with a head, or None if the stock pass must serve.

    Pass the run's `setup`: it chooses the precision and the kernels, and without it the pass is plain torch in fp32.
    Accelerators and torch.compile want few shapes, and FSDP gathers weights as modules are called, so they get None.
    """
    setup = setup or Setup()
    if isinstance(model, OnnxModel):
        return None
    is_on_cpu = setup.device == "cpu" and model.device.type == "cpu"
    if not is_on_cpu or setup.is_sharded or setup.compiler == "torch.compile" or not is_bert_like(model.config):
        return None
    return FastEncoder(model, setup)


def kept_encoder(model: Model) -> "FastEncoder | None":
    """Does the same for a finished model, which keeps the result, and so its packed weights, from call to call."""
    if not hasattr(model, "kept_encoder"):
        model.kept_encoder = fast_encoder(model)
    encoder: FastEncoder | None = model.kept_encoder
    return encoder


class _Parts(NamedTuple):
    """A layer's stock modules, under the same names for every family."""

    query: Any
    key: Any
    value: Any
    weights_dropout: nn.Dropout
    attention_output: Any
    attention_dropout: nn.Dropout | None
    attention_norm: nn.LayerNorm
    up: Any
    activation: Callable[[Tensor], Tensor]
    down: Any
    mlp_dropout: nn.Dropout
    mlp_norm: nn.LayerNorm


def _parts_of(layer: Any) -> _Parts:
    if hasattr(layer, "ffn"):  # DistilBERT's.
        own = layer.attention
        attention = (own.q_lin, own.k_lin, own.v_lin, own.dropout, own.out_lin, None, layer.sa_layer_norm)
        mlp = layer.ffn
        return _Parts(*attention, mlp.lin1, mlp.activation, mlp.lin2, mlp.dropout, layer.output_layer_norm)
    own = layer.attention.self
    after = layer.attention.output
    return _Parts(
        *(own.query, own.key, own.value, own.dropout),
        *(after.dense, after.dropout, after.LayerNorm),
        *(layer.intermediate.dense, layer.intermediate.intermediate_act_fn),
        *(layer.output.dense, layer.output.dropout, layer.output.LayerNorm),
    )


class FastEncoder:
    """Runs the model in pieces, on states that are [real tokens, width] in fp32.

    Dropout is the stock modules' own, at their rates. It is off in a module that is in eval mode, wherever no gradient
    is recorded, and everywhere if `has_dropout` is set to False. Matmuls are in the setup's precision even with no
    gradient.
    """

    def __init__(self, model: Model, setup: Setup) -> None:
        self._model = model
        self._backbone = model.base_model
        stack = self._backbone.transformer if model.config.model_type == "distilbert" else self._backbone.encoder
        self.layers: nn.ModuleList = stack.layer
        self.depth = len(self.layers)
        self.has_dropout = True
        self._setup = setup
        self._heads = model.config.num_attention_heads
        self._project = Projector(model, setup)
        self._attend = FusedUnpaddedAttention(setup.precision) if setup.compiler == "kernels" else UnpaddedAttention()

    def pack(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Packing:
        """Finds the real tokens of a batch of padded rows."""
        return Packing(input_ids, attention_mask, token_type_ids)

    def unpack(self, states: Tensor, packing: Packing) -> Tensor:
        """Returns [rows, length, width], with zeros for the padding."""
        return packing.padded(states)

    def embed(self, packing: Packing) -> Tensor:
        """Returns the first layer's input."""
        tables = self._backbone.embeddings
        ids = packing.packed(packing.input_ids)
        states = tables.word_embeddings(ids).float()
        if hasattr(tables, "token_type_embeddings"):
            types = torch.zeros_like(ids) if packing.token_type_ids is None else packing.packed(packing.token_type_ids)
            states = states + tables.token_type_embeddings(types)
        states = states + tables.position_embeddings(packing.packed(self._positions(packing.input_ids)))
        states = self._drop(tables.dropout, _normed(tables.LayerNorm, states))
        if hasattr(self._backbone, "embeddings_project"):  # ELECTRA's embeddings may be narrower than its layers.
            states = self._project(states, self._backbone.embeddings_project).float()
        return states

    def run(
        self, states: Tensor, packing: Packing, start: int = 0, stop: int | None = None, first_token_only: bool = False
    ) -> Tensor:
        """Runs the layers from `start` up to `stop`.

        With `first_token_only` it returns [rows, width], and the last of them does little for the other tokens.
        """
        layers = list(self.layers)[start:stop]
        if first_token_only and not layers:
            return packing.firsts(states)
        for layer in layers:
            forward = partial(self._layer, _parts_of(layer), packing, first_token_only and layer is layers[-1])
            is_recomputed = self._setup.recompute_activations and torch.is_grad_enabled()
            states = recomputed(forward, states) if is_recomputed else forward(states)
        return states

    def classify(self, first_token_states: Tensor) -> Tensor:
        """Returns a sequence classifier's logits in fp32, through its own pooler and head."""
        model = self._model
        dtype = DTYPES[self._setup.precision]
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            if model.config.model_type == "distilbert":
                features = model.dropout(model.pre_classifier(first_token_states).relu())
            elif model.config.model_type == "bert":
                features = model.dropout(self._backbone.pooler(first_token_states[:, None]))
            else:  # These heads pick each row's first token themselves.
                features = first_token_states[:, None]
            logits: Tensor = model.classifier(features)
        return logits.float()

    def _positions(self, input_ids: Tensor) -> Tensor:
        config = self._model.config
        if config.model_type not in _ROBERTAS:
            return torch.arange(input_ids.shape[1]).expand_as(input_ids)
        is_counted = input_ids != config.pad_token_id
        positions: Tensor = is_counted.cumsum(1) * is_counted + config.pad_token_id
        return positions

    def _layer(self, parts: _Parts, packing: Packing, first_token_only: bool, states: Tensor) -> Tensor:
        if first_token_only:
            other = self._project(states, parts.key, parts.value)
            states = packing.firsts(states)
            own = self._project(states, parts.query)
        else:
            other = None
            own = self._project(states, parts.query, parts.key, parts.value)
        mixed = self._attend(own, other, packing, self._heads, self._rate(parts.weights_dropout))
        update = self._drop(parts.attention_dropout, self._project(mixed, parts.attention_output))
        states = _normed(parts.attention_norm, states + update)
        inner = parts.activation(self._project(states, parts.up))
        update = self._drop(parts.mlp_dropout, self._project(inner, parts.down))
        return _normed(parts.mlp_norm, states + update)

    def _rate(self, dropout: nn.Dropout | None) -> float:
        if dropout is None or not (self.has_dropout and dropout.training and torch.is_grad_enabled()):
            return 0.0
        return dropout.p

    def _drop(self, dropout: nn.Dropout | None, x: Tensor) -> Tensor:
        rate = self._rate(dropout)
        return quick_dropout(x, rate) if rate else x


def _normed(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Applies the norm in fp32, whatever precision a frozen one is stored in."""
    return F.layer_norm(x, norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
