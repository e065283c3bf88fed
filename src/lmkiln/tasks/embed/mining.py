"""Mines hard negatives by ordering the pairs, so that they cost no tokens.

A query's negatives are the other passages of its batch. So each pair is followed by the one whose passage matches its
query best under BM25, among those that are still to be placed.
"""

from collections.abc import Sequence

import numpy as np

from lmkiln.tasks.embed.rows import Pair

POOL = 8192  # The pairs that are searched at once. An estimate: more would give harder negatives, and take longer.
_CHAIN = 8  # After so many linked pairs comes a random one, so that a batch has several subjects. An estimate.
_SATURATION = 1.2  # BM25's usual k1 and b.
_LENGTH_SHARE = 0.75
_MOST_COMMON_SHARE = 0.25  # Tokens that more passages have say little, and would take most of the time.
_UNITS = 1000  # Weights are whole numbers of these, so that every machine finds the same order.


class Bm25:
    """Scores passages for a query by the tokens that they share."""

    def __init__(self, passages: Sequence[np.ndarray]) -> None:
        self._count = len(passages)
        lengths = np.array(list(map(len, passages)))
        occurrences = np.concatenate(passages).astype(np.int64) * self._count + np.arange(self._count).repeat(lengths)
        distinct, counts = np.unique(occurrences, return_counts=True)
        tokens, self._passages = np.divmod(distinct, self._count)

        vocabulary, starts, having = np.unique(tokens, return_index=True, return_counts=True)
        rarity = np.log1p((self._count - having + 0.5) / (having + 0.5)).repeat(having)
        damping = _SATURATION * (1 - _LENGTH_SHARE + _LENGTH_SHARE * lengths / lengths.mean())
        self._weights = np.rint(_UNITS * rarity * counts / (counts + damping[self._passages]))
        self._spans = {
            token: slice(start, start + count)
            for token, start, count in zip(vocabulary.tolist(), starts.tolist(), having.tolist(), strict=True)
            if count <= max(2, _MOST_COMMON_SHARE * self._count)
        }

    def scores(self, query: np.ndarray) -> np.ndarray:
        """Returns each passage's score."""
        spans = [self._spans[token] for token in set(query.tolist()) if token in self._spans] or [slice(0)]
        passages = np.concatenate([self._passages[span] for span in spans])
        return np.bincount(passages, np.concatenate([self._weights[span] for span in spans]), self._count)


def mined_order(pairs: Sequence[Pair]) -> np.ndarray:
    """Returns an order of shuffled pairs in which most are followed by a hard negative for their first query."""
    index = Bm25([pair.passage for pair in pairs])
    is_free = np.ones(len(pairs), bool)
    order = []
    for first in range(len(pairs)):
        number = first
        for _ in range(_CHAIN):
            if not is_free[number]:
                break
            is_free[number] = False
            order.append(number)
            scores = index.scores(pairs[number].queries[0])
            # One that matches as well as the right passage may be right too, or be a copy of it.
            scores *= is_free & (scores < scores[number])
            if not scores.any():
                break
            number = int(scores.argmax())
    return np.array(order)
