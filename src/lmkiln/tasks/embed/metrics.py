"""Ranks passages for queries, and scores the ranking as trec_eval does."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from lmkiln.tasks.classify.metrics import score_metrics

_DEPTH = 10
_QUERIES_AT_ONCE = 1024  # Bounds the memory of the similarities.


class Ranking:
    """Keeps each query's ten best passages, of any number that it is shown a part at a time."""

    def __init__(self, queries: np.ndarray) -> None:
        self._queries = queries
        self._names: list[Hashable] = []
        self._similarities = np.full((len(queries), _DEPTH), -np.inf, np.float32)
        self._best = np.full((len(queries), _DEPTH), -1)

    def __len__(self) -> int:
        return len(self._names)

    def add(self, names: Sequence[Hashable], vectors: np.ndarray) -> None:
        """Takes in further passages, which are compared with the queries by dot product."""
        numbers = len(self._names) + np.arange(len(names))
        self._names += names
        for start in range(0, len(self._queries), _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            similarities = np.hstack([self._similarities[rows], self._queries[rows] @ vectors.T])
            candidates = np.hstack([self._best[rows], np.broadcast_to(numbers, (len(similarities), len(numbers)))])
            kept = np.argpartition(-similarities, _DEPTH - 1, axis=1)[:, :_DEPTH]
            self._similarities[rows] = np.take_along_axis(similarities, kept, 1)
            self._best[rows] = np.take_along_axis(candidates, kept, 1)

    def metrics(self, relevance: Sequence[Mapping[Hashable, float]]) -> dict[str, float]:
        """Returns the means over the queries. Each has its right passages, with how relevant they are."""
        gains = np.zeros(self._best.shape)
        ideal = np.zeros(self._best.shape)
        ranked = np.take_along_axis(self._best, np.lexsort((self._best, -self._similarities)), 1)
        for row, (numbers, right) in enumerate(zip(ranked.tolist(), relevance, strict=True)):
            gains[row] = [right.get(self._names[number], 0.0) if number >= 0 else 0.0 for number in numbers]
            highest = sorted(right.values(), reverse=True)[:_DEPTH]
            ideal[row, : len(highest)] = highest
        hits = gains > 0
        counts = np.array(list(map(len, relevance)))
        ranks = np.arange(1, _DEPTH + 1)
        discounts = 1 / np.log2(ranks + 1)
        return {
            "recall_at_1": float(np.mean(hits[:, 0] / counts)),
            "recall_at_10": float(np.mean(hits.sum(1) / counts)),
            "mrr_at_10": float(np.mean((hits / ranks).max(1))),
            "ndcg_at_10": float(np.mean(gains @ discounts / (ideal @ discounts))),
        }


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def correlations(similarities: Sequence[float], scores: Sequence[float]) -> dict[str, float]:
    """Returns how well the pairs' similarities follow their scores."""
    found = score_metrics(np.array(similarities), np.array(scores))
    return {name: found[name] for name in ("pearson", "spearman")}
