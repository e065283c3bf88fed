"""The fast pass of a BERT-like backbone whose lower layers may be frozen, with their states kept."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.bert import FastEncoder, Packing
from lmkiln.models.forward.kept_states import KeptStates


class FrozenBelow:
    """Runs the whole backbone. The last layer always runs, since how much of it is needed depends on the caller."""

    def __init__(self, model: Model, encoder: FastEncoder, frozen_layers: int) -> None:
        self._encoder = encoder
        # Embeddings that have gained tokens are trained, and then no layer's states stay the same.
        has_trained_embeddings = model.get_input_embeddings().weight.requires_grad
        self._kept_layers = 0 if has_trained_embeddings else min(frozen_layers, encoder.depth - 1)
        self._kept = KeptStates(self._frozen_states, [])

    def keep_states_of(self, batches: Iterable[Batch]) -> None:
        self._kept = KeptStates(self._frozen_states, batches if self._kept_layers else [])

    def packing(self, batch: Batch) -> Packing:
        mask = torch.from_numpy(batch.extra["attention_mask"])
        types = torch.from_numpy(batch.extra["token_type_ids"]) if "token_type_ids" in batch.extra else None
        return self._encoder.pack(torch.from_numpy(batch.input_ids), mask, types)

    def states(self, batch: Batch, packing: Packing, first_token_only: bool = False) -> Tensor:
        """Returns the last layer's states: [real tokens, width], or with `first_token_only` [rows, width]."""
        states = self._kept.of(batch) if self._kept_layers else self._encoder.embed(packing)
        return self._encoder.run(states, packing, start=self._kept_layers, first_token_only=first_token_only)

    @torch.no_grad()
    def _frozen_states(self, batch: Batch) -> Sequence[Tensor]:
        packing = self.packing(batch)
        states = self._encoder.run(self._encoder.embed(packing), packing, stop=self._kept_layers)
        rows: Sequence[Tensor] = torch.split(states, packing.lengths.tolist())
        return rows
