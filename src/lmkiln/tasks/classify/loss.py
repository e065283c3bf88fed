"""A classifier's summed loss, through the stock model's own forward pass."""

import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective


def summed_loss(logits: Tensor, labels: Tensor, deviation: float = 1.0) -> Tensor:
    """Returns the loss, summed over the rows. The shapes tell the kind of label, as a published config may not.

    It is the cross-entropy for a class, the sum of each class's binary cross-entropy for several labels, and for a
    score the squared error in units of `deviation`. A row that only pads has NO_TARGET or NaN for its labels.
    """
    if labels.ndim == 2:
        losses = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none")
        return (losses * (labels == labels)).sum()
    if logits.shape[1] > 1:
        return F.cross_entropy(logits, labels, reduction="sum")
    errors = (logits[:, 0] - labels.nan_to_num()) * (labels == labels)
    return (errors / deviation).square().sum()


class ClassifierLoss(Objective):
    """Calls the stock model, and gives the `summed_loss` of its logits."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self._deviation: float = getattr(model.config, "score_deviation", None) or 1.0
        self._takes_types = (getattr(model.config, "type_vocab_size", None) or 0) > 1

    def loss(self, inputs: Inputs) -> Tensor:
        return self._loss_and_logits(inputs)[0]

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._loss_and_logits(self.inputs(batch))

    def _loss_and_logits(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        names = ["input_ids", "attention_mask"]
        if self._takes_types:
            names.append("token_type_ids")
        with self._stock_pass():
            logits = self.model(**{name: inputs[name] for name in names}).logits.float()
        return summed_loss(logits, inputs["labels"], self._deviation), logits
