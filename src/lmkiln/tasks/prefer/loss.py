"""The DPO loss, on top of whichever pass suits the decoder."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lmkiln.data.batching.batch import Batch
from lmkiln.models.forward.decoder import Qwen3Loss
from lmkiln.models.forward.inputs import Arrays, Inputs
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.stock_decoder import StockLoss


class PreferenceLoss(Objective):
    """Sums the losses of a batch's pairs. A reply's reward is beta times its gain in log probability."""

    def __init__(
        self,
        decoder: Qwen3Loss | StockLoss,
        references: np.ndarray,
        beta: float,
        pair_losses: Callable[[Tensor], Tensor],
        has_dropout: bool,
    ) -> None:
        super().__init__(decoder.model, decoder.setup)
        self.decoder = decoder
        self._references = references
        self._beta = beta
        self._pair_losses = pair_losses
        self._has_dropout = has_dropout

    @property
    def is_repeatable(self) -> bool:
        return False  # Hardly two batches have the same shapes.

    def train(self, mode: bool = True) -> Self:
        """The reference has no dropout, so the model's own would be noise in every reward. Adapters keep theirs."""
        super().train(mode and self._has_dropout)
        for name, module in self.model.named_modules():
            if name.endswith(".lora_dropout"):
                module.train(mode)
        self.training = self.model.training = mode
        return self

    def compile_layers(self) -> None:
        self.decoder.compile_layers()
        self.is_compiled = True

    def arrays(self, batch: Batch, rounded: bool = False) -> Arrays:
        return self.decoder.arrays(batch, rounded) | {"reference": self._references[batch.extra["reference_slot"]]}

    def loss(self, inputs: Inputs) -> Tensor:
        return self._loss_and_log_probabilities(inputs)[0]

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._loss_and_log_probabilities(self.inputs(batch))

    def _loss_and_log_probabilities(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns the loss, and for each row its reply's log probability and the reference's."""
        losses = self.decoder.target_losses(inputs)
        labels = inputs["labels"]
        own = -losses.new_zeros(labels.numel()).index_copy(0, inputs["positions"], losses).view(labels.shape).sum(1)
        # A row has no reference while the model is itself the reference, or in a dry step.
        reference = torch.where(inputs["reference"].isnan(), own.detach(), inputs["reference"])
        chosen, rejected = (self._beta * (own - reference)).view(-1, 2).unbind(1)
        return self._pair_losses(chosen - rejected).sum(), torch.stack([own.detach(), reference], 1)
