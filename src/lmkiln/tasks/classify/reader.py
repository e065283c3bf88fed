"""Reads the rows of tables as texts with labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading import Record
from lmkiln.tasks.classify.columns import place_of_label, read_labelled
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for


@dataclass(frozen=True)
class LabelledRecords(CorpusRecords):
    """Yields a record for each row: its text or pair of texts, and its label."""

    label: str | None  # The labels' column, if the user named it.
    labelled: bool = True  # Rows to predict for have no labels.
    trained_on: Sequence[str] = ()  # The text columns of the training data.

    @property
    def name(self) -> str:
        return name_for("labelled", self.corpus.name, self.label, list(self.trained_on))

    def columns(self) -> tuple[tuple[str, ...], str | None]:
        """Returns the names of the first file's text columns, and of its labels' column."""
        return self._open(0)[0]

    def place_of(self, label: str) -> str:
        """Returns the file and line of the first row with this label, for an error message."""
        corpus = self.corpus
        for number, file in enumerate(corpus.files):
            (_, column), _ = self._open(number)
            if column and (place := place_of_label(file, corpus.options, corpus.reporter, column, label)):
                return place
        return corpus.about

    def _open(self, number: int) -> tuple[tuple[tuple[str, ...], str | None], Iterator[Record]]:
        """Returns the columns and the records of the file with this number."""
        corpus = self.corpus
        arguments = (corpus.files[number], corpus.options, corpus.reporter, self.label)
        return read_labelled(*arguments, labelled=self.labelled, trained_on=self.trained_on)

    def __iter__(self) -> Iterator[Record]:
        return islice(self._all(), self.corpus.options.limit)

    def _all(self) -> Iterator[Record]:
        expected = self.trained_on
        for number, file in enumerate(self.corpus.files):
            (texts, _), records = self._open(number)
            expected = expected or texts
            if len(texts) != len(expected):
                kinds = {1: "single texts", 2: "pairs of texts"}
                raise InputError(
                    f"{file.name} holds {kinds[len(texts)]} ({', '.join(texts)}), but {kinds[len(expected)]} are "
                    f"needed, like {', '.join(expected)}. Name the columns with --data.column."
                )
            for record in records:
                texts = tuple(text[:MAX_TEXT_CHARACTERS] for text in record.texts)
                yield Record(texts, record.label, file.source, record.dropped)
