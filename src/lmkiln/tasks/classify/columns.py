"""Rows of a table as a classifier's examples: which one or two columns hold the text, and which the label."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import is_prose, matching
from lmkiln.data.reading.rows import Unusable, place_of, read_rows, refusal, text_of
from lmkiln.data.reading.table import Table, open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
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
_SURE_LABELS = ("label", "labels", "gold_label")  # One of these wins over any other usual name.
_USUAL_LABELS = (*_SURE_LABELS, "class", "is_duplicate", "quality", "score", "sentiment", "target")


class Columns(NamedTuple):
    """Names the columns that hold an example's one or two texts, and its label."""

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
    """Returns the columns that were chosen, and the file's records.

    `trained_on` holds the text columns that a model was trained with, which are preferred where present.
    """
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} is not a table, so it has no labels. "
            "Give CSV, TSV, JSON Lines or Parquet; if it is one of those, say which with --data.format."
        )
    asked = options.column
    table, options = open_table(file, options, reporter)
    label_column = table.named(label, "--data.label") if label else None
    texts = _text_columns(table, asked, trained_on, label_column, reporter)
    if labelled and not label_column:
        label_column = _label_column(table, texts, reporter)
    columns = Columns(texts, label_column)
    return columns, _records(file, options, reporter, columns)


def place_of_label(file: SourceFile, options: ReadOptions, reporter: Reporter, column: str, label: str) -> str | None:
    """Returns where the file first has this label. It is read again, so this is for error messages."""
    _, options = open_table(file, options, reporter)
    for row in read_rows(file, options, reporter, None, [column]):
        with suppress(Unusable):
            if _label_of(row, column) == label:
                return place_of(file, row)
    return None


def _text_columns(
    table: Table, asked: str | None, trained_on: Sequence[str], label: str | None, reporter: Reporter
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
    others = [name for name in table.names if name != label and not matching(name, _USUAL_LABELS)]
    prose = [name for name in others if is_prose([row.fields.get(name) for row in table.sample])] or others
    if len(prose) != 1:
        raise table.unclear("no one column plainly holds the text.", fix)
    reporter.notice(f"The text is read from the column {prose[0]!r}. --data.column chooses another.")
    return (prose[0],)


def _label_column(table: Table, texts: Sequence[str], reporter: Reporter) -> str:
    """Returns the column with a label's usual name, or else the only other one that could hold labels."""
    others = [name for name in table.names if name not in texts]
    usual = [name for wanted in _USUAL_LABELS for name in matching(wanted, others)]
    if len(usual) == 1 or (usual and matching(usual[0], _SURE_LABELS)):
        return usual[0]
    if usual:
        candidates = usual
    elif len(others) == 1:
        candidates = others
    else:
        candidates = [name for name in others if _has_classes(table, name)]
    if len(candidates) != 1 or matching(candidates[0], ("id", "idx", "index")):
        raise table.unclear("no one column plainly holds the label.", "Name it with --data.label.")
    reporter.notice(f"The label is read from the column {candidates[0]!r}. --data.label chooses another.")
    return candidates[0]


def _has_classes(table: Table, name: str) -> bool:
    """Tells whether a column is always filled, with a few values that repeat."""
    values = [str(row.fields.get(name, "")).strip() for row in table.sample]
    return all(values) and 1 < len(set(values)) <= len(values) / 2


def _records(file: SourceFile, options: ReadOptions, reporter: Reporter, columns: Columns) -> Iterator[Record]:
    wanted = list(columns.texts)
    if columns.label:
        wanted.append(columns.label)
    for row in read_rows(file, options, reporter, None, wanted):
        try:
            texts = tuple(text_of(row, column) for column in columns.texts)
            label = _label_of(row, columns.label) if columns.label else None
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            yield Record((), dropped="damaged")
        else:
            dropped = None
            if not all(text.strip(BLANKS) for text in texts):
                dropped = "empty"
            elif label == "":
                dropped = "unlabelled"
            yield Record(texts, label, dropped=dropped)


def _label_of(row: Row, column: str) -> str:
    """Returns a row's label as text, with "" for a missing one."""
    name = column
    if column not in row.fields and (alike := matching(column, row.fields)):
        name = alike[0]
    value = row.fields.get(name)
    if isinstance(value, dict | list):
        raise Unusable(f"{column!r} holds {str(value)[:40]}, but a label is one class or one number")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
