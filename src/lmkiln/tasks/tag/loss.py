"""A tagger's summed loss."""

import torch.nn.functional as F
from torch import Tensor

from lmkiln.data.batching.batch import Batch
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective


class TaggerLoss(Objective):
    """Gives the cross-entropy over tokens, and in evaluation the logits too: [rows, tokens, tags]."""

    def loss(self, inputs: Inputs) -> Tensor:
        return self._loss_and_logits(inputs)[0]

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._loss_and_logits(self.inputs(batch))

    def _loss_and_logits(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        with self._stock_pass():
            logits = self.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits.float()
        return F.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten(), reduction="sum"), logits
