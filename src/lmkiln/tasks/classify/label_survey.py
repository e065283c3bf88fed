"""Finds from the training data what its labels are: one class, several classes or a score, and which."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.tasks.classify.labels import Labels, PlaceFinder
from lmkiln.tasks.classify.lists import ListFormat, list_format
from lmkiln.tasks.classify.spellings import class_name, identity, number_in, unlabelled_among
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_FEW_CLASSES = 20  # So many whole numbers are always taken for classes.
_LEAST_SPREAD = 1e-30  # A model gives scores in fp32, whose range ends near 1e-38.


@dataclass(frozen=True)
class LabelSurvey:
    """Holds the counts of a column's cells, and what the user said of it."""

    counts: Mapping[str, int]  # Of the first MAX_CLASSES different cells, and one more.
    columns: Sequence[str]  # One, or one for each label.
    kind: str | None  # "class", "multi" or "score". By default the cells decide it.
    reporter: Reporter
    place_of: PlaceFinder
    all_cells: Callable[[], Iterable[str]]  # Reads the column again.

    @property
    def column(self) -> str:
        return self.columns[0]

    def labels(self, unlabelled: Sequence[str] | None, known: Sequence[str] = ()) -> Labels:
        """Returns the labels. `unlabelled` are the user's words for "no label", and `known` a base model's classes."""
        if unlabelled is None:
            is_label = partial(self._is_surely_a_label, Labels(tuple(known)))
            unlabelled = unlabelled_among(self.counts, self.column, is_label, self.reporter)
        counts = {cell: count for cell, count in self.counts.items() if cell not in unlabelled}
        if not counts:
            raise InputError(f"No row has a label in the column {self.column!r}. See --data.label.")
        survey = replace(self, counts=counts)
        if len(self.columns) > 1:
            layout = ListFormat(has_brackets=True)
        else:
            layout = list_format(counts, self.column, self.kind, self.reporter)
        if layout == ListFormat() and self.kind != "multi":
            labels = survey.plain_labels()
        else:
            labels = survey._listed_labels(layout, unlabelled, is_whole=len(self.counts) <= MAX_CLASSES)
        return replace(labels, unlabelled=tuple(sorted(filter(None, unlabelled))))

    def _is_surely_a_label(self, known: Labels, cell: str) -> bool:
        is_score = self.kind == "score" or (self.kind is None and self.column.casefold() == "score")
        return known.number_of(cell) is not None or (is_score and number_in(cell) is not None)

    def plain_labels(self, merges_spellings: bool = True) -> Labels:
        """Returns the labels of a column whose every cell is one class or one score."""
        counts = self.counts
        column = self.column
        numbers = {label: number for label in counts if (number := number_in(label)) is not None}
        kind = self.kind
        if kind is None:
            kind = "score" if _are_scores(numbers, len(counts), column) else "class"
            if len(numbers) == len(counts) > 2:
                other = "class" if kind == "score" else "score"
                taken = "a score to predict" if kind == "score" else f"{len(counts):,} classes"
                self.reporter.notice(f"The numbers in {column!r} are taken as {taken}. See --data.label-kind {other}.")
        labels = self._scores() if kind == "score" else Labels(self._classes(counts, merges_spellings))
        if len(labels.classes) == 1 or not labels.deviation:
            raise self._nothing_to_learn()
        return labels

    def _listed_labels(self, layout: ListFormat, unlabelled: Sequence[str], is_whole: bool) -> Labels:
        """Returns the labels of cells that are lists. A few classes can make more combinations than were counted."""
        names = Counter[str]()
        example = None  # A cell that has no label, or several.
        for cell in self.counts if is_whole else (cell for cell in self.all_cells() if cell not in unlabelled):
            found = layout.names(cell)
            names.update(found)
            if len(found) != 1 and (example is None or (found and not layout.names(example))):
                example = cell
            if len(names) > MAX_CLASSES:
                break
        if len(self.columns) > 1:
            classes = tuple(map(class_name, self.columns))
        else:
            classes = self._classes(Counter(map(str, range(layout.vector_length))) or names, merges_spellings=True)
        if len(self.counts) == 1:
            raise self._nothing_to_learn()
        if len(classes) < 2:
            raise InputError(f"The column {self.column!r} names fewer than two classes. For one, write 0 and 1 in it.")
        is_multi = example is not None or self.kind == "multi"
        if is_multi and self.kind in ("class", "score"):
            raise InputError(f"A row has the labels {example}. Leave out --data.label-kind {self.kind}.")
        if self.kind is None and not is_multi:
            self.reporter.notice("Each row has one label, so the model will give one. See --data.label-kind multi.")
        elif self.kind is None and layout.separator:
            self.reporter.notice(
                f"A cell such as {str(example)[:60]!r} in the column {self.column!r} is read as several labels. "
                "If it is one label, pass --data.label-kind class, or score."
            )
        return Labels(classes, is_multi=is_multi, has_vectors=bool(layout.vector_length))

    def _scores(self) -> Labels:
        counts = {}
        for label, count in self.counts.items():
            if isinstance(value := Labels(()).value(label, self.place_of), float):
                counts[label] = (value, count)
        if not counts:
            raise InputError(f"No row has a score in the column {self.column!r}. See --data.label.")
        total = sum(count for _, count in counts.values())
        least = min(value for value, _ in counts.values())
        most = max(value for value, _ in counts.values())
        if 0 < most - least < _LEAST_SPREAD:
            raise InputError(
                f"The scores in the column {self.column!r} run from {least:g} to {most:g}, too close together for a "
                "model's 32-bit numbers. Multiply them by a power of ten, or take their logarithms."
            )
        mean = sum(value * count for value, count in counts.values()) / total
        variance = sum((value - mean) ** 2 * count for value, count in counts.values()) / total
        return Labels((), mean, math.sqrt(variance))

    def _classes(self, counts: Mapping[str, int], merges_spellings: bool) -> tuple[str, ...]:
        """Returns the classes' names, sorted. Of several spellings of one, the commonest is its name."""
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"The column {self.column!r} has over {MAX_CLASSES:,} different values, too many for classes. "
                "Choose the labels' column with --data.label."
            )
        rising = map(class_name, sorted(counts, key=lambda label: (counts[label], label)))
        spellings = {identity(name) if merges_spellings else name: name for name in rising}
        order = identity if merges_spellings else str
        names = sorted(spellings.values(), key=lambda name: (number_in(name) or 0, order(name)))
        seen: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".").lstrip("0")
            if seen.setdefault(plain, name) != name:
                self.reporter.notice(f"The labels {seen[plain]!r} and {name!r} are alike, but are not the same class.")
        return tuple(names)

    def _nothing_to_learn(self) -> InputError:
        return InputError(
            f"Every label in the column {self.column!r} is {next(iter(self.counts))!r}, so there is nothing to learn. "
            "Choose another column with --data.label, or add rows of other labels."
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
