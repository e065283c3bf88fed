"""The reference model, which is the model as it was before the first step, and its log probabilities."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.data.preparing.example_store import Examples
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model

_SAMPLED_WEIGHTS = 16  # From the start of each tensor, to know a model again.


class ReferenceTable:
    """Has a slot for each reply's log probability under the reference model, which is NaN until that is computed."""

    def __init__(self, training: Sequence[Examples], validation: Examples) -> None:
        self._training = _starts(training)
        self._validation = _starts([validation])
        self.spare_slot = 2 * (len(self._training) + len(self._validation))  # For dry steps. It stays empty.
        self.values = np.full(self.spare_slot + 1, np.nan, np.float32)

    def slots(self, entries: np.ndarray, for_evaluation: bool) -> np.ndarray:
        """Returns the slot of each row that these pairs make."""
        if for_evaluation:
            pairs = len(self._training) + np.searchsorted(self._validation, entries["start"])
        else:
            pairs = np.searchsorted(self._training, entries["start"])
        return (2 * pairs[:, None] + np.arange(2)).ravel()

    def lacks(self, entries: np.ndarray, for_evaluation: bool) -> np.ndarray:
        """Tells for each pair whether it has yet to be computed."""
        return np.asarray(np.isnan(self.values[self.slots(entries, for_evaluation)[::2]]))

    def note_validation(self, slots: np.ndarray, log_probabilities: np.ndarray) -> None:
        """Keeps what the model gave for validation rows, if they have no reference yet. Then it is still untrained."""
        if np.isnan(self.values[slots]).all():
            assert np.isnan(self.values[: 2 * len(self._training)]).all()
            self.values[slots] = log_probabilities


def all_entries(examples: Examples) -> np.ndarray:
    return examples.entries(np.arange(len(examples)))


def _starts(sets: Sequence[Examples]) -> np.ndarray:
    """Returns in order where each example is stored, by which it is known."""
    return np.sort(np.concatenate([np.zeros(0, np.int64), *(all_entries(each)["start"] for each in sets)]))


class UntrainedModel:
    """Turns the model that is being trained back into the reference for a while."""

    def __init__(self, build: Callable[[], "Model"], model: "Model") -> None:
        """`build` makes the untrained model again, and `model` is one that no step has changed yet."""
        self._build = build
        self._trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        # Beneath new adapters it costs nothing to get. An adapter that is trained further is part of the reference.
        are_new = not any(weight.any() for name, weight in model.named_parameters() if ".lora_B" in name)
        self.is_at_hand = are_new and all(".lora_" in name for name in self._trained)
        # A resumed run gets that of its first start from its checkpoint.
        self.fingerprint = _fingerprint(self._trained_weights(model))

    def _trained_weights(self, model: "Model") -> "dict[str, Tensor]":
        return {name: model.get_parameter(name).detach() for name in self._trained}

    @contextmanager
    def in_place_of(self, model: "Model") -> Iterator[None]:
        from lmkiln.models.lora import without_adapters

        if self.is_at_hand:
            with without_adapters(model):
                yield
            return
        other = self._untrained_weights()
        _swap(model, other)
        try:
            yield
        finally:
            _swap(model, other)

    def _untrained_weights(self) -> "dict[str, Tensor]":
        """Returns the first values of the trained weights, in the computer's main memory."""
        weights = self._trained_weights(self._build())
        if not _fingerprint(weights).allclose(self.fingerprint, atol=1e-6):
            raise InputError(
                "The weights of --base have changed since this run started, and it needs them as its reference.\n"
                "Put that model back to resume, or give another --out for a new run."
            )
        return weights


def _fingerprint(weights: "dict[str, Tensor]") -> "Tensor":
    import torch

    return torch.cat([weight.flatten()[:_SAMPLED_WEIGHTS].float().cpu() for weight in weights.values()])


def _swap(model: "Model", other: "dict[str, Any]") -> None:
    """Exchanges the model's weights with the others, one at a time. Of a sharded one, only this rank's rows move."""
    from lmkiln.distributed.fsdp import local, rows_like

    for name, weight in model.named_parameters():
        if name in other:
            present = local(weight).to("cpu", copy=True)
            local(weight).copy_(other[name] if other[name].shape == present.shape else rows_like(weight, other[name]))
            other[name] = present
