"""Examples in batches of like length. A position counts examples, and the order is a pure function of it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from lmkiln.data.example_store import Examples
from lmkiln.data.order import Mixture, shuffled_all

_BATCHES_IN_A_WINDOW = 256
_LARGEST_WINDOW = 2**17

Sizes = Callable[[np.ndarray], np.ndarray]  # From index entries to the tokens of their rows, [examples, sides].


def by_length(entries: np.ndarray, sizes: Sizes, batch_tokens: int) -> list[np.ndarray]:
    """Batches of at most this many tokens, padding included, or of one example."""
    sides = sizes(entries)
    # Among equal first sides, the last side rises and falls by turns, so that neighbours are alike in both.
    order = np.lexsort((sides[:, -1] * (1 - sides[:, 0] % 2 * 2), sides[:, 0]))
    cuts, first, longest = [], 0, [0] * sides.shape[1]
    for number, lengths in enumerate(sides[order].tolist()):
        longest = list(map(max, longest, lengths))
        if number > first and (number + 1 - first) * sum(longest) > batch_tokens:
            cuts.append(number)
            first, longest = number, lengths
    return np.split(entries[order], cuts)


class GroupedExamples:
    """Each window of the shuffled order is sorted by length and cut into batches, which are shuffled again."""

    def __init__(
        self,
        groups: Sequence[Examples],
        weights: Sequence[float] | None,
        sizes: Sizes,
        batch_tokens: int,
        mean_length: float,
        seed: int | None,
        sorts: bool = True,
    ) -> None:
        """With no seed, examples stay in their order, and are not sorted either. Those that will be packed need no
        sorting."""
        self._sorts = sorts
        self._groups, self._sizes, self._batch_tokens, self._seed = groups, sizes, batch_tokens, seed
        self._mixture = Mixture(weights) if weights else None
        self._per_batch = max(1, round(batch_tokens / mean_length))
        self._window = min(_LARGEST_WINDOW, _BATCHES_IN_A_WINDOW * self._per_batch)
        self._ordered = lru_cache(maxsize=2)(self._order)
        self.per_epoch = sum(map(len, groups))

    def in_batch(self, position: int) -> int:
        """How many examples there are from here to the end of this one's batch."""
        offset, (_, ends) = self._locate(position)
        return ends[bisect_right(ends, offset)] - offset

    def entries(self, position: int, count: int) -> np.ndarray:
        offset, (entries, _) = self._locate(position)
        return entries[offset : offset + count]

    def _locate(self, position: int) -> tuple[int, tuple[np.ndarray, list[int]]]:
        offset = position % self.per_epoch % self._window
        return offset, self._ordered(position - offset)

    def _order(self, first: int) -> tuple[np.ndarray, list[int]]:
        count = min(self._window, self.per_epoch - first % self.per_epoch)
        positions = np.arange(first, first + count)
        if self._mixture:
            sources, positions = np.array([self._mixture.locate(each) for each in positions.tolist()]).T
        else:
            sources = np.zeros(count, np.int64)
        parts = [part for group in range(len(self._groups)) for part in self._take(group, positions[sources == group])]
        entries = np.concatenate(parts)
        if self._seed is None:
            entries[np.argsort(sources, kind="stable")] = entries.copy()
            return entries, [*range(self._per_batch, count, self._per_batch), count]
        if not self._sorts:
            entries = entries[shuffled_all(np.arange(count), count, (self._seed, -1, first))]
            batch_numbers = (self._sizes(entries).sum(1).cumsum() - 1) // self._batch_tokens
            return entries, [*(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), count]
        batches = by_length(entries, self._sizes, self._batch_tokens)
        batches = [batches[n] for n in shuffled_all(np.arange(len(batches)), len(batches), (self._seed, -1, first))]
        return np.concatenate(batches), list(accumulate(map(len, batches)))

    def _take(self, group: int, positions: np.ndarray) -> Iterator[np.ndarray]:
        examples = self._groups[group]
        epochs, numbers = np.divmod(positions, len(examples))
        for epoch in np.unique(epochs).tolist():
            chosen = numbers[epochs == epoch]
            if self._seed is not None:
                chosen = shuffled_all(chosen, len(examples), (self._seed, group, epoch))
            yield examples.entries(chosen)


def spaced_batches(examples: Examples, count: int | None, sizes: Sizes, batch_tokens: int) -> Iterator[np.ndarray]:
    """For evaluating: every example, or `count` evenly spaced ones, in batches of like length."""
    total = len(examples)
    count = min(count or total, total)
    for first in range(0, count, _LARGEST_WINDOW):
        numbers = np.arange(first, min(count, first + _LARGEST_WINDOW)) * total // count
        yield from by_length(examples.entries(numbers), sizes, batch_tokens)
