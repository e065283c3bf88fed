"""An encoder-decoder's summed loss on padded pairs. Label smoothing applies to training only."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.models.builder import Model
from lmkiln.models.configs import own_class_of
from lmkiln.models.forward.distillation import Head
from lmkiln.models.forward.dropout import KeptRows
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import FastObjective, Objective, in_eval_mode
from lmkiln.models.forward.output_loss import linear_loss
from lmkiln.models.lora import has_adapters


def seq2seq_loss(model: Model, setup: Setup, smoothing: float = 0.0) -> Objective:
    """Returns the fastest objective that suits this encoder-decoder."""
    if _is_plain_mbart(model):
        return MBartLoss(model, setup, smoothing)
    return StockSeq2SeqLoss(model, setup, smoothing)


def _is_plain_mbart(model: Model) -> bool:
    """Tells whether the model is an mBART that uses nothing that `MBartLoss` leaves out."""
    config = model.config
    if config.model_type != "mbart" or own_class_of(config):
        return False
    if config.attention_dropout or config.activation_dropout or config.encoder_layerdrop or config.decoder_layerdrop:
        return False
    return not (has_adapters(model) or model.final_logits_bias.any())


class MBartLoss(FastObjective):
    """Runs a faster forward pass over stock mBART's own parameters, with joined projections and fused kernels."""

    _parts = ("_before_attention", "_between_attentions", "_after_attention")
    minds_packing = False

    def __init__(self, model: Model, setup: Setup, smoothing: float) -> None:
        super().__init__(model, setup, model.config.dropout)
        self.smoothing = smoothing
        self._activation = model.model.encoder.layers[0].activation_fn.forward

    def loss(self, inputs: Inputs) -> Tensor:
        return self._output_loss(self._states(inputs), self.model.lm_head.weight, inputs["targets"])

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        return self._states(inputs), self._linear_head(self.model.lm_head.weight)

    def _states(self, inputs: Inputs) -> Tensor:
        """Returns the decoder's final state at each target."""
        encoder = self.model.model.encoder
        decoder = self.model.model.decoder
        real = inputs["attention_mask"] > 0
        stream = self._embed(encoder, inputs["input_ids"])
        for layer in encoder.layers:
            stream = self._run(layer, (real, None), stream, None)
        memory = self._layer_norm(encoder.layer_norm, stream).to(self.dtype)
        stream = self._embed(decoder, inputs["decoder_input_ids"])
        for layer in decoder.layers:
            kept = inputs["positions"] if layer is decoder.layers[-1] else None
            stream = self._run(layer, (real, kept), stream, memory)
        return self._layer_norm(decoder.layer_norm, stream).to(self.dtype)

    def _embed(self, side: Any, ids: Tensor) -> Tensor:
        positions = side.embed_positions.weight[side.embed_positions.offset :][: ids.shape[1]]
        embedded = (side.embed_tokens(ids) + positions).flatten(0, 1)
        return self._drop(self._layer_norm(side.layernorm_embedding, embedded))

    def _layer(self, layer: Any, real: Tensor, kept: Tensor | None, stream: Tensor, memory: Tensor | None) -> Tensor:
        """Runs a layer of either side.

        `real` marks the source's tokens, and `kept` lists the only positions that need an output. Only a decoder's
        layer has `memory`, the encoder's output.
        """

        def attend(own: Tensor, other: Tensor | None, causal: bool) -> Tensor:
            own = own.unflatten(0, (len(real), -1))
            other = None if other is None else other.unflatten(0, real.shape)
            heads = layer.self_attn.num_heads
            return self.kernels.padded_attention(own, other, None if causal else real, heads, causal).flatten(0, 1)

        attention = layer.self_attn
        qkv = self._before_attention(layer.self_attn_layer_norm, attention, stream)
        mixed = attend(qkv, None, causal=memory is not None)
        if memory is not None:
            attention = layer.encoder_attn
            stream, query, keys_and_values = self._between_attentions(layer, stream, mixed, memory)
            mixed = attend(query, keys_and_values, causal=False)
        rows = None
        if kept is not None:
            if not self.is_compiled:  # Runs of format version 1 drew this dropout for every row, and must resume alike.
                rows = KeptRows(kept, len(stream))
            stream = stream.index_select(0, kept)
            mixed = mixed.index_select(0, kept)
        return self._after_attention(attention, layer.final_layer_norm, layer.fc1, layer.fc2, stream, mixed, rows)

    # These are given modules and not layers, so that the encoder and the decoder share what is compiled.

    def _before_attention(self, norm: Any, attention: Any, stream: Tensor) -> Tensor:
        hidden = self._layer_norm(norm, stream).to(self.dtype)
        return self._project(hidden, attention.q_proj, attention.k_proj, attention.v_proj)

    def _between_attentions(self, layer: Any, stream: Tensor, mixed: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        cross = layer.encoder_attn
        stream = stream + self._drop(self._project(mixed, layer.self_attn.out_proj))
        hidden = self._layer_norm(layer.encoder_attn_layer_norm, stream).to(self.dtype)
        return stream, self._project(hidden, cross.q_proj), self._project(memory, cross.k_proj, cross.v_proj)

    def _after_attention(
        self, attention: Any, norm: Any, fc1: Any, fc2: Any, stream: Tensor, mixed: Tensor, rows: KeptRows | None
    ) -> Tensor:
        stream = stream + self._drop(self._project(mixed, attention.out_proj), rows)
        inner = self._activation(self._project(self._layer_norm(norm, stream).to(self.dtype), fc1))
        return stream + self._drop(self._project(inner, fc2))


class StockSeq2SeqLoss(Objective):
    """Runs any encoder-decoder through its own forward pass.

    Where its logits are plainly a matmul with the output layer, that is taken out of the pass and done in chunks.
    """

    minds_packing = False

    def __init__(self, model: Model, setup: Setup, smoothing: float) -> None:
        super().__init__(model, setup)
        self.smoothing = smoothing
        self._output = model.get_output_embeddings()
        with in_eval_mode(model):
            self._is_plain = not own_class_of(model.config) and self._logits_are_plain()

    def loss(self, inputs: Inputs) -> Tensor:
        smoothing = self.smoothing if self.training else 0.0
        output = self._hidden_or_logits(inputs)
        if not self._is_plain:
            labels = inputs["labels"].flatten()
            return F.cross_entropy(
                output.flatten(0, 1).float(), labels, ignore_index=NO_TARGET, reduction="sum", label_smoothing=smoothing
            )
        hidden = output.flatten(0, 1).index_select(0, inputs["positions"]).to(self.dtype)
        return linear_loss(hidden, self._output.weight, inputs["targets"], self.kernels, smoothing)

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        states = self._hidden_or_logits(inputs).flatten(0, 1).index_select(0, inputs["positions"])
        if not self._is_plain:
            return states, lambda logits: logits
        return states.to(self.dtype), self._linear_head(self._output.weight)

    def _hidden_or_logits(self, inputs: Inputs) -> Tensor:
        named = {"input_ids": inputs["input_ids"], **inputs.extra}
        with self._stock_pass():
            output: Tensor = self._hidden(named) if self._is_plain else self.model(**named, use_cache=False).logits
        return output

    def _hidden(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the output layer's input. A hook takes that, and gives the layer no positions in its place."""
        seen: list[Tensor] = []

        def divert(_module: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:, :0].detach(),)

        with self._output.register_forward_pre_hook(divert):
            self.model(**inputs, use_cache=False)
        return seen[0]

    def _logits_are_plain(self) -> bool:
        """Tells whether the logits are the hidden states times the output layer's matrix, with no bias or scale."""
        ids = torch.arange(3, 6, device=self.model.device)[None]
        inputs = {"input_ids": ids, "decoder_input_ids": ids}
        with suppress(RuntimeError, AttributeError, IndexError):
            logits = self.model(**inputs, use_cache=False).logits
            return torch.allclose(self._hidden(inputs) @ self._output.weight.T, logits, rtol=1e-4, atol=1e-4)
        return False
