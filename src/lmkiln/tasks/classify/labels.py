"""What a classifier's labels are: named classes, or a real-valued score."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_FEW_CLASSES = 20  # A message lists so many, and so many whole numbers are always taken for classes.
# A model gives scores in fp32, whose range ends near 1e38 and 1e-38. Its sums need some room beyond them.
_LARGEST_SCORE = 1e30
_LEAST_SPREAD = 1e-30

PlaceFinder = Callable[[str], str]  # From a label to where the data has it. It is called only for an error.


def _number(label: str) -> float | None:
    """Returns the label's number, if any. A comma is a decimal mark, unless it could as well separate thousands."""
    if not _NUMBER.fullmatch(label) or re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        return None
    number = float(label.replace(",", "."))
    return number if math.isfinite(number) else None


def _class_name(label: str) -> str:
    """Returns the label in one spelling. Spreadsheets and data frames write the class 1 as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", label))


@dataclass(frozen=True)
class Labels:
    """Holds the names of the classes, or the mean and standard deviation of the scores."""

    classes: tuple[str, ...]  # A score has none.
    mean: float = 0.0
    deviation: float = 1.0
    is_multi: bool = False  # A text may have any number of the classes.
    are_of_base: bool = False  # They are the base model's own classes, in its order.

    @classmethod
    def of(
        cls,
        counts: Mapping[str, int],
        column: str,
        kind: str | None,
        reporter: Reporter,
        place_of: PlaceFinder | None = None,
    ) -> "Labels":
        """Returns the labels for these counts. `kind` is "class" or "score", and by default the values decide it."""
        numbers = {label: number for label in counts if (number := _number(label)) is not None}
        if kind is None:
            kind = "score" if _are_scores(numbers, len(counts), column) else "class"
            if len(numbers) == len(counts) > 2:
                other = "class" if kind == "score" else "score"
                taken = "a score to predict" if kind == "score" else f"{len(counts):,} classes"
                reporter.notice(f"The numbers in {column!r} are taken as {taken}. See --data.label-kind {other}.")
        if kind == "score":
            labels = cls._scores(counts, column, place_of or (lambda _: repr(column)))
        else:
            labels = cls._classes(counts, column, reporter)
        if len(labels.classes) == 1 or not labels.deviation:
            raise InputError(
                f"Every label in the column {column!r} is {next(iter(counts))!r}, so there is nothing to learn. "
                "Choose another column with --data.label, or add rows of other labels."
            )
        return labels

    @classmethod
    def _scores(cls, counts: Mapping[str, int], column: str, place_of: PlaceFinder) -> "Labels":
        values = {label: cls(()).value(label, place_of) for label in counts}
        total = sum(counts.values())
        least = min(values.values())
        most = max(values.values())
        if 0 < most - least < _LEAST_SPREAD:
            raise InputError(
                f"The scores in the column {column!r} run from {least:g} to {most:g}, too close together for a "
                "model's 32-bit numbers. Multiply them by a power of ten, or take their logarithms."
            )
        mean = sum(values[label] * count for label, count in counts.items()) / total
        variance = sum((values[label] - mean) ** 2 * count for label, count in counts.items()) / total
        return cls((), mean, math.sqrt(variance))

    @classmethod
    def _classes(cls, counts: Mapping[str, int], column: str, reporter: Reporter) -> "Labels":
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"The column {column!r} has over {MAX_CLASSES:,} different values, too many for classes. "
                "Choose the labels' column with --data.label."
            )
        names = sorted(set(map(_class_name, counts)), key=lambda name: (_number(name) or 0, name))
        seen: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if seen.setdefault(plain, name) != name:
                reporter.notice(f"The labels {seen[plain]!r} and {name!r} are alike, but each is a class of its own.")
        return cls(tuple(names))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def describe(self) -> str:
        """Returns their kind and number, for the plan."""
        if not self.classes:
            return "a score"
        return f"{len(self.classes):,} classes, {'multi-label' if self.is_multi else 'one a text'}"

    def typed(self, values: np.ndarray) -> np.ndarray:
        """Returns stored labels in the type that the loss takes."""
        return values.astype(np.int64 if self.classes else np.float32)

    def predicted(self, logits: np.ndarray) -> str:
        """Returns the class's name, or the score with all the digits that fp32 holds, which an offset needs."""
        return self.classes[logits.argmax()] if self.classes else str(np.float32(logits[0]))

    def value(self, label: str, place_of: PlaceFinder) -> float:
        """Returns the class's number, or the score."""
        value = self._numbers.get(_class_name(label)) if self.classes else _number(label)
        if value is not None and abs(value) <= _LARGEST_SCORE:
            return value
        where = place_of(label)
        if not self.classes and value is not None:
            raise InputError(
                f"The score {label[:40]!r} in {where} is beyond {_LARGEST_SCORE:g}, the largest that a model can give. "
                "If it marks a missing value, empty it."
            )
        if not self.classes:
            raise InputError(
                f"The score {label[:40]!r} in {where} is not a plain number. "
                "Correct or empty it, or pass --data.label-kind class."
            )
        shown = ", ".join(self.classes[:_FEW_CLASSES])
        if len(self.classes) > _FEW_CLASSES:
            shown += ", ..."
        raise InputError(
            f"The label {label[:40]!r} in {where} is not one of the training data's classes ({shown})."
            f"{did_you_mean(label, self.classes)} Correct it, or remove its rows."
        )


def _are_scores(numbers: Mapping[str, float], distinct: int, column: str) -> bool:
    """Tells whether the labels look like scores. Classes that are numbered have whole numbers with few gaps.

    A stray word among scores is an error later.
    """
    values = set(numbers.values())
    if len(numbers) < distinct / 2:
        return False
    if not all(value.is_integer() for value in values) or (column.casefold() == "score" and distinct > 2):
        return True
    return len(values) > _FEW_CLASSES and max(values) - min(values) > 1.1 * len(values)
