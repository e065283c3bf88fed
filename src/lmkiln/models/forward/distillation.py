"""Distillation: each target is a mix of the data's own and what a trained model predicts there.

An even mix, at a temperature of one, is the word-level distillation of Kim and Rush (2016).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.models.activation_checkpoints import recomputed

if TYPE_CHECKING:
    from lmkiln.models.forward.objective import Objective

Head = Callable[[Tensor], Tensor]  # From final states to logits.
_MOST_LOGITS = 2**25  # It bounds the memory that a chunk of positions takes.


@dataclass(frozen=True)
class Teacher:
    """It is no module, so that its weights are never trained, sharded or saved with the student's."""

    objective: "Objective"
    weight: float

    @torch.no_grad()
    def states_and_head(self, batch: Batch) -> tuple[Tensor, Head]:
        return self.objective.states_and_head(self.objective.inputs(batch))

    def token_loss(self, student: "Objective", batch: Batch) -> Tensor:
        """Returns the student's summed cross-entropy against the mixed targets."""
        inputs = student.inputs(batch)
        states, head = student.states_and_head(inputs)
        own_states, own_head = self.states_and_head(batch)

        def chunk_loss(part: Tensor, own_part: Tensor, targets: Tensor) -> Tensor:
            logits = head(part).float()
            with torch.no_grad():  # Either output layer may have spare rows, which are no tokens.
                predicted = own_head(own_part)[:, : logits.shape[1]].float().softmax(1)
            predicted = F.pad(predicted, (0, logits.shape[1] - predicted.shape[1]))
            return mixed_cross_entropy(logits, targets, predicted, self.weight, student.smoothing)

        chunk = max(64, _MOST_LOGITS // student.model.config.vocab_size)
        count = min(len(states), len(own_states))  # With no target at all, one pass may still have worked on a token.
        if count <= chunk:
            return chunk_loss(states[:count], own_states[:count], inputs["targets"][:count])
        chunks = zip(states.split(chunk), own_states.split(chunk), inputs["targets"].split(chunk), strict=True)
        return torch.stack([recomputed(chunk_loss, *each) for each in chunks]).sum()


def mixed_cross_entropy(
    logits: Tensor, targets: Tensor, predicted: Tensor, weight: float, smoothing: float = 0.0
) -> Tensor:
    """Returns the summed cross-entropy against `weight` of the predicted probabilities, and the rest of the targets."""
    log_probabilities = logits.log_softmax(1)
    taught = -(predicted * log_probabilities).sum(1)
    given = -log_probabilities.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    if smoothing:
        given = (1 - smoothing) * given - smoothing * log_probabilities.mean(1)
    return ((weight * taught + (1 - weight) * given) * (targets != NO_TARGET)).sum()
