"""How an example's named arrays are stored: as two runs of numbers of the tokenizer's width, and one float."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import safetensors.numpy

from lmkiln.data.preparing.ragged import Ragged
from lmkiln.util.errors import InputError

Example = Mapping[str, Any]
Packed = tuple[np.ndarray, np.ndarray, float | np.ndarray]  # The third is an array only in `LabelLists`.
_DESCRIPTION = "__description__"


class Layout(Protocol):
    """Converts between an example and the form in which it is stored."""

    @property
    def second_is_text(self) -> bool:
        """Whether the second run is token ids too, and so counts towards the example's length."""

    def pack(self, example: Example, dtype: np.dtype) -> Packed: ...

    def unpack(self, first: np.ndarray, second: np.ndarray, label: float) -> Example: ...


@dataclass(frozen=True)
class TwoRuns:
    """Stores `input_ids`, perhaps a second run and perhaps a `label`, with no overhead and nothing to parse."""

    second: str = "second_ids"
    second_is_text: bool = True

    def pack(self, example: Example, dtype: np.dtype) -> Packed:
        first = np.asarray(example["input_ids"], dtype)
        return first, np.asarray(example.get(self.second, ()), dtype), example.get("label", 0.0)

    def unpack(self, first: np.ndarray, second: np.ndarray, label: float) -> Example:
        return {"input_ids": first, self.second: second, "label": label}


class LabelLists(TwoRuns):
    """Also stores a `label` that is a list of ids. They follow the second run, and the float is their number."""

    def pack(self, example: Example, dtype: np.dtype) -> Packed:
        first, second, label = super().pack(example, dtype)
        return first, second, np.asarray(label, dtype)


@dataclass(frozen=True)
class NamedArrays:
    """Stores arrays of any shapes, and other values as JSON. All but the ids go in the second run, as safetensors."""

    longest: int
    vocab_size: int
    second_is_text: bool = False

    def pack(self, example: Example, dtype: np.dtype) -> Packed:
        ids = self._checked_ids(example)
        arrays = {}
        others = {}
        for name, value in example.items():
            if name == "input_ids":
                continue
            array = _numbers(value)
            if array is not None:
                arrays[name] = array
            else:
                others[name] = value
        try:
            description = json.dumps({"shape": ids.shape, "others": others})
        except TypeError as error:
            raise InputError(f"An example may hold arrays of numbers, text and lists of those, but: {error}.") from None
        arrays[_DESCRIPTION] = np.frombuffer(description.encode(), np.uint8)
        content = safetensors.numpy.save(arrays)
        # The run must fill whole numbers of the tokenizer's width. Its last byte says how many bytes were added.
        added = dtype.itemsize - len(content) % dtype.itemsize
        return ids.ravel().astype(dtype), np.frombuffer(content + bytes([added] * added), dtype), 0.0

    def _checked_ids(self, example: Example) -> np.ndarray:
        """Returns the example's `input_ids`, or raises if the model could not take them."""
        ids = _numbers(example.get("input_ids")) if isinstance(example, Mapping) else None
        if ids is None or ids.dtype.kind != "i" or not ids.ndim or not ids.size:
            raise InputError("An example must be a dict whose input_ids are token ids, in rows of one length.")
        if ids.shape[-1] > self.longest:
            raise InputError(
                f"An example has {ids.shape[-1]:,} input_ids, and a row holds {self.longest:,}. "
                "Cut it to self.length in `examples`, or raise --data.length."
            )
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise InputError(
                f"An example's input_ids must be from 0 to {self.vocab_size - 1:,}, as the tokenizer's are."
            )
        return ids

    def unpack(self, first: np.ndarray, second: np.ndarray, label: float) -> Example:
        content = second.tobytes()
        arrays = safetensors.numpy.load(content[: -content[-1]])
        description = json.loads(arrays.pop(_DESCRIPTION).tobytes())
        ids = first.astype(np.int64).reshape(description["shape"])
        return {"input_ids": ids, **dict(sorted(arrays.items())), **description["others"]}


def _numbers(value: Any) -> np.ndarray | None:
    """Returns the value as an array of a type that torch computes with, or None if it is not an array of numbers."""
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return None
    dtype = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}.get(array.dtype.kind)
    if dtype is None or (not array.size and not isinstance(value, np.ndarray)):  # An empty list may be one of texts.
        return None
    return array.astype(dtype, order="C")


@dataclass(frozen=True)
class ExampleList(Sequence[Example]):
    """Stored examples, each unpacked when it is asked for. For speed, built-in tasks use the runs as they are."""

    layout: Layout
    first: Ragged
    second: Ragged
    entries: np.ndarray = field(default_factory=lambda: np.zeros(0, [("label", "<f8")]))  # See example_store.ENTRY.
    for_evaluation: bool = False
    label_ids: Ragged | None = None  # Only with `LabelLists`.

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        return self.layout.unpack(self.first.row(index), self.second.row(index), float(self.entries["label"][index]))


NO_EXAMPLES = ExampleList(TwoRuns(), Ragged.of([]), Ragged.of([]))
