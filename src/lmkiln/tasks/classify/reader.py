"""Reads the rows of tables as texts with labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.classify.columns import LabelledFile
from lmkiln.tasks.classify.label_columns import LabelChoice
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for


@dataclass(frozen=True)
class LabelledRecords(CorpusRecords):
    """Yields a record for each row: its text or pair of texts, and its label or list of labels as one cell."""

    label: LabelChoice | None  # Rows to predict for have no labels.
    trained_on: Sequence[str] = ()  # The text columns of the training data.

    @property
    def name(self) -> str:
        several = [self.first.labels] if self.first.has_lists else []  # Other tables keep the names that caches have.
        return name_for("labelled", self.corpus.name, self.label and self.label.asked, list(self.trained_on), *several)

    @cached_property
    def first(self) -> LabelledFile:
        return next(self.files())

    def files(self) -> Iterator[LabelledFile]:
        corpus = self.corpus
        choice = self.label
        for file in corpus.files:
            opened = LabelledFile(file, corpus.options, corpus.reporter, choice, self.trained_on)
            yield opened
            if choice and not choice.classes and len(opened.labels) > 1:
                choice = choice._replace(classes=opened.labels)

    def cells(self) -> Iterator[str]:
        """Yields each usable row's label."""
        return (record.label for record in self if record.label and not record.dropped)

    def place_of(self, label: str) -> str:
        """Returns the file and line of the first row with this label, for an error message."""
        return next(filter(None, (file.place_of(label) for file in self.files())), self.corpus.about)

    def __iter__(self) -> Iterator[Record]:
        return islice(self._all(), self.corpus.options.limit)

    def _all(self) -> Iterator[Record]:
        expected = self.trained_on
        for opened in self.files():
            file = opened.file
            expected = expected or opened.texts
            if len(opened.texts) != len(expected):
                kinds = {1: "single texts", 2: "pairs of texts"}
                raise InputError(
                    f"{file.name} holds {kinds[len(opened.texts)]} ({', '.join(opened.texts)}), but "
                    f"{kinds[len(expected)]} are needed, like {', '.join(expected)}. "
                    "Name the columns with --data.column."
                )
            for record in opened.records():
                texts = tuple(text[:MAX_TEXT_CHARACTERS] for text in record.texts)
                yield Record(texts, record.label, file.source, record.dropped)


def shown_records(corpus: Corpus) -> Iterator[dict[str, str | None] | str]:
    """Yields each record for `lmkiln records`, with its label as the cell has it, or why it is dropped."""
    for record in LabelledRecords(corpus, LabelChoice()):
        texts = dict(zip(("text", "text_pair"), record.texts, strict=False))
        yield record.dropped or {**texts, "label": record.label}
