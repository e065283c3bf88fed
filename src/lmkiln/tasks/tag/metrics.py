"""Scores predicted tags: by word, and by entity as seqeval does."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from lmkiln.scoring.findings import Cell, Section
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.tag.tags import entities_of, in_bio

_Window = tuple[Sequence[str], Sequence[str]]  # The right tags, and the predicted ones.


class TagScores:
    """Counts what is right, a window at a time. An entity may cross windows, so a text's are joined first."""

    def __init__(self, marks_entities: bool) -> None:
        self._marks_entities = marks_entities
        self._words = 0
        self._right_words = 0
        # Entities by their type, or else words by their tag.
        self._wanted = Counter[str]()
        self._found = Counter[str]()
        self._right = Counter[str]()
        # By text and by the window's number. Copies of a text have the same name, so there may be several of each.
        self._waiting: dict[str, dict[int, list[_Window]]] = defaultdict(lambda: defaultdict(list))

    def add(self, text: str, number: int, count: int, right: Sequence[str], predicted: Sequence[str]) -> None:
        """Takes one of the `count` windows of the text with this name. They may come in any order."""
        waiting = self._waiting[text]
        waiting[number].append((right, predicted))
        if len(waiting) < count:
            return
        self._count([waiting[each].pop() for each in range(count)])
        for each in [each for each, copies in waiting.items() if not copies]:
            del waiting[each]
        if not waiting:
            del self._waiting[text]

    def _count(self, windows: Sequence[_Window]) -> None:
        right = [tag for tags, _ in windows for tag in tags]
        predicted = [tag for _, tags in windows for tag in tags]
        if self._marks_entities:
            wanted = list(entities_of(right))
            found = list(entities_of(predicted))
            self._wanted.update(entity.type for entity in wanted)
            self._found.update(entity.type for entity in found)
            self._right.update(entity.type for entity in set(wanted) & set(found))
            # So that the accuracy doesn't depend on the scheme of the data or of the model.
            right = in_bio(wanted, len(right))
            predicted = in_bio(found, len(right))
        else:
            self._wanted.update(right)
            self._found.update(predicted)
            self._right.update(tag for tag, other in zip(right, predicted, strict=True) if tag == other)
        self._words += len(right)
        self._right_words += sum(map(str.__eq__, right, predicted))

    def finish(self) -> Metrics:
        """Returns the metrics. A validation's sample may hold only some of a text's windows, which count singly."""
        while self._waiting:
            _, waiting = self._waiting.popitem()
            for copies in waiting.values():
                for window in copies:
                    self._count([window])
        metrics = {"accuracy": self._right_words / max(1, self._words), "words": self._words}
        if not self._marks_entities:
            return metrics
        return _scores(self._right.total(), self._found.total(), self._wanted.total()) | metrics

    def by_type(self) -> Section:
        """Returns the scores of each type of entity, or of each class of words. It follows `finish`."""
        kinds = sorted(self._wanted | self._found)
        rows: list[list[Cell]] = [
            [kind, *_scores(self._right[kind], self._found[kind], self._wanted[kind]).values()] for kind in kinds
        ]
        counted = "entities" if self._marks_entities else "words"
        return Section(title="By type", columns=["type", "f1", "precision", "recall", counted], rows=rows)


def _scores(right: int, found: int, wanted: int) -> Metrics:
    return {
        "f1": 2 * right / max(1, found + wanted),
        "precision": right / max(1, found),
        "recall": right / max(1, wanted),
        "entities": wanted,
    }
