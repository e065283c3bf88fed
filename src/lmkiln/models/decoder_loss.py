"""A decoder's summed loss on packed rows, as one module around the stock model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkiln.config.plan import Setup
from lmkiln.data.rows import Batch
from lmkiln.devices.device import DTYPES
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.models.building import Config, Model
from lmkiln.models.kernels.fused import FusedKernels
from lmkiln.models.kernels.reference import Layout, TorchKernels
from lmkiln.models.output_loss import chunk_size, head_loss, linear_loss


class Objective(nn.Module):
    """Called with a batch, gives the loss summed over its targets."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__()
        self.model, self.setup, self.dtype = model, setup, DTYPES[setup.precision]
        self.kernels = TorchKernels(self.dtype)
        self._compiled_tokens = 0

    def compile_for(self, tokens: int) -> None:
        """Training batches of exactly this size run compiled. Odd ones run eagerly, so nothing compiles twice."""
        self._compiled_tokens = tokens

    def _runs_compiled(self, batch: Batch) -> bool:
        return torch.is_grad_enabled() and batch.labels.size == self._compiled_tokens

    def _on_device(self, batch: Batch) -> tuple[Tensor, Tensor]:
        device = self.model.device
        input_ids, labels = (torch.from_numpy(array) for array in (batch.input_ids, batch.labels))
        if device.type == "cuda":  # From ordinary memory, a copy waits for the GPU.
            input_ids, labels = (x.pin_memory().to(device, non_blocking=True) for x in (input_ids, labels))
        return input_ids.to(device), labels.to(device).flatten()


@torch.no_grad()
def summed_loss(objective: Objective, batch: Batch, reporter: Reporter) -> float:
    losses = []
    for part in batch.split(objective.setup.micro_batch_tokens):
        losses.append(objective(part))
        reporter.progress()
    return float(torch.stack(losses).sum())


def has_fast_forward(config: Config) -> bool:
    return bool(
        config.model_type == "qwen3"
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] == "default"
        and set(config.layer_types) == {"full_attention"}
        and not (config.attention_bias or config.attention_dropout)
    )


def decoder_loss(model: Model, setup: Setup, dropout: float = 0.0) -> Objective:
    return Qwen3Loss(model, setup, dropout) if has_fast_forward(model.config) else StockLoss(model, setup)


class Qwen3Loss(Objective):
    """A faster forward pass over stock Qwen3's own parameters: joined projections and fused kernels.

    Stock Qwen3 has dropout only on attention weights. This applies it to the embedding and each block's output.
    """

    def __init__(self, model: Model, setup: Setup, dropout: float) -> None:
        super().__init__(model, setup)
        self._dropout, self._eps = dropout, model.config.rms_norm_eps
        if setup.compiler == "kernels":
            self.kernels = FusedKernels(self.dtype)
        self._compiled = TorchKernels(self.dtype)

    def compile_for(self, tokens: int) -> None:
        super().compile_for(tokens)
        self._compiled.compile()

    def forward(self, batch: Batch) -> Tensor:
        kernels = self._compiled if self._runs_compiled(batch) else self.kernels
        input_ids, targets = self._on_device(batch)
        backbone = self.model.model
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        # Rotary attention sees only distances, so positions needn't restart with each document.
        angles = positions[:, None] * backbone.rotary_emb.inv_freq
        layout = Layout(torch.from_numpy(batch.starts), angles.cos(), angles.sin())
        stream, update = self._drop(backbone.embed_tokens(input_ids.flatten())), None
        for layer in backbone.layers:
            run = partial(self._layer, layer, kernels, layout)
            if self.setup.recompute_activations and torch.is_grad_enabled():
                stream, update = checkpoint(run, stream, update, use_reentrant=False)
            else:
                stream, update = run(stream, update)
        _, hidden = kernels.add_norm(stream, update, backbone.norm.weight, self._eps)
        return linear_loss(hidden, self.model.lm_head.weight, targets, kernels)

    def _layer(
        self, layer: Any, kernels: TorchKernels, layout: Layout, stream: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention, mlp, heads = layer.self_attn, layer.mlp, self.model.config.num_attention_heads
        stream, hidden = kernels.add_norm(stream, update, layer.input_layernorm.weight, self._eps)
        qkv = self._project(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        mixed = kernels.attention(qkv, attention.q_norm.weight, attention.k_norm.weight, layout, heads, self._eps)
        update = self._drop(self._project(mixed, attention.o_proj))
        stream, hidden = kernels.add_norm(stream, update, layer.post_attention_layernorm.weight, self._eps)
        inner = kernels.swiglu(self._project(hidden, mlp.gate_proj, mlp.up_proj))
        return stream, self._drop(self._project(inner, mlp.down_proj))

    def _project(self, hidden: Tensor, *linears: nn.Linear) -> Tensor:
        weights = [linear.weight.to(self.dtype) for linear in linears]
        return F.linear(hidden, torch.cat(weights) if len(weights) > 1 else weights[0])

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self._dropout, self.training)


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
        model = self.model
        if self.setup.recompute_activations and not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        input_ids, targets = self._on_device(batch)
        backbone = self._compiled if self._runs_compiled(batch) else self._hidden
        with torch.autocast(model.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden = backbone(input_ids, **self._packing(batch, self._needs_mask)).flatten(0, 1)
            if self._head is not None:
                return head_loss(hidden, self._head, targets, chunk_size(model.config.vocab_size, model.device))
        return linear_loss(hidden.to(self.dtype), model.get_output_embeddings().weight, targets, self.kernels)

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        hidden: Tensor = self.model.base_model(input_ids=input_ids, use_cache=False, **packing)[0]
        return hidden

    def _packing(self, batch: Batch, with_mask: bool) -> dict[str, Tensor]:
        if not batch.starts.any():
            return {}
        starts = torch.from_numpy(batch.starts).to(self.model.device, non_blocking=True)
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
