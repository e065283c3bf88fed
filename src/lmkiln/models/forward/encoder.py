"""An encoder's summed loss on its masked positions. Only those go through the output layer."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.models.builder import Model
from lmkiln.models.configs import first_position, has_fast_forward, own_class_of
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import FastObjective, Objective, in_eval_mode
from lmkiln.models.kernels import flash
from lmkiln.models.kernels.reference import Layout
from lmkiln.models.lora import has_adapters
from lmkiln.util.errors import InputError


def encoder_loss(model: Model, setup: Setup, dropout: float = 0.0) -> "MaskedObjective":
    """Returns the fastest objective that suits this encoder."""
    if has_fast_forward(model.config) and not has_adapters(model):
        return ModernBertLoss(model, setup, dropout)
    return StockMaskedLoss(model, setup)


class MaskedObjective(Objective):
    """Gives the logits at the masked positions too."""

    def logits(self, batch: Batch) -> Tensor:
        """Returns a row of logits for each target."""
        return self._logits(self.inputs(batch))

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss, and for each target whether it was the likeliest token."""
        inputs = self.inputs(batch)
        logits = self._logits(inputs).float()
        targets = inputs["targets"]
        return F.cross_entropy(logits, targets, reduction="sum"), logits.argmax(1) == targets

    def _logits(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError


class ModernBertLoss(FastObjective, MaskedObjective):
    """Runs a faster forward pass over stock ModernBERT's own parameters, with fused kernels.

    After the last layer's attention, it leaves out the positions that have no target.
    """

    def __init__(self, model: Model, setup: Setup, dropout: float) -> None:
        super().__init__(model, setup, dropout)
        self._heads = model.config.num_attention_heads
        self._eps = model.config.norm_eps
        head_size = model.config.hidden_size // self._heads
        self._uses_flash = flash.can_attend(torch.device(setup.device), self.dtype, head_size)

    def loss(self, inputs: Inputs) -> Tensor:
        return self._output_loss(self._hidden(inputs), self.model.decoder.weight, inputs["targets"])

    def _logits(self, inputs: Inputs) -> Tensor:
        return self._project(self._hidden(inputs), self.model.decoder)

    def _hidden(self, inputs: Inputs) -> Tensor:
        """Returns the output layer's input for each target."""
        backbone = self.model.model
        head = self.model.head
        layout = Layout(inputs, backbone.rotary_emb.full_attention_inv_freq, causal=False)
        embedded = backbone.embeddings.tok_embeddings(inputs["input_ids"].flatten())
        stream = self._drop(self._layer_norm(backbone.embeddings.norm, embedded))
        update = None
        for layer in backbone.layers:
            kept = inputs["positions"] if layer is backbone.layers[-1] else None
            stream, update = self._run(layer, (layout, kept), stream, update)
        _, hidden = self.kernels.add_norm(stream, update, backbone.final_norm.weight, self._eps, centred=True)
        hidden = head.act(self._project(hidden, head.dense)).float()
        return self.kernels.add_norm(hidden, None, head.norm.weight, self._eps, centred=True)[1]

    def _layer(
        self, layer: Any, layout: Layout, kept: Tensor | None, stream: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if update is None:  # The first layer takes the embedding's norm for its own.
            qkv = self._project(stream.to(self.dtype), layer.attn.Wqkv)
        else:
            stream, qkv = self._before_attention(layer, stream, update)
        mixed = self.kernels.attention(qkv, (None, None), layout, self._heads, self._eps)
        if kept is not None:
            stream = stream.index_select(0, kept)
            mixed = mixed.index_select(0, kept)
        return self._after_attention(layer, stream, mixed)

    def _before_attention(self, layer: Any, stream: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        stream, hidden = self.kernels.add_norm(stream, update, layer.attn_norm.weight, self._eps, centred=True)
        return stream, self._project(hidden, layer.attn.Wqkv)

    def _after_attention(self, layer: Any, stream: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        update = self._drop(self._project(mixed, layer.attn.Wo))
        stream, hidden = self.kernels.add_norm(stream, update, layer.mlp_norm.weight, self._eps, centred=True)
        inner = self.kernels.swiglu(self._project(hidden, layer.mlp.Wi))
        return stream, self._drop(self._project(inner, layer.mlp.Wo))


class StockMaskedLoss(MaskedObjective):
    """Runs any encoder through its own forward pass."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        with in_eval_mode(model):
            self._can_pack = self._packing_is_exact()

    def loss(self, inputs: Inputs) -> Tensor:
        return F.cross_entropy(self._logits(inputs).float(), inputs["targets"], reduction="sum")

    def _logits(self, inputs: Inputs) -> Tensor:
        if "attention_mask" in inputs.extra or not inputs.batch.is_packed:
            return self._stock_logits(inputs, inputs.extra)
        if not self._can_pack:
            raise InputError(
                f"A {self.model.config.model_type} model can't keep the documents of a packed row apart. "
                "Pass --data.no-pack."
            )
        return self._stock_logits(inputs, self._packing(inputs))

    def _stock_logits(self, inputs: Inputs, named: dict[str, Any]) -> Tensor:
        """Calls the model with these further arguments. A hook keeps all but the targets from a stock model's head."""
        positions = inputs["positions"]

        def keep_targets(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, positions)[None]

        if own_class_of(self.model.config):
            with self._stock_pass():
                every: Tensor = self.model(input_ids=inputs["input_ids"], **named).logits
            return every.flatten(0, 1).index_select(0, positions)
        with self.model.base_model.register_forward_hook(keep_targets), self._stock_pass():
            logits: Tensor = self.model(input_ids=inputs["input_ids"], **named).logits[0]
        return logits

    def _packing(self, inputs: Inputs) -> dict[str, Any]:
        """Returns the model's arguments that keep a row's documents apart."""
        config = self.model.config
        starts = inputs["starts"]
        columns = torch.arange(starts.shape[1], device=starts.device)
        apart = (starts[:, None] != starts[:, :, None])[:, None]
        mask: Any = apart * -1e9
        if config.model_type == "modernbert":  # It builds no mask from positions, and has two kinds of layer.
            far = (columns - columns[:, None]).abs() > config.local_attention // 2
            mask = {"full_attention": mask, "sliding_attention": (apart | far) * -1e9}
        return {"attention_mask": mask, "position_ids": columns - starts + first_position(config)}

    def _packing_is_exact(self) -> bool:
        """Tells whether the second document of a packed row gets the logits that it would get alone."""
        ids = np.array([[5, 6, 7, 8]])
        labels = np.array([[NO_TARGET, NO_TARGET, 0, 0]])
        packed = self.inputs(Batch(ids, labels, np.array([[0, 0, 2, 2]])))
        dtype = self.dtype
        self.dtype = torch.float32
        try:
            with suppress(RuntimeError, TypeError, ValueError, IndexError):
                alone = self.model(input_ids=packed["input_ids"][:, 2:].contiguous()).logits[0]
                return torch.allclose(self._stock_logits(packed, self._packing(packed)), alone, rtol=1e-3, atol=1e-3)
            return False
        finally:
            self.dtype = dtype
