"""Lays out predictions beside the columns that they were made for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from lmkiln.data.reading.columns import matching
from lmkiln.tasks.classify.calibration import sigmoid, softmax
from lmkiln.tasks.classify.labels import Labels
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.tasks.prediction import rounded

Fields = dict[str, Any]


def own_rows(records: LabelledRecords) -> tuple[dict[str, str], Iterator[Fields]]:
    """Returns the input's columns, each with its heading, and every row's fields, blank and damaged rows included."""

    def rows() -> Iterator[Fields]:
        every = chain.from_iterable(file.rows() for file in records.files())
        return (row.fields for row in islice(every, records.corpus.options.limit))

    # A later JSON object, or a later file, may have a field that the first ones lack.
    names = list(dict.fromkeys(chain.from_iterable(rows())))
    headings = {name: name for name in names}
    if records.first.file.format in ("csv", "tsv") and not all(map(str.isdecimal, names)):
        for number, name in enumerate(names, 1):  # The reader numbers a column whose heading is blank or repeated.
            headings[name] = "" if name == str(number) else name.removesuffix(f" ({number})")
    return headings, rows()


def predicted_table(
    headings: dict[str, str],
    rows: Iterable[Fields],
    logits: Iterable[np.ndarray | None],
    labels: Labels,
    with_probabilities: bool,
) -> Iterator[Sequence[Any]]:
    """Yields the header, and then each row with its prediction. A row with no text has none."""
    added = ["label", "confidence"] if labels.classes else ["score"]
    if with_probabilities:
        added += [f"probability_{name}" for name in labels.classes]
    yield [*headings.values(), *(_unused(name, headings) for name in added)]
    for fields, row in zip(rows, logits, strict=True):
        cells = [None] * len(added) if row is None else _cells(row, labels)[: len(added)]
        yield [*map(fields.get, headings), *cells]


def probabilities_of(logits: np.ndarray, labels: Labels) -> list[float]:
    return list(map(rounded, (sigmoid if labels.is_multi else softmax)(logits.astype(np.float64)).tolist()))


def _cells(logits: np.ndarray, labels: Labels) -> list[Any]:
    if not labels.classes:
        return [labels.predicted(logits)]
    probabilities = probabilities_of(logits, labels)
    confidence = max(probabilities)
    if labels.is_multi:  # It is that of the label which is nearest to its threshold.
        confidence = rounded(float(sigmoid(np.abs(logits - labels.cuts).min())))
    return [labels.predicted(logits), confidence, *probabilities]


def _unused(name: str, taken: Iterable[str]) -> str:
    while matching(name, taken):
        name = f"predicted_{name}"
    return name
