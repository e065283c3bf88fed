"""Examples in batches of like length. A position counts examples, and the order is a pure function of it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lmkiln.data.batching.order import Mixture, in_epochs, shuffled
from lmkiln.data.preparing.example_store import Examples
from lmkiln.data.preparing.ragged import ranges

# An estimate: a longer window would save little more padding, and take longer to sort. It decides the batches.
_BATCHES_IN_A_WINDOW = 256
_LARGEST_WINDOW = 2**17  # It bounds the memory of a window's entries.
_MOST_MEASURED = 2**15  # Examples of a group, to find its mean length.

Sizes = Callable[[np.ndarray], np.ndarray]  # From index entries to the tokens of their rows, [examples, sides].
# From a window's shuffled entries to the order in which they are trained on, and the ends of its batches in that.
Arrange = Callable[[np.ndarray], tuple[np.ndarray, list[int]]]


def by_length(sizes: np.ndarray, batch_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns an order of the examples by length, and the bounds of its batches.

    A batch has at most this many tokens, padding included, or one example.
    """
    sides = np.ascontiguousarray(sizes.T, np.min_scalar_type(-1 - sizes.max()))  # Small types sort fast.
    # Among equal first sides, the last side rises and falls by turns, so that neighbours are alike in both.
    order = np.lexsort((sides[-1] * (1 - (sides[0] & 1) * 2), sides[0]))
    sides = sides.take(order, axis=1)
    bounds = [0]
    while bounds[-1] < len(order):
        start = bounds[-1]
        most = batch_tokens // max(1, int(sides[:, start].sum()))
        widths = np.maximum.accumulate(sides[:, start : start + most], axis=1).sum(axis=0, dtype=np.int64)
        tokens = widths * np.arange(1, len(widths) + 1)  # If the batch ended with each example.
        bounds.append(start + max(1, int(np.searchsorted(tokens, batch_tokens, "right"))))
    return order, np.array(bounds)


class _Window(NamedTuple):
    """Holds a run of consecutive positions, arranged into batches."""

    entries: np.ndarray
    order: np.ndarray  # In which the entries are trained on.
    ends: list[int]  # Of the batches, in that order.


class GroupedExamples:
    """Orders examples for training.

    Each window of the shuffled order is sorted by length and cut into batches, which are shuffled again.
    """

    def __init__(
        self,
        groups: Sequence[Examples],
        weights: Sequence[float] | None,
        sizes: Sizes,
        batch_tokens: int,
        mean_length: float,
        seed: int | None,
        sorts: bool = True,
        weighs_tokens: bool = False,
        arrange: Arrange | None = None,
    ) -> None:
        """Sets up the order. With no seed, examples are neither shuffled nor sorted.

        Those that will be packed need no sorting. The `weights` are the groups' shares of the examples, or with
        `weighs_tokens` of the tokens. A task that cares which examples share a batch gives `arrange`.
        """
        self.per_epoch = sum(map(len, groups))
        if weights and weighs_tokens:
            lengths = np.array([_mean_length(group, sizes) for group in groups])
            weights = (np.array(weights) / max(weights) / lengths).tolist()
            mean_length = float(np.average(lengths, weights=weights))
            # An epoch still has as many tokens as all the groups together.
            self.per_epoch = max(1, round(float(lengths @ list(map(len, groups))) / mean_length))
        self._sorts = sorts
        self._arrange = arrange
        self._groups = groups
        self._sizes = sizes
        self._batch_tokens = batch_tokens
        self._seed = seed
        self._mixture = Mixture(weights or [1])
        self._per_batch = max(1, round(batch_tokens / mean_length))
        self._window = min(_LARGEST_WINDOW, _BATCHES_IN_A_WINDOW * self._per_batch)
        self._ordered = lru_cache(maxsize=2)(self._order)

    def in_batch(self, position: int) -> int:
        """Returns how many examples there are from this position to the end of its batch."""
        offset, window = self._locate(position)
        return window.ends[bisect_right(window.ends, offset)] - offset

    def entries(self, position: int, count: int, part: slice = slice(None)) -> np.ndarray:
        """Returns the index entries of `count` examples from this position on, or of a `part` of those."""
        offset, window = self._locate(position)
        return window.entries.take(window.order[offset : offset + count][part])

    def _locate(self, position: int) -> tuple[int, _Window]:
        """Returns the position's offset in its window, and that window."""
        offset = position % self.per_epoch % self._window
        return offset, self._ordered(position - offset)

    def _order(self, first: int) -> _Window:
        """Arranges the window that starts at position `first`."""
        count = min(self._window, self.per_epoch - first % self.per_epoch)
        bounds = zip(self._mixture.taken_before(first), self._mixture.taken_before(first + count), strict=True)
        by_group = [self._take(group, np.arange(*each)) for group, each in enumerate(bounds)]
        entries = np.concatenate(by_group) if len(by_group) > 1 else by_group[0]
        if self._seed is None:
            order = np.arange(count)
            if len(by_group) > 1:
                sources = [self._mixture.locate(position)[0] for position in range(first, first + count)]
                order = np.argsort(np.argsort(sources, kind="stable"))
            if self._arrange:
                return _Window(entries[order], *self._arrange(entries[order]))
            return _Window(entries, order, [*range(self._per_batch, count, self._per_batch), count])
        key = self._seed, -1, first
        if self._arrange:
            entries = entries[shuffled(np.arange(count), count, key)]
            return _Window(entries, *self._arrange(entries))
        if not self._sorts:
            order = shuffled(np.arange(count), count, key)
            batch_numbers = (self._sizes(entries).sum(1)[order].cumsum() - 1) // self._batch_tokens
            return _Window(entries, order, [*(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), count])
        order, cuts = by_length(self._sizes(entries), self._batch_tokens)
        batches = shuffled(np.arange(len(cuts) - 1), len(cuts) - 1, key)
        starts = cuts[batches]
        lengths = np.diff(cuts)[batches]
        return _Window(entries, order[ranges(starts, lengths)], lengths.cumsum().tolist())

    def _take(self, group: int, positions: np.ndarray) -> np.ndarray:
        """Returns the entries at these positions of one group's own shuffled order."""
        examples = self._groups[group]
        key = None if self._seed is None else (self._seed, group)
        return examples.entries(in_epochs(positions, len(examples), key))


def sampled_entries(examples: Examples) -> np.ndarray:
    """Returns the entries of every example, or of a large sample that is the same each time."""
    count = len(examples)
    return examples.entries(shuffled(np.arange(min(count, _MOST_MEASURED)), count, (0,)))


def _mean_length(examples: Examples, sizes: Sizes) -> float:
    return float(sizes(sampled_entries(examples)).sum(1).mean())


def spaced_batches(examples: Examples, count: int | None, sizes: Sizes, batch_tokens: int) -> Iterator[np.ndarray]:
    """Yields entries to evaluate, in batches of like length: of every example, or of `count` evenly spaced ones."""
    total = len(examples)
    count = min(count or total, total)
    for first in range(0, count, _LARGEST_WINDOW):
        numbers = np.arange(first, min(count, first + _LARGEST_WINDOW)) * total // count
        entries = examples.entries(numbers)
        order, cuts = by_length(sizes(entries), batch_tokens)
        yield from (entries.take(order[start:stop]) for start, stop in pairwise(cuts))
