"""An encoder's summed loss on its masked positions. Only those go through the output layer."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.rows import NO_TARGET, Batch
from lmkiln.errors import InputError
from lmkiln.models.building import Model
from lmkiln.models.configs import first_position, has_fast_forward, own_class_of
from lmkiln.models.kernels.reference import Layout, TorchKernels
from lmkiln.models.lora import has_adapters
from lmkiln.models.objective import FastObjective, Objective
from lmkiln.models.output_loss import linear_loss


def encoder_loss(model: Model, setup: Setup, dropout: float = 0.0) -> "MaskedObjective":
    is_fast = has_fast_forward(model.config) and not has_adapters(model)
    return ModernBertLoss(model, setup, dropout) if is_fast else StockMaskedLoss(model, setup)


class MaskedObjective(Objective):
    def logits(self, batch: Batch) -> Tensor:
        """One row for each target."""
        raise NotImplementedError

    def assess(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, targets = self.logits(batch).float(), self._targets(batch)
        return F.cross_entropy(logits, targets, reduction="sum"), logits.argmax(1) == targets


class ModernBertLoss(FastObjective, MaskedObjective):
    """With fused kernels. After the last layer's attention, it drops the positions that have no target."""

    def forward(self, batch: Batch) -> Tensor:
        return linear_loss(self._hidden(batch), self.model.decoder.weight, self._targets(batch), self.kernels)

    def logits(self, batch: Batch) -> Tensor:
        return self._project(self._hidden(batch), self.model.decoder)

    def _hidden(self, batch: Batch) -> Tensor:
        kernels, backbone, eps = self._kernels_for(batch), self.model.model, self.model.config.norm_eps
        layout = Layout.of(batch, backbone.rotary_emb.full_attention_inv_freq, causal=False)
        embeddings = backbone.embeddings
        stream = self._drop(embeddings.norm(embeddings.tok_embeddings(self._tensor(batch.input_ids).flatten())))
        update = None
        for layer in backbone.layers:
            kept = self._positions(batch) if layer is backbone.layers[-1] else None
            stream, update = self._run(layer, (kernels, layout, kept), stream, update)
        _, hidden = self.kernels.add_norm(stream, update, backbone.final_norm.weight, eps, centred=True)
        head = self.model.head
        hidden = head.act(self._project(hidden, head.dense)).float()
        return self.kernels.add_norm(hidden, None, head.norm.weight, eps, centred=True)[1]

    def _layer(
        self,
        layer: Any,
        kernels: TorchKernels,
        layout: Layout,
        kept: Tensor | None,
        stream: Tensor,
        update: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        heads, eps = self.model.config.num_attention_heads, self.model.config.norm_eps
        if update is None:  # The first layer takes the embedding's norm for its own.
            hidden = stream.to(self.dtype)
        else:
            stream, hidden = kernels.add_norm(stream, update, layer.attn_norm.weight, eps, centred=True)
        mixed = kernels.attention(self._project(hidden, layer.attn.Wqkv), (None, None), layout, heads, eps)
        if kept is not None:  # Their number varies, so nothing compiled sees them.
            stream, mixed, kernels = stream.index_select(0, kept), mixed.index_select(0, kept), self.kernels
        update = self._drop(self._project(mixed, layer.attn.Wo))
        stream, hidden = kernels.add_norm(stream, update, layer.mlp_norm.weight, eps, centred=True)
        inner = kernels.swiglu(self._project(hidden, layer.mlp.Wi))
        return stream, self._drop(self._project(inner, layer.mlp.Wo))


class StockMaskedLoss(MaskedObjective):
    """Any encoder, through its own forward pass."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        was_training = model.training
        model.eval()
        self._can_pack = self._packing_is_exact()
        model.train(was_training)

    def compile_for(self, tokens: int) -> None:
        self._compile_layers()

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch).float(), self._targets(batch), reduction="sum")

    def logits(self, batch: Batch) -> Tensor:
        if "attention_mask" in batch.extra or not batch.is_packed:
            return self._logits(batch, {name: self._tensor(array) for name, array in batch.extra.items()})
        if not self._can_pack:
            raise InputError(
                f"A {self.model.config.model_type} model can't keep the documents of a packed row apart. "
                "Pass --data.no-pack."
            )
        return self._logits(batch, self._packing(batch))

    def _logits(self, batch: Batch, inputs: dict[str, Any]) -> Tensor:
        positions = self._positions(batch)

        def keep_targets(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, positions)[None]

        if own_class_of(self.model.config):
            with self._stock_pass():
                every: Tensor = self.model(input_ids=self._tensor(batch.input_ids), **inputs).logits
            return every.flatten(0, 1).index_select(0, positions)
        with self.model.base_model.register_forward_hook(keep_targets), self._stock_pass():
            logits: Tensor = self.model(input_ids=self._tensor(batch.input_ids), **inputs).logits[0]
        return logits

    def _packing(self, batch: Batch) -> dict[str, Any]:
        config, starts = self.model.config, self._tensor(batch.starts)
        columns = torch.arange(starts.shape[1], device=starts.device)
        apart = (starts[:, None] != starts[:, :, None])[:, None]
        mask: Any = apart * -1e9
        if config.model_type == "modernbert":  # It builds no mask from positions, and has two kinds of layer.
            far = (columns - columns[:, None]).abs() > config.local_attention // 2
            mask = {"full_attention": mask, "sliding_attention": (apart | far) * -1e9}
        return {"attention_mask": mask, "position_ids": columns - starts + first_position(config)}

    @torch.no_grad()
    def _packing_is_exact(self) -> bool:
        ids, labels = np.array([[5, 6, 7, 8]]), np.array([[NO_TARGET, NO_TARGET, 0, 0]])
        packed, dtype = Batch(ids, labels, np.array([[0, 0, 2, 2]])), self.dtype
        self.dtype = torch.float32
        try:
            with suppress(RuntimeError, TypeError, ValueError, IndexError):
                alone = self.model(input_ids=self._tensor(ids[:, 2:].copy())).logits[0]
                return torch.allclose(self._logits(packed, self._packing(packed)), alone, rtol=1e-3, atol=1e-3)
            return False
        finally:
            self.dtype = dtype
