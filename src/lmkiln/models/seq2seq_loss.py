"""An encoder-decoder's summed loss on padded pairs. Label smoothing applies to training only."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.rows import NO_TARGET, Batch
from lmkiln.models.building import Model
from lmkiln.models.configs import own_class_of
from lmkiln.models.lora import has_adapters
from lmkiln.models.objective import FastObjective, Objective
from lmkiln.models.output_loss import linear_loss


def seq2seq_loss(model: Model, setup: Setup, smoothing: float = 0.0) -> Objective:
    config = model.config
    is_fast = (
        config.model_type == "mbart"
        and not own_class_of(config)
        and not (
            config.attention_dropout
            or config.activation_dropout
            or config.encoder_layerdrop
            or config.decoder_layerdrop
        )
        and not (has_adapters(model) or setup.compiler == "torch.compile" or model.final_logits_bias.any())
    )
    return MBartLoss(model, setup, smoothing) if is_fast else StockSeq2SeqLoss(model, setup, smoothing)


class MBartLoss(FastObjective):
    """A faster forward pass over stock mBART's own parameters: joined projections, and no mask where none is needed."""

    def __init__(self, model: Model, setup: Setup, smoothing: float) -> None:
        super().__init__(model, setup, model.config.dropout)
        self._smoothing = smoothing

    def forward(self, batch: Batch) -> Tensor:
        encoder, decoder = self.model.model.encoder, self.model.model.decoder
        real = batch.extra["attention_mask"]
        mask = None if real.all() and not batch.is_fixed else self._tensor(real > 0)
        stream = self._embed(encoder, batch.input_ids)
        for layer in encoder.layers:
            stream = self._run(layer, (mask, None), stream, None)
        memory = encoder.layer_norm(stream).to(self.dtype)
        stream = self._embed(decoder, batch.extra["decoder_input_ids"])
        positions = self._positions(batch)
        for layer in decoder.layers:
            kept = positions if layer is decoder.layers[-1] else None
            stream = self._run(layer, (mask, kept), stream, memory)
        hidden, smoothing = decoder.layer_norm(stream).to(self.dtype), self._smoothing if self.training else 0.0
        return linear_loss(hidden, self.model.lm_head.weight, self._targets(batch), self.kernels, smoothing)

    def _embed(self, side: Any, ids: np.ndarray) -> Tensor:
        positions = side.embed_positions.weight[side.embed_positions.offset :][: ids.shape[1]]
        return self._drop(side.layernorm_embedding(side.embed_tokens(self._tensor(ids)) + positions))

    def _layer(
        self, layer: Any, mask: Tensor | None, kept: Tensor | None, stream: Tensor, memory: Tensor | None
    ) -> Tensor:
        own, hidden = layer.self_attn, layer.self_attn_layer_norm(stream).to(self.dtype)
        qkv, causal = self._project(hidden, own.q_proj, own.k_proj, own.v_proj), memory is not None
        stream = stream + self._attend(own, qkv, None, None if causal else mask, causal)
        if memory is not None:
            cross, hidden = layer.encoder_attn, layer.encoder_attn_layer_norm(stream).to(self.dtype)
            keys_and_values = self._project(memory, cross.k_proj, cross.v_proj)
            stream = stream + self._attend(cross, self._project(hidden, cross.q_proj), keys_and_values, mask, False)
        if kept is not None:
            stream = stream.flatten(0, 1).index_select(0, kept)
        inner = layer.activation_fn(self._project(layer.final_layer_norm(stream).to(self.dtype), layer.fc1))
        return stream + self._drop(self._project(inner, layer.fc2))

    def _attend(self, attention: Any, own: Tensor, other: Tensor | None, mask: Tensor | None, causal: bool) -> Tensor:
        mixed = self.kernels.padded_attention(own, other, mask, attention.num_heads, causal)
        return self._drop(self._project(mixed, attention.out_proj))


class StockSeq2SeqLoss(Objective):
    """Any encoder-decoder, through its own forward pass. Where its logits are plainly the output layer's product,
    that is taken out of the pass and done in chunks."""

    def __init__(self, model: Model, setup: Setup, smoothing: float) -> None:
        super().__init__(model, setup)
        self._smoothing, self._output = smoothing, model.get_output_embeddings()
        was_training = model.training
        model.eval()
        self._is_plain = not own_class_of(model.config) and self._logits_are_plain()
        model.train(was_training)

    def compile_for(self, tokens: int) -> None:
        self._compile_layers()

    def forward(self, batch: Batch) -> Tensor:
        inputs = {name: self._tensor(array) for name, array in {"input_ids": batch.input_ids, **batch.extra}.items()}
        smoothing = self._smoothing if self.training else 0.0
        with self._stock_pass():
            output = self._hidden(inputs) if self._is_plain else self.model(**inputs, use_cache=False).logits
        if not self._is_plain:
            labels = self._tensor(batch.labels).flatten()
            return F.cross_entropy(
                output.flatten(0, 1).float(), labels, ignore_index=NO_TARGET, reduction="sum", label_smoothing=smoothing
            )
        hidden = output.flatten(0, 1).index_select(0, self._positions(batch)).to(self.dtype)
        return linear_loss(hidden, self._output.weight, self._targets(batch), self.kernels, smoothing)

    def _hidden(self, inputs: dict[str, Tensor]) -> Tensor:
        seen: list[Tensor] = []

        def divert(_module: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:, :0].detach(),)

        with self._output.register_forward_pre_hook(divert):
            self.model(**inputs, use_cache=False)
        return seen[0]

    @torch.no_grad()
    def _logits_are_plain(self) -> bool:
        ids = torch.arange(3, 6, device=self.model.device)[None]
        inputs = {"input_ids": ids, "decoder_input_ids": ids}
        with suppress(RuntimeError, AttributeError, IndexError):
            logits = self.model(**inputs, use_cache=False).logits
            return torch.allclose(self._hidden(inputs) @ self._output.weight.T, logits, rtol=1e-4, atol=1e-4)
        return False
