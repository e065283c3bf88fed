"""Fixed-size blocks of a token sequence, and the rows that a step cuts them into."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, padded, share_of, starts_of
from lmkiln.data.batching.order import Mixture, in_epochs
from lmkiln.data.preparing.ragged import Ragged, joined
from lmkiln.data.preparing.token_store import Tokens, slices_of

_EVALUATION_BATCH_TOKENS = 65536  # It bounds how much is read at once. The model takes it in micro-batches.


class Blocks(Protocol):
    """An endless sequence of blocks. Each is `length` targets, after the one token that comes before."""

    def take(self, positions: np.ndarray, /) -> np.ndarray:
        """Returns the blocks at these rising positions, as [positions, length + 1].

        A short block ends with NO_TARGET.
        """

    def per_epoch(self) -> int:
        """Returns the number of blocks in one epoch."""


@dataclass(frozen=True)
class TokenBlocks:
    """Cuts a sequence of ids into blocks.

    Every token is a target once an epoch: the last block is padded, so none is left over.
    """

    tokens: Tokens
    length: int
    before: int | None  # What precedes the first token. With None, that token is only an input.
    key: tuple[int, ...] | None = None  # Shuffles the blocks, anew each epoch.

    def per_epoch(self) -> int:
        return max(0, math.ceil((len(self.tokens) - (self.before is None)) / self.length))

    def take(self, positions: np.ndarray) -> np.ndarray:
        starts = in_epochs(positions, self.per_epoch(), self.key) * self.length - (self.before is not None)
        stops = np.minimum(starts + self.length + 1, len(self.tokens))
        before = Ragged.repeated([self.before or 0], len(starts)).head(-starts)  # Only the first block has it.
        starts = np.maximum(starts, 0)
        ids = slices_of(self.tokens, starts, stops - starts)
        blocks, _ = joined([before, ids], NO_TARGET)
        return np.pad(blocks, ((0, 0), (0, self.length + 1 - blocks.shape[1])), constant_values=NO_TARGET)


class MixedBlocks:
    """Mixes sources by weight. Each goes through its own epochs; together they count as one of equal size."""

    def __init__(self, sources: Sequence[Blocks], weights: Sequence[float]) -> None:
        self._sources = sources
        self._mixture = Mixture(weights)

    def per_epoch(self) -> int:
        return sum(source.per_epoch() for source in self._sources)

    def take(self, positions: np.ndarray) -> np.ndarray:
        located = [self._mixture.locate(position) for position in positions.tolist()]
        sources, numbers = np.array(located, np.int64).reshape(-1, 2).T
        by_source = np.concatenate([blocks.take(numbers[sources == n]) for n, blocks in enumerate(self._sources)])
        blocks = np.empty_like(by_source)
        blocks[np.argsort(sources, kind="stable")] = by_source
        return blocks


def blocks_of_share(position: int, blocks: int, rows_each: int, rank: int, ranks: int) -> tuple[np.ndarray, slice]:
    """Returns the positions that one rank needs, and its part of their rows, where each block is cut into several."""
    rows = share_of(blocks * rows_each, rank, ranks)
    first, skipped = divmod(rows.start, rows_each)
    positions = position + np.arange(first, math.ceil(rows.stop / rows_each))
    return positions, slice(skipped, skipped + rows.stop - rows.start)


def stacked(blocks: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Returns the blocks as one padded array, as `Blocks.take` gives them."""
    return blocks if isinstance(blocks, np.ndarray) else padded(blocks, NO_TARGET)


def spaced_blocks(blocks: TokenBlocks, most_tokens: int | None) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Yields numbered blocks to evaluate, a batch at a time: all, or evenly spaced ones that hold `most_tokens`."""
    total = blocks.per_epoch()
    count = total if most_tokens is None else min(total, math.ceil(most_tokens / blocks.length))
    rows = max(1, _EVALUATION_BATCH_TOKENS // blocks.length)
    for first in range(0, count, rows):
        numbers = [index * total // count for index in range(first, min(count, first + rows))]
        yield list(zip(numbers, blocks.take(np.array(numbers)), strict=True))


def random_batch(rows: int, length: int, vocab_size: int) -> Batch:
    """Returns a batch of random ids. Its first row holds two documents, which takes attention's more demanding path."""
    blocks = np.random.default_rng(0).integers(1, vocab_size, (rows, length + 1))
    blocks[0, length // 3] = 0
    return cut_rows(blocks, length, 0, 0)


def cut_rows(
    blocks: Sequence[np.ndarray] | np.ndarray, length: int, end_id: int | None, start_id: int, part: slice = slice(None)
) -> Batch:
    """Cuts blocks into rows of `length`, or a `part` of them, in which empty ones count.

    An `end_id` as an input starts a document.
    """
    blocks = stacked(blocks)
    filled = np.pad(blocks, ((0, 0), (0, -(blocks.shape[1] - 1) % length)), constant_values=NO_TARGET)
    inputs = filled[:, :-1].reshape(-1, length)[part]
    labels = filled[:, 1:].reshape(-1, length)[part]
    used = labels[:, 0] != NO_TARGET
    inputs = inputs[used]
    labels = labels[used]
    opens = inputs == end_id if end_id is not None else np.zeros(inputs.shape, bool)
    return Batch(np.where(opens | (inputs == NO_TARGET), start_id, inputs), labels, starts_of(opens))
