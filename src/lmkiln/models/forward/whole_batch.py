"""A loss over all the rows of a step at once, such as one with in-batch negatives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.own_loss import with_tensors
from lmkiln.util.errors import InputError


class WholeBatchLoss(Objective):
    """Calls a task's `row_outputs` on any part of a batch, and its `batch_loss` on the outputs of all the parts."""

    def __init__(
        self,
        model: Model,
        setup: Setup,
        row_outputs: Callable[[Model, Any], Tensor],
        batch_loss: Callable[[Tensor, Any], Tensor],
    ) -> None:
        super().__init__(model, setup)
        self._row_outputs = row_outputs
        self._batch_loss = batch_loss

    @property
    def is_repeatable(self) -> bool:
        return False

    def forward(self, batch: Batch, outputs_only: bool = False) -> Tensor:
        """Returns the loss, as if the batch were the whole, or else its outputs. DDP and FSDP hook on to this call."""
        inputs = self.inputs(batch)
        return self._outputs(inputs) if outputs_only else self.loss(inputs)

    def loss(self, inputs: Inputs) -> Tensor:
        return self.loss_of(self._outputs(inputs), inputs)

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the outputs. The loss has to wait for those of the other parts."""
        outputs = self._outputs(self.inputs(batch))
        return outputs.new_zeros(()), outputs

    def loss_of(self, outputs: Tensor, inputs: Inputs) -> Tensor:
        """Returns the summed loss of a whole batch, given the outputs of all its rows."""
        loss = self._batch_loss(outputs, with_tensors(inputs))
        if not isinstance(loss, Tensor) or loss.ndim or (outputs.requires_grad and not loss.requires_grad):
            raise InputError("A task's batch_loss must return one number, as a tensor that depends on the outputs.")
        return loss.float()

    def _outputs(self, inputs: Inputs) -> Tensor:
        with self._stock_pass():
            outputs = self._row_outputs(self.model, with_tensors(inputs))
        has_rows = isinstance(outputs, Tensor) and outputs.shape[:1] == inputs["labels"].shape[:1]
        if not has_rows or (torch.is_grad_enabled() and not outputs.requires_grad):
            raise InputError(
                "A task's row_outputs must return a tensor that has an entry for each row, "
                "and depends on the model's weights."
            )
        return outputs.float()


@torch.no_grad()
def evaluated_loss(objective: Objective, batch: Batch, summed: float, outputs: np.ndarray) -> float:
    """Returns a batch's loss once all its parts are evaluated. That is the sum of theirs, unless it needs them all."""
    if not isinstance(objective, WholeBatchLoss):
        return summed
    joined = torch.from_numpy(outputs).float().to(objective.model.device)
    return float(objective.loss_of(joined, objective.inputs(batch)))
