"""Rows of a table as a classifier's examples: which one or two columns hold the text, and which the label."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import is_prose, matching
from lmkiln.data.reading.rows import Unusable, place_of, read_columns, read_rows, refusal, text_of
from lmkiln.data.reading.table import Table, open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.tasks.classify.label_columns import USUAL_LABELS, LabelChoice, asked_columns, found_columns, label_of
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

# The names that GLUE and common Hub data sets use. Earlier ones are preferred.
_USUAL_TEXTS = (
    ("sentence1", "sentence2"),
    ("#1 String", "#2 String"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text",),
    ("sentence",),
)


class LabelledFile:
    """Opens a table, and chooses the columns of its `texts` and, given a `choice`, of its `labels`.

    `trained_on` holds the text columns that a model was trained with, which are preferred where present.
    """

    def __init__(
        self,
        file: SourceFile,
        options: ReadOptions,
        reporter: Reporter,
        choice: LabelChoice | None,
        trained_on: Sequence[str],
    ) -> None:
        if file.format == "text" or file.holds_tokens:
            raise InputError(
                f"{file.name} is not a table, so it has no labels. "
                "Give CSV, TSV, JSON Lines or Parquet; if it is one of those, say which with --data.format."
            )
        self.file = file
        self._reporter = reporter
        self._allows_several = bool(choice and choice.allows_several)
        table, self._options = open_table(file, options, reporter)
        self.labels = asked_columns(table, choice.asked if choice else None)
        self.texts = _text_columns(table, options.column, trained_on, self.labels, reporter)
        if choice and not self.labels:
            self.labels = found_columns(table, self.texts, choice, reporter)
        values = [row.fields.get(column) for row in table.sample for column in self.labels[:1]]
        are_nested = self._allows_several and any(isinstance(value, dict | list) for value in values)
        self.has_lists = len(self.labels) > 1 or are_nested

    def rows(self, columns: list[str] | None = None) -> Iterator[Row]:
        return read_rows(self.file, self._options, self._reporter, None, columns)

    def records(self) -> Iterator[Record]:
        """Yields a record for each of the `rows`."""
        columns = [*self.texts, *self.labels]
        # In a table to predict for, other columns are expected.
        rows = read_columns(self.file, self._options, self._reporter, columns) if self.labels else self.rows(columns)
        for row in rows:
            try:
                texts = tuple(text_of(row, column) for column in self.texts)
                label = label_of(row, self.labels, self._allows_several) if self.labels else None
            except Unusable as error:
                if not self._options.skip_damaged:
                    raise refusal(self.file, row, str(error)) from None
                yield Record((), dropped="damaged")
            else:
                dropped = None
                if not all(text.strip(BLANKS) for text in texts):
                    dropped = "empty"
                elif label == "":
                    dropped = "unlabelled"
                yield Record(texts, label, dropped=dropped)

    def place_of(self, label: str) -> str | None:
        """Returns where the file first has this label. It is read again, so this is for error messages."""
        for row in self.rows(list(self.labels)):
            with suppress(Unusable):
                if label_of(row, self.labels) == label:
                    return place_of(self.file, row)
        return None


def _text_columns(
    table: Table, asked: str | None, trained_on: Sequence[str], labels: Sequence[str], reporter: Reporter
) -> tuple[str, ...]:
    """Returns the columns that were asked for, or else those with usual names, or else the only one with prose."""
    fix = "Name the text's column with --data.column, or a pair's with --data.column FIRST,SECOND."
    if asked:
        parts = [asked] if matching(asked, table.names) else asked.split(",")
        if len(parts) > 2:
            raise table.unclear(f"--data.column names {len(parts)} columns.", fix)
        return tuple(table.named(part.strip(), "--data.column") for part in parts)
    for usual in (trained_on, *_USUAL_TEXTS):
        if usual and all(matching(name, table.names) for name in usual):
            return tuple(matching(name, table.names)[0] for name in usual)
    others = [name for name in table.names if name not in labels and not matching(name, USUAL_LABELS)]
    prose = [name for name in others if is_prose([row.fields.get(name) for row in table.sample])] or others
    if len(prose) != 1:
        raise table.unclear("no one column plainly holds the text.", fix)
    reporter.notice(f"The text is read from the column {prose[0]!r}. --data.column chooses another.")
    return (prose[0],)
