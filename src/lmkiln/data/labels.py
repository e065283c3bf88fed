"""What a classifier's labels are: named classes, or a real-valued score."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from lmkiln.data.records import MOST_LABELS
from lmkiln.errors import InputError, did_you_mean
from lmkiln.events import Reporter

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_FEW_CLASSES = 20


def _number(label: str) -> float | None:
    """A comma counts as a decimal mark, unless it could as well separate thousands."""
    if not _NUMBER.fullmatch(label) or re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        return None
    number = float(label.replace(",", "."))
    return number if math.isfinite(number) else None


def _class_name(label: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", label))


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...]  # None at all for a score.
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, counts: Mapping[str, int], column: str, kind: str | None, reporter: Reporter) -> "Labels":
        numbers = {label: number for label in counts if (number := _number(label)) is not None}
        if kind is None:
            kind = "score" if _are_scores(numbers, len(counts), column) else "class"
            if len(numbers) == len(counts) > 2:
                other = "class" if kind == "score" else "score"
                taken = "a score to predict" if kind == "score" else f"{len(counts):,} classes"
                reporter.notice(f"The numbers in {column!r} are taken as {taken}. See --data.label-kind {other}.")
        labels = cls._scores(counts, column) if kind == "score" else cls._classes(counts, column, reporter)
        if len(labels.classes) == 1 or not labels.deviation:
            raise InputError(
                f"Every label in the column {column!r} is {next(iter(counts))!r}, so there is nothing to learn. "
                "Choose another column with --data.label, or add rows of other labels."
            )
        return labels

    @classmethod
    def _scores(cls, counts: Mapping[str, int], column: str) -> "Labels":
        values, total = {label: cls(()).value(label, repr(column)) for label in counts}, sum(counts.values())
        mean = sum(values[label] * count for label, count in counts.items()) / total
        return cls((), mean, math.sqrt(sum((values[label] - mean) ** 2 * n for label, n in counts.items()) / total))

    @classmethod
    def _classes(cls, counts: Mapping[str, int], column: str, reporter: Reporter) -> "Labels":
        if len(counts) > MOST_LABELS:
            raise InputError(
                f"The column {column!r} has over {MOST_LABELS:,} different values, too many for classes. "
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

    def value(self, label: str, where: str) -> float:
        """The class's number, or the score."""
        value = self._numbers.get(_class_name(label)) if self.classes else _number(label)
        if value is not None:
            return value
        if not self.classes:
            raise InputError(
                f"The score {label[:40]!r} in {where} is not a plain number. "
                "Correct or empty it, or pass --data.label-kind class."
            )
        shown = ", ".join(self.classes[:_FEW_CLASSES]) + ", ..." * (len(self.classes) > _FEW_CLASSES)
        raise InputError(
            f"The label {label[:40]!r} in {where} is not one of the training data's classes ({shown})."
            f"{did_you_mean(label, self.classes)} Correct it, or remove its rows."
        )


def _are_scores(numbers: Mapping[str, float], distinct: int, column: str) -> bool:
    """Classes that are numbered have whole numbers with few gaps. A stray word among scores is an error later."""
    values = set(numbers.values())
    if len(numbers) < distinct / 2:
        return False
    if not all(value.is_integer() for value in values) or (column.casefold() == "score" and distinct > 2):
        return True
    return len(values) > _FEW_CLASSES and max(values) - min(values) > 1.1 * len(values)
