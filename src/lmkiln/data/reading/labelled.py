"""Rows of a table as examples: which one or two columns hold the text, and which the label."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import is_prose, listed, matching
from lmkiln.data.reading.tables import Unusable, read_rows, refusal, text_of
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter

_SAMPLE_ROWS = 200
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
_USUAL_LABELS = ("label", "labels", "gold_label", "class", "is_duplicate", "quality", "score", "sentiment", "target")


class Columns(NamedTuple):
    texts: tuple[str, ...]
    label: str | None


def read_labelled(
    file: SourceFile,
    options: ReadOptions,
    reporter: Reporter,
    label: str | None = None,
    *,
    labelled: bool = True,
    trained_on: Sequence[str] = (),
) -> tuple[Columns, Iterator[Record]]:
    """`trained_on` holds the text columns that a model was trained with, which are preferred where present."""
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} is not a table, so it has no labels. "
            "Give CSV, TSV, JSON Lines or Parquet; if it is one of those, say which with --data.format."
        )
    asked = options.column
    table, options = open_table(file, options, reporter)
    given = table.named(label, "--data.label") if label else None
    texts = table.texts(asked, trained_on, given)
    columns = Columns(texts, given or (table.label(texts) if labelled else None))
    return columns, _records(file, options, reporter, columns)


def place_of_label(file: SourceFile, options: ReadOptions, reporter: Reporter, column: str, label: str) -> str | None:
    """Where the file first has this label. It is read again, so this is for error messages."""
    _, options = open_table(file, options, reporter)
    for row in read_rows(file, options, reporter, None, [column]):
        with suppress(Unusable):
            if _label_of(row, column) == label:
                return f"{file.name}, {'row' if file.format == 'parquet' else 'line'} {row.line}"
    return None


def open_table(
    file: SourceFile, options: ReadOptions, reporter: Reporter, reshape: Callable[[Row], Row] = lambda row: row
) -> tuple["Table", ReadOptions]:
    """Also the options to read it with: its header is found by one column's name."""
    options = options.model_copy(update={"column": options.column.split(",")[0] if options.column else None})
    sample: list[Row] = []
    for row in islice((row for row in read_rows(file, options, reporter) if row.fields or row.damage), _SAMPLE_ROWS):
        if row.damage and not options.skip_damaged:
            raise refusal(file, row, row.damage)
        sample += [reshape(row)] if row.fields else []
    if not sample:
        raise InputError(f"{file.name} has no rows.")
    return Table(file.name, sample, reporter), options


class Table:
    def __init__(self, name: str, sample: list[Row], reporter: Reporter) -> None:
        self.name, self._sample, self._reporter = name, sample, reporter
        self.names = list(dict.fromkeys(column for row in sample for column in row.fields))

    def unclear(self, problem: str, fix: str) -> InputError:
        return InputError(f"{self.name}: {problem}\n{listed(self.names)}\n{fix}")

    def named(self, wanted: str, option: str) -> str:
        if found := matching(wanted, self.names):
            return found[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return self.names[int(wanted) - 1]
        problem = f"there is no column {wanted!r}.{did_you_mean(wanted, self.names)}"
        raise self.unclear(problem, f"Choose one with {option}.")

    def texts(self, asked: str | None, trained_on: Sequence[str], label: str | None) -> tuple[str, ...]:
        fix = "Name the text's column with --data.column, or a pair's with --data.column FIRST,SECOND."
        if asked:
            parts = [asked] if matching(asked, self.names) else asked.split(",")
            if len(parts) > 2:
                raise self.unclear(f"--data.column names {len(parts)} columns.", fix)
            return tuple(self.named(part.strip(), "--data.column") for part in parts)
        for usual in (trained_on, *_USUAL_TEXTS):
            if usual and all(matching(name, self.names) for name in usual):
                return tuple(matching(name, self.names)[0] for name in usual)
        others = [name for name in self.names if name != label and not matching(name, _USUAL_LABELS)]
        prose = [name for name in others if is_prose([row.fields.get(name) for row in self._sample])] or others
        if len(prose) != 1:
            raise self.unclear("no one column plainly holds the text.", fix)
        self._reporter.notice(f"The text is read from the column {prose[0]!r}. --data.column chooses another.")
        return (prose[0],)

    def label(self, texts: Sequence[str]) -> str:
        others = [name for name in self.names if name not in texts]
        usual = [name for wanted in _USUAL_LABELS for name in matching(wanted, others)]
        if len(usual) == 1 or (usual and matching(usual[0], _USUAL_LABELS[:3])):
            return usual[0]
        candidates = usual or (others if len(others) == 1 else [name for name in others if self._has_classes(name)])
        if len(candidates) != 1 or matching(candidates[0], ("id", "idx", "index")):
            raise self.unclear("no one column plainly holds the label.", "Name it with --data.label.")
        self._reporter.notice(f"The label is read from the column {candidates[0]!r}. --data.label chooses another.")
        return candidates[0]

    def _has_classes(self, name: str) -> bool:
        values = [str(row.fields.get(name, "")).strip() for row in self._sample]
        return all(values) and 1 < len(set(values)) <= len(values) / 2


def _records(file: SourceFile, options: ReadOptions, reporter: Reporter, columns: Columns) -> Iterator[Record]:
    wanted = [*columns.texts, *([columns.label] if columns.label else [])]
    for row in read_rows(file, options, reporter, None, wanted):
        try:
            texts = tuple(text_of(row, column) for column in columns.texts)
            label = _label_of(row, columns.label) if columns.label else None
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            yield Record((), dropped="damaged")
        else:
            is_empty = not all(text.strip(BLANKS) for text in texts)
            yield Record(texts, label, dropped="empty" if is_empty else "unlabelled" if label == "" else None)


def _label_of(row: Row, column: str) -> str:
    value = row.fields.get(next(iter(matching(column, row.fields)), column) if column not in row.fields else column)
    if isinstance(value, dict | list):
        raise Unusable(f"{column!r} holds {str(value)[:40]}, but a label is one class or one number")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
