"""Tiny models that a device is tried with, each with our forward pass and the stock one that it must match."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lmkiln.config.plan import Setup, Shape
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.blocks import random_batch
from lmkiln.models.builder import Model, new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.models.forward.encoder import StockMaskedLoss, encoder_loss
from lmkiln.models.forward.encoder_decoder import StockSeq2SeqLoss, seq2seq_loss
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.stock_decoder import StockLoss
from lmkiln.models.kind import ModelKind

_SHAPE = Shape(arch="qwen3", layers=1, width=64, heads=2, mlp=96, context=64, vocab_size=128, parameters=0)
MakeObjective = Callable[[Model, Setup], Objective]


@dataclass(frozen=True)
class TrialModel:
    """Describes a tiny model, a batch for it, and the two objectives that must agree on that batch."""

    kind: ModelKind
    shape: Shape
    batch: Batch
    objective: MakeObjective
    stock_objective: MakeObjective

    @torch.no_grad()
    def build(self) -> Model:
        model = new_model(new_config(self.shape, None, {}, self.kind), tuned=False, seed=0, kind=self.kind)
        for parameter in model.parameters():  # This makes them large enough for every layer to matter to the loss.
            if parameter.ndim == 2:
                parameter.mul_(5)
        return model


def tiny_decoder(kind: ModelKind) -> TrialModel:
    return TrialModel(kind, _SHAPE, _rows(), decoder_loss, StockLoss)


def tiny_encoder(kind: ModelKind) -> TrialModel:
    shape = _SHAPE.model_copy(update={"arch": "modernbert", "layers": 2})
    return TrialModel(kind, shape, _rows(), encoder_loss, StockMaskedLoss)


def tiny_encoder_decoder(kind: ModelKind) -> TrialModel:
    """Each row is the target of its own reverse. The last source ends in padding, as real ones do."""
    rows = _rows()
    sources = rows.input_ids[:, ::-1].copy()
    is_real = np.ones_like(sources)
    is_real[-1, _SHAPE.context // 2 :] = 0
    extra = {"attention_mask": is_real, "decoder_input_ids": rows.input_ids}
    pairs = Batch(sources, rows.labels, np.zeros_like(sources), extra)
    shape = _SHAPE.model_copy(update={"arch": "mbart", "decoder_layers": 1})
    return TrialModel(kind, shape, pairs, seq2seq_loss, partial(StockSeq2SeqLoss, smoothing=0.0))


def _rows() -> Batch:
    return random_batch(2, _SHAPE.context, _SHAPE.vocab_size)
