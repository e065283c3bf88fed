"""Many sequences of different lengths, handled with a few array operations instead of a Python loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lmkiln.data.tokenizers.tokenizer import Template


@dataclass(frozen=True)
class Ragged:
    """Row i is `values[starts[i] : starts[i] + lengths[i]]`. Rows may overlap, and need not use all the values."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.int64), lengths.cumsum() - lengths, lengths)

    @classmethod
    def repeated(cls, row: Sequence[int], count: int) -> "Ragged":
        """Returns `count` copies of one row."""
        return cls(np.array(row, np.int64), np.zeros(count, np.int64), np.full(count, len(row), np.int64))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def row(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.starts[index] + self.lengths[index]]

    def head(self, most: np.ndarray | int) -> "Ragged":
        """Returns each row's first `most` values."""
        return Ragged(self.values, self.starts, np.minimum(np.maximum(most, 0), self.lengths))

    def tail(self, skipped: np.ndarray | int) -> "Ragged":
        """Returns each row without its first `skipped` values."""
        return Ragged(self.values, self.starts + skipped, self.lengths - skipped)

    def flat(self) -> np.ndarray:
        """Returns the rows, end to end."""
        return self.values.take(ranges(self.starts, self.lengths))

    def tolist(self) -> list[list[int]]:
        bounds = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [self.values[start : start + length].tolist() for start, length in bounds]


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns `arange(start, start + length)` for each pair, end to end."""
    numbers = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def joined(parts: Sequence[Ragged], filler: int, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the parts side by side, in padded rows that are cut after `most` values, and the rows' lengths."""
    width = int(np.sum([part.lengths for part in parts], axis=0).max(initial=1))
    width = min(width, most or width)
    rows = np.full((len(parts[0]), width), filler, np.int64)
    row_starts = np.arange(len(rows)) * width
    lengths = np.zeros(len(rows), np.int64)
    for part in parts:
        fitting = part.head(width - lengths)
        rows.reshape(-1)[ranges(row_starts + lengths, fitting.lengths)] = fitting.flat()
        lengths += fitting.lengths
    return rows, lengths


def columns_before(ends: np.ndarray, width: int) -> np.ndarray:
    """Returns a mask of [rows, width] that is true before each row's end."""
    return np.arange(width) < ends[:, None]


def in_template(template: Template, first: Ragged, second: Ragged | None, length: int) -> list[Ragged]:
    """Does `Template.fill` for many rows.

    Returns the opening, first text, middle, second text and closing, for `joined`.
    """
    count = len(first)
    if second is None:
        second = Ragged.repeated([], count)
    most_first, most_second = template.limits(first.lengths, second.lengths, length)
    return [
        Ragged.repeated(template.opening, count),
        first.head(most_first),
        Ragged.repeated(template.middle, count),
        second.head(most_second),
        Ragged.repeated(template.closing, count),
    ]
