"""The loss of a user's own task."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective
from lmkiln.util.errors import InputError


def cross_entropy(model: Model, batch: Any) -> Tensor:
    """Returns the summed cross-entropy of the model's logits against the labels. It is a task's default loss."""
    logits = model(input_ids=batch.input_ids, **batch.extra).logits
    return F.cross_entropy(logits.flatten(0, -2).float(), batch.labels.flatten(), reduction="sum")


def with_tensors(inputs: Inputs) -> Any:
    """Returns the batch as a task's loss sees it, with tensors in place of its arrays."""
    tensors: dict[str, Any] = {name: inputs[name] for name in ("input_ids", "labels", "starts")}
    tensors["extra"] = inputs.extra
    return replace(inputs.batch, **tensors)


class OwnLoss(Objective):
    """Calls a task's `loss` with a batch of tensors, and checks what it returns."""

    def __init__(self, model: Model, setup: Setup, loss: Callable[[Model, Any], Any]) -> None:
        super().__init__(model, setup)
        self._loss = loss

    @property
    def is_repeatable(self) -> bool:
        return False

    def loss(self, inputs: Inputs) -> Tensor:
        return self._loss_and_outputs(inputs)[0]

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._loss_and_outputs(self.inputs(batch))

    def _loss_and_outputs(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        with self._stock_pass():
            returned = self._loss(self.model, with_tensors(inputs))
        loss = returned
        outputs = None
        if isinstance(returned, tuple) and len(returned) == 2:
            loss, outputs = returned
        if not isinstance(loss, Tensor) or loss.ndim or (torch.is_grad_enabled() and not loss.requires_grad):
            raise InputError("A task's loss must return one number, as a tensor that depends on the model's weights.")
        if outputs is None:
            return loss.float(), torch.empty(0)
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != inputs["labels"].shape[:1]:
            raise InputError("What a task's loss returns beside the loss must be a tensor with an entry for each row.")
        return loss.float(), outputs.detach().float() if outputs.is_floating_point() else outputs
