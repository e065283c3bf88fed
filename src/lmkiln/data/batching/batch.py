"""The arrays of one step, and how they are divided among ranks and micro-batches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lmkiln.util.errors import InputError

NO_TARGET = -100


@dataclass(frozen=True)
class Batch:
    """Holds a step's arrays of [rows, length]. A label is the target at its own position: nothing shifts it again.

    A classifier's labels are [rows], or [rows, classes] if it is multi-label.
    An `ExampleTask`'s arrays may have any shape after their rows.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    starts: np.ndarray  # The column at which each token's document starts in its row.
    extra: Mapping[str, np.ndarray] = field(default_factory=dict)  # Further inputs, by transformers' names.
    text_tokens: int | None = None  # How much of the data it holds, where that is not its targets.
    is_fixed: bool = False  # Whether the work on it must not depend on its content.
    rows_together: int = 1  # So many rows in turn are never parted, by a micro-batch or by a rank.
    loss_divisor: int | None = None  # What its loss is divided by, where that is not the number of its labels.
    can_be_padded: bool = True  # Whether lmkiln knows what may be added to each array without changing the loss.
    is_multi_label: bool = False  # Whether `labels` holds, for each row, a float of 0 or 1 for each class.
    skips_padding: bool = False  # Whether a row costs only the tokens that its `attention_mask` marks.
    whole: "Batch | None" = None  # The batch that this is one rank's share of, if the loss needs all its rows.

    @classmethod
    def of(cls, inputs: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> "Batch":
        """Pads rows of any lengths. `labels[i][j]` is what position j of row i must predict, or NO_TARGET."""
        if not inputs or list(map(len, inputs)) != list(map(len, labels)):
            raise ValueError("a batch needs at least one row, and as many labels as inputs in each")
        lengths = np.array([len(row) for row in inputs])[:, None]
        starts = np.where(np.arange(lengths.max()) < lengths, 0, lengths)
        return cls(
            padded(inputs, 0),
            padded(labels, NO_TARGET),
            starts,
            {"attention_mask": (starts == 0).astype(np.int64)},
            int(lengths.sum()),
        )

    @property
    def is_packed(self) -> bool:
        """Whether attention has to follow `starts`, because a row may hold several documents."""
        return self.is_fixed or bool(self.starts.any())

    @property
    def has_row_labels(self) -> bool:
        """Whether each row is one target, and not each of its positions."""
        return self.labels.ndim == 1 or self.is_multi_label

    @property
    def targets(self) -> int:
        """What the summed loss is divided by: as a rule, the number of labels."""
        if self.loss_divisor is not None:
            return self.loss_divisor
        return len(self.labels) if self.has_row_labels else int((self.labels != NO_TARGET).sum())

    @property
    def tokens(self) -> int:
        """How many tokens of the data it counts for."""
        return self.targets if self.text_tokens is None else self.text_tokens

    @property
    def row_size(self) -> int:
        """The positions in one row. With a decoder's own input, both sides count."""
        sides = (self.input_ids, self.extra.get("decoder_input_ids"))
        return sum(math.prod(side.shape[1:]) for side in sides if side is not None)

    @property
    def size(self) -> int:
        """The positions in all rows, padding included."""
        return len(self.input_ids) * self.row_size

    @property
    def ends(self) -> np.ndarray:
        """The column after each token's document."""
        length = self.starts.shape[1]
        is_last = np.diff(self.starts, axis=1, append=length) > 0
        ends = np.where(is_last, np.arange(1, length + 1, dtype=np.int64), length)
        return np.ascontiguousarray(np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1])

    def split(self, tokens: int) -> list["Batch"]:
        """Returns whole rows, in parts of at most this many tokens, or of the fewest rows that must stay together."""
        if self.skips_padding:
            return self._split_by_real_tokens(tokens)
        rows = max(1, tokens // self.row_size // self.rows_together) * self.rows_together
        return [self.rows(slice(start, start + rows)) for start in range(0, len(self.labels), rows)]

    def _split_by_real_tokens(self, tokens: int) -> list["Batch"]:
        before = np.concatenate([[0], self.extra["attention_mask"].sum(1).cumsum()])
        parts = []
        start = 0
        while start < len(self.labels):
            end = max(start + 1, int(np.searchsorted(before, before[start] + tokens, "right")) - 1)
            parts.append(self.rows(slice(start, end)))
            start = end
        return parts

    def rows(self, part: slice | np.ndarray) -> "Batch":
        """Returns a batch of some of the rows."""
        extra = {name: array[part] for name, array in self.extra.items()}
        return Batch(
            self.input_ids[part],
            self.labels[part],
            self.starts[part],
            extra,
            rows_together=self.rows_together,
            can_be_padded=self.can_be_padded,
            is_multi_label=self.is_multi_label,
            skips_padding=self.skips_padding,
        )

    def share(self, rank: int, ranks: int) -> "Batch":
        """Returns one rank's rows. Which rows hold the text is not known here, so its count is divided as they are."""
        if ranks == 1:
            return self
        rows = len(self.labels)
        groups = share_of(math.ceil(rows / self.rows_together), rank, ranks)
        mine = slice(groups.start * self.rows_together, min(rows, groups.stop * self.rows_together))
        if self.text_tokens is None or not rows:
            return self.rows(mine)
        tokens = self.text_tokens * mine.stop // rows - self.text_tokens * mine.start // rows
        return replace(self.rows(mine), text_tokens=tokens)

    def share_with_whole(self, rank: int, ranks: int) -> "Batch":
        """Returns one rank's rows, for a loss over the whole batch. The first rank's carry what that is divided by."""
        if ranks == 1:
            return self
        return replace(self.share(rank, ranks), loss_divisor=0 if rank else self.targets, whole=self)


def share_of(count: int, rank: int, ranks: int) -> slice:
    """Returns one rank's part of this many things."""
    return slice(rank * count // ranks, (rank + 1) * count // ranks)


def padded(rows: Sequence[Sequence[int] | np.ndarray], filler: int) -> np.ndarray:
    """Returns the rows as one array, each filled up to the longest."""
    array = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def padded_examples(examples: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
    """Stacks each named array of the examples, padded at the end of every axis. Other values are left out."""
    unpacked = [{"attention_mask": np.ones_like(example["input_ids"]), **example} for example in examples]
    fillers = {"input_ids": pad_id, "labels": NO_TARGET}
    arrays = {}
    for name in dict.fromkeys(name for each in unpacked for name, x in each.items() if isinstance(x, np.ndarray)):
        parts = [np.asarray(example[name]) for example in unpacked if name in example]
        if len(parts) < len(unpacked) or len({part.ndim for part in parts if part.size}) > 1:
            raise InputError(f"Every example must have {name!r}, with the same number of axes, if any has it.")
        arrays[name] = _stacked_to_the_largest(parts, fillers.get(name, 0))
    input_ids = arrays.pop("input_ids")
    labels = arrays.pop("labels", np.zeros(len(input_ids), np.int64))
    return Batch(input_ids, labels, np.zeros_like(input_ids), arrays)


def _stacked_to_the_largest(parts: list[np.ndarray], filler: int) -> np.ndarray:
    """Stacks arrays of different shapes, padding each to the largest size on every axis."""
    filled = {row: part for row, part in enumerate(parts) if part.size} or dict(enumerate(parts))
    shape = map(max, zip(*(part.shape for part in filled.values()), strict=True))
    is_real = any(part.dtype.kind == "f" for part in filled.values())  # One example may hold 1, and the next 0.5.
    dtype = np.float32 if is_real else next(iter(filled.values())).dtype
    stack = np.full((len(parts), *shape), filler, dtype)
    for row, part in filled.items():
        corner = [slice(row, row + 1), *(slice(size) for size in part.shape)]
        stack[tuple(corner)] = part
    return stack


def starts_of(opens: np.ndarray) -> np.ndarray:
    """Returns the column at which each token's document starts, given a mask of the tokens that open one."""
    return np.maximum.accumulate(np.where(opens, np.arange(opens.shape[1], dtype=np.int64), 0), axis=1)
