"""Keeps what a model's frozen layers make of each example, so that it goes through them only once."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.data.batching.batch import Batch

Compute = Callable[[Batch], Sequence[Tensor]]  # It gives the states of each row.


class KeptStates:
    """Keeps the states of the rows of `batches`, each from when it is first needed.

    A row's last bits depend on the rows beside it. So a kept row is always computed in the batch that it was given in,
    and a resumed run, which has kept nothing yet, gets the same numbers.
    """

    def __init__(self, compute: Compute, batches: Iterable[Batch]) -> None:
        self._compute = compute
        self._batches = list(batches)
        self._states: dict[int, Sequence[Tensor]] = {}
        self._places: dict[bytes, tuple[int, int]] = {}
        for number, batch in enumerate(self._batches):
            for row, key in enumerate(_keys(batch)):
                self._places.setdefault(key, (number, row))

    def of(self, batch: Batch) -> Tensor:
        """Returns the states of the batch's rows, end to end."""
        places = [self._places.get(key) for key in _keys(batch)]
        others = [row for row, place in enumerate(places) if place is None]
        computed = iter(self._compute(batch.rows(np.array(others))) if others else ())
        return torch.cat([self._kept(*place) if place else next(computed) for place in places])

    def _kept(self, number: int, row: int) -> Tensor:
        if number not in self._states:
            self._states[number] = self._compute(self._batches[number])
        return self._states[number][row]


def _keys(batch: Batch) -> list[bytes]:
    """Returns each row's tokens and their types, without its padding."""
    types = batch.extra.get("token_type_ids", batch.input_ids)
    tokens = np.stack([batch.input_ids, types], -1).astype(np.int32)
    return [row[mask > 0].tobytes() for row, mask in zip(tokens, batch.extra["attention_mask"], strict=True)]
