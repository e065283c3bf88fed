"""A tagger's summed loss, through the stock model's forward pass or lmkiln's faster one."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.bert import FastEncoder
from lmkiln.models.forward.frozen_below import FrozenBelow
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective


class TaggerLoss(Objective):
    """Gives the cross-entropy over tokens, and in evaluation the logits too: [rows, tokens, tags]."""

    def loss(self, inputs: Inputs) -> Tensor:
        return _summed_loss(self._logits(inputs), inputs["labels"])

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = self.inputs(batch)
        logits = self._logits(inputs)
        return _summed_loss(logits, inputs["labels"]), logits

    def _logits(self, inputs: Inputs) -> Tensor:
        with self._stock_pass():
            logits: Tensor = self.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return logits.float()


class FastTaggerLoss(TaggerLoss):
    """Runs a BERT-like model with no padding."""

    def __init__(self, model: Model, setup: Setup, encoder: FastEncoder, frozen_layers: int) -> None:
        super().__init__(model, setup)
        self._backbone = FrozenBelow(model, encoder, frozen_layers)

    def keep_states_of(self, batches: Iterable[Batch]) -> None:
        self._backbone.keep_states_of(batches)

    def _logits(self, inputs: Inputs) -> Tensor:
        packing = self._backbone.packing(inputs.batch)
        states = self._backbone.states(inputs.batch, packing)
        return packing.padded(self.model.classifier(self.model.dropout(states)))


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
