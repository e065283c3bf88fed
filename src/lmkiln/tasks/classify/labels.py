"""What a classifier's labels are: named classes, of which a text has one or several, or a real-valued score."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.tasks.classify.lists import SEPARATORS, in_brackets, positions_of_ones, split
from lmkiln.tasks.classify.spellings import class_name, identity, loosely, may_mean_no_label, number_in
from lmkiln.util.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

_MOST_NAMES_SHOWN = 20
_LARGEST_SCORE = 1e30  # A model gives scores in fp32, whose range ends near 1e38. Its sums need some room beyond them.
_CELLS_REMEMBERED = 2**16
_MULTI_LABEL = "multi_label_classification"

PlaceFinder = Callable[[str], str]  # From a label to where the data has it. It is called only for an error.


@dataclass(frozen=True)
class Labels:
    """Holds the names of the classes, or the mean and standard deviation of the scores, and reads cells as those."""

    classes: tuple[str, ...]  # A score has none.
    mean: float = 0.0
    deviation: float = 1.0
    is_multi: bool = False  # A text may have any number of the classes.
    are_of_base: bool = False  # They are the base model's own classes, in its order.
    takes_ids: bool = False  # A model has fixed their order, so the data may give a class by its number.
    has_vectors: bool = False  # A cell such as [0, 1] has a 0 or 1 for each class, and is no list of ids.
    unlabelled: tuple[str, ...] = ()  # The cells that are known to mean "no label".
    thresholds: tuple[float, ...] = ()  # The probability above which each label is given, where that is not 0.5.

    @classmethod
    def of_model(cls, config: "Config") -> "Labels":
        """Returns a trained model's labels. One with a single output gives a score."""
        unlabelled = tuple(getattr(config, "unlabelled", ()))
        if config.num_labels == 1:
            return cls((), unlabelled=unlabelled)
        classes = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        given = getattr(config, "label_thresholds", None)
        return cls(
            classes,
            is_multi=config.problem_type == _MULTI_LABEL,
            takes_ids=True,
            unlabelled=unlabelled,
            thresholds=tuple(given.get(name, 0.5) for name in classes) if given else (),
        )

    def configure(self, config: "Config") -> None:
        """Writes these labels into the config of a model that is to be trained."""
        names = self.classes or ("score",)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.classes else "regression"
        if self.is_multi:
            config.problem_type = _MULTI_LABEL
        for name in ("label_thresholds", "unlabelled"):  # A base model may have its own.
            config.__dict__.pop(name, None)
        if self.unlabelled:
            config.unlabelled = list(self.unlabelled)

    def describe(self) -> str:
        """Returns their kind and number, for the plan."""
        if not self.classes:
            return "a score"
        return f"{len(self.classes):,} classes, {'multi-label' if self.is_multi else 'one a text'}"

    @cached_property
    def cuts(self) -> np.ndarray:
        """The logit above which each of several labels is given."""
        thresholds = np.clip(self.thresholds or [0.5] * len(self.classes), 1e-300, 1 - 1e-16)
        return np.asarray(np.log(thresholds / (1 - thresholds)))

    def typed(self, values: np.ndarray) -> np.ndarray:
        """Returns stored classes or scores in the type that the loss takes."""
        return values.astype(np.int64 if self.classes else np.float32)

    def stand_ins(self, rows: int) -> np.ndarray:
        """Returns labels for a batch whose loss doesn't matter."""
        if self.is_multi:
            return np.zeros((rows, len(self.classes)), np.float32)
        return self.typed(np.full(rows, self.mean))

    def names(self, are_given: np.ndarray) -> list[str]:
        """Returns the names of the classes that a mask holds."""
        return [self.classes[number] for number in np.flatnonzero(are_given)]

    def predicted(self, logits: np.ndarray) -> str:
        """Returns the classes' names, or the score with all the digits that fp32 holds, which an offset needs."""
        if self.is_multi:
            return self.joined(self.names(logits > self.cuts))
        return self.classes[logits.argmax()] if self.classes else str(np.float32(logits[0]))

    def joined(self, names: Sequence[str]) -> str:
        """Returns several labels as one cell, which can be read again."""
        return self._separator.join(names)

    @cached_property
    def _separator(self) -> str:
        return next((each for each in ",;" if not any(each in name for name in self.classes)), "|")

    def value(self, cell: str, place_of: PlaceFinder) -> float | tuple[int, ...] | None:
        """Returns a cell's score, its class's number or its classes' numbers, or None if it has no label."""
        if cell in self.unlabelled:
            return None
        if not self.classes:
            return _score(cell, place_of)
        numbers = self.numbers_in(cell)
        if numbers is None and may_mean_no_label(cell):
            return None
        if numbers is None:
            raise self._unknown(cell, place_of(cell))
        if self.is_multi:
            return numbers
        if len(numbers) > 1:
            raise InputError(
                f"{place_of(cell)} has several labels, {cell[:60]}, but the model gives a text one. "
                "Keep one, or train with --data.label-kind multi."
            )
        return numbers[0] if numbers else None

    @cached_property
    def numbers_in(self) -> Callable[[str], tuple[int, ...] | None]:
        """Gives the numbers of a cell's classes, in whichever layout it has, or None if it names any other."""
        return lru_cache(_CELLS_REMEMBERED)(self._numbers_in)

    def _numbers_in(self, cell: str) -> tuple[int, ...] | None:
        for items in self._readings(cell):
            places = positions_of_ones(items) if len(items) == len(self.classes) else None
            # More than two items of 0 and 1 must repeat one, which a list of classes doesn't.
            if places is not None and (self.has_vectors or (self.takes_ids and len(items) > 2)):
                return tuple(places)
            numbers = {self.number_of(item) for item in items}
            if None not in numbers:
                return tuple(sorted(number for number in numbers if number is not None))
        return None

    def _readings(self, cell: str) -> Iterator[list[str]]:
        """Yields each way of taking a cell apart, from the likeliest on."""
        is_pair_of_ids = (self.is_multi or self.has_vectors) and "," in cell and number_in(cell) is not None
        if not is_pair_of_ids:  # 4,0 would be the class 4.
            yield [cell]
        if (items := in_brackets(cell)) is not None:
            yield items
        elif not may_mean_no_label(cell):
            yield from (split(cell, each) for each in SEPARATORS if each in cell and split(cell, each))

    def number_of(self, name: str) -> int | None:
        """Returns the number of the class that has this name, or else a name like it, or else this id."""
        name = class_name(name)
        if (number := self._by_name.get(name, self._by_name.get(identity(name)))) is not None:
            return number
        return self._by_likeness.get(loosely(name))

    def is_id(self, name: str) -> bool:
        """Tells whether this gives a class by its number only."""
        number = self.number_of(name)
        return number is not None and loosely(class_name(name)) != loosely(self.classes[number])

    @cached_property
    def _by_name(self) -> dict[str, int]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return {identity(name): number for name, number in numbers.items()} | numbers

    @cached_property
    def _by_likeness(self) -> dict[str | float, int]:
        keys = list(map(loosely, self.classes))
        counts = Counter(keys)
        found = {key: number for number, key in enumerate(keys) if counts[key] == 1}
        if self.takes_ids and not any(isinstance(key, float) for key in keys):  # Beside 1 to 5 stars, 0 is no id.
            found |= {float(number): number for number in range(len(keys))}
        return found

    def _unknown(self, cell: str, place: str) -> InputError:
        label = cell
        if self.is_multi:
            items = max(self._readings(cell), key=lambda items: sum(self.number_of(x) is not None for x in items))
            label = next((item for item in in_brackets(cell) or items if self.number_of(item) is None), cell)
        return InputError(
            f"The label {label[:40]!r} in {place} is not one of the training data's classes ({shown(self.classes)})."
            f"{did_you_mean(label, self.classes)} Correct it, or remove its rows."
        )


def shown(names: Sequence[str]) -> str:
    """Returns the names, or the first of many, for a message."""
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (", ..." if len(names) > _MOST_NAMES_SHOWN else "")


def _score(cell: str, place_of: PlaceFinder) -> float | None:
    number = number_in(cell)
    if number is None and may_mean_no_label(cell):
        return None
    if number is None:
        raise InputError(
            f"The score {cell[:40]!r} in {place_of(cell)} is not a plain number. "
            "Correct or empty it, or pass --data.label-kind class."
        )
    if abs(number) > _LARGEST_SCORE:
        raise InputError(
            f"The score {cell[:40]!r} in {place_of(cell)} is beyond {_LARGEST_SCORE:g}, the largest that a model can "
            "give. If it marks a missing value, empty it."
        )
    return number
