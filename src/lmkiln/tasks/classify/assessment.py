"""Sums up how a classifier did on some examples: its metrics, each class's scores, its confusions and worst errors."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from lmkiln.scoring.findings import Cell, Findings, Section
from lmkiln.tasks.base import Metrics, Result
from lmkiln.tasks.classify.calibration import (
    Calibration,
    calibrate_classes,
    calibrate_labels,
    cross_entropy,
    sigmoid,
    softmax,
)
from lmkiln.tasks.classify.labels import Labels
from lmkiln.tasks.classify.metrics import ClassCounts

_MOST_LOGITS_FITTED = 2_000_000  # This bounds the time and memory of calibrating.
_CONFUSIONS_SHOWN = 10
_ERRORS_SHOWN = 10
_LONGEST_TEXT = 300
_NONE = "(none)"


class _Error(NamedTuple):
    confidence: float
    start: int  # Where its example is stored, which breaks ties.
    entry: Any
    right: str
    given: str


class Assessment:
    """Reads the results once, in bounded memory.

    If it `calibrates`, all but the metrics' loss is that of the model as it would be saved. `can_shift` says that its
    last layer has a bias.
    """

    def __init__(self, labels: Labels, results: Iterable[Result], calibrates: bool, can_shift: bool) -> None:
        self._labels = labels
        self._counts = ClassCounts(len(labels.classes))
        self._confusions = Counter[tuple[int, int]]()
        self._errors: list[_Error] = []
        self._loss = 0.0
        self._calibration: Calibration | None = None
        results = iter(results)
        if calibrates:
            first = list(_enough_to_fit(results))
            self._calibration = _fitted(first, can_shift)
            results = chain(first, results)
        scale, cuts = self._calibration or Calibration(1.0)
        shifts = cuts if cuts is not None and can_shift else 0.0
        saved_cuts = labels.cuts if cuts is None else scale * (cuts - shifts)
        for result in results:
            logits = scale * (result.outputs - shifts)
            self._loss += cross_entropy(logits, result.batch.labels)
            if labels.is_multi:
                self._add_label_sets(logits - saved_cuts, result)
            else:
                self._add_classes(logits, result)

    def _add_classes(self, logits: np.ndarray, result: Result) -> None:
        right = result.batch.labels
        given = logits.argmax(1)
        self._counts.add_classes(given, right)
        wrong = np.flatnonzero(given != right)
        self._confusions.update(zip(right[wrong].tolist(), given[wrong].tolist(), strict=True))
        names = self._labels.classes
        self._keep_worst(result, wrong, softmax(logits[wrong]).max(1), lambda n: (names[right[n]], names[given[n]]))

    def _add_label_sets(self, margins: np.ndarray, result: Result) -> None:
        """A confusion is a label that was missed, with one that was wrongly given to the same text."""
        right = result.batch.labels > 0
        given = margins > 0
        self._counts.add_label_sets(given, right)
        wrong = np.flatnonzero((given != right).any(1))
        for missed, extra in zip(right[wrong] & ~given[wrong], given[wrong] & ~right[wrong], strict=True):
            self._confusions.update(product(np.flatnonzero(missed).tolist(), np.flatnonzero(extra).tolist()))
        labels = self._labels

        def names(row: int) -> tuple[str, str]:
            return labels.joined(labels.names(right[row])) or _NONE, labels.joined(labels.names(given[row])) or _NONE

        worst_margins = (np.abs(margins) * (given != right))[wrong].max(1)
        self._keep_worst(result, wrong, sigmoid(worst_margins), names)

    def _keep_worst(
        self, result: Result, rows: np.ndarray, confidences: np.ndarray, names: Callable[[int], tuple[str, str]]
    ) -> None:
        for index in np.argsort(-confidences, kind="stable")[:_ERRORS_SHOWN]:
            entry = result.examples.entries[rows[index]]
            if np.isfinite(confidences[index]):
                self._errors.append(_Error(float(confidences[index]), int(entry["start"]), entry, *names(rows[index])))
        self._errors = heapq.nsmallest(_ERRORS_SHOWN, self._errors, key=lambda error: (-error.confidence, error.start))

    def metrics(self) -> Metrics:
        counts = self._counts
        scores = counts.label_set_metrics() if self._labels.is_multi else counts.class_metrics()
        return {**scores, "examples": counts.rows}

    def findings(self, texts_of: Callable[[np.ndarray], list[str]]) -> Findings:
        """Returns the three tables and any calibration. `texts_of` gives the texts of stored entries."""
        names = self._labels.classes
        counts = self._counts
        scores = zip(names, *(each.tolist() for each in (*counts.by_class(), counts.present)), strict=True)
        commonest = sorted(self._confusions.items(), key=lambda pair: (-pair[1], pair[0]))[:_CONFUSIONS_SHOWN]
        texts = texts_of(np.array([error.entry for error in self._errors])) if self._errors else []
        errors: list[list[Cell]] = [
            [_shortened(text), error.right, error.given, error.confidence]
            for text, error in zip(texts, self._errors, strict=True)
        ]
        sections = [
            Section(
                title="Classes",
                columns=["Class", "Precision", "Recall", "F1", "Examples"],
                rows=list(map(list, scores)),
            ),
            Section(
                title="Commonest confusions",
                columns=["True label", "Predicted", "Count"],
                rows=[[names[right], names[given], count] for (right, given), count in commonest],
            ),
            Section(
                title="Most confident errors", columns=["Text", "True label", "Predicted", "Confidence"], rows=errors
            ),
        ]
        if not self._calibration:
            return Findings(sections=sections)
        scale, cuts = self._calibration
        calibration = {
            "scale": scale,
            "cuts": None if cuts is None else cuts.tolist(),
            "loss": self._loss / counts.rows,
        }
        return Findings(sections=sections, calibration=calibration)


def _enough_to_fit(results: Iterator[Result]) -> Iterator[Result]:
    size = 0
    for result in results:
        yield result
        size += result.outputs.size
        if size >= _MOST_LOGITS_FITTED:
            return


def _fitted(results: list[Result], can_shift: bool) -> Calibration | None:
    logits = np.concatenate([result.outputs for result in results])
    right = np.concatenate([result.batch.labels for result in results])
    if not np.isfinite(logits).all():
        return None
    return calibrate_labels(logits, right, can_shift) if right.ndim == 2 else calibrate_classes(logits, right)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
