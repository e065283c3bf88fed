"""Rows of any table, and the records in their text column.

A piece's cursor is how much of a row's text has been read, then the cursor of the row before that one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import TEXT_NAMES, choose_column, matching
from lmkiln.data.reading.csv_rows import csv_rows
from lmkiln.data.reading.parquet import parquet_rows
from lmkiln.data.reading.types import BLANKS, PIECE_CHARACTERS, Cursor, Piece, Row, SourceFile, damage_error
from lmkiln.data.reading.unused_fields import UnusedFields
from lmkiln.data.reading.wrapped_json import unwrapped_rows
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 22


class Unusable(Exception):
    """Says why a row's text can't be used."""


def read_rows(
    file: SourceFile,
    options: ReadOptions,
    reporter: Reporter,
    start: Sequence[int] | None = None,
    columns: list[str] | None = None,
) -> Iterator[Row]:
    """Yields every row, damaged ones included. `columns` lets a format that can do so leave the others unread."""
    if file.format == "parquet":
        return parquet_rows(file, reporter, start, columns)
    if file.format in ("csv", "tsv"):
        return csv_rows(file, options, reporter, start)
    return unwrapped_rows(file, options, reporter, start)


def read_columns(
    file: SourceFile, options: ReadOptions, reporter: Reporter, columns: list[str], start: Sequence[int] | None = None
) -> Iterator[Row]:
    """Yields every row for a task that uses only these columns, and names the others that hold text."""
    unused = UnusedFields(columns, reporter)
    if file.format == "parquet":
        yield from parquet_rows(file, reporter, start, columns, see_others=None if start else unused.see)
        return
    for row in read_rows(file, options, reporter, start, columns):
        unused.see(row.fields)
        yield row


def table_pieces(
    file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None
) -> Iterator[Piece]:
    """Yields the text column's records after the cursor `start`."""
    column = _text_column(file, options, reporter)
    done = start[0] if start else 0
    previous = tuple(start[1:]) if start else ()
    for row in read_columns(file, options, reporter, [column], previous):
        try:
            text = text_of(row, column)
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            yield Piece("", True, (0, *row.cursor), "damaged")
        else:
            if not text.strip(BLANKS):
                yield Piece("", True, (0, *row.cursor), "empty")
            elif len(text) <= PIECE_CHARACTERS:
                yield Piece(text, True, (0, *row.cursor))
            else:
                yield from _cut(text, done, previous, row.cursor)
        done = 0
        previous = row.cursor


def place_of(file: SourceFile, row: Row) -> str:
    """Returns the file's name and the row's place in it, for messages."""
    unit = "row" if file.format == "parquet" else "line"
    return f"{file.name}, {unit} {row.line}"


def refusal(file: SourceFile, row: Row, cause: str) -> InputError:
    """Returns the error for a damaged row."""
    return damage_error(place_of(file, row), cause)


def _text_column(file: SourceFile, options: ReadOptions, reporter: Reporter) -> str:
    """Returns the text's column.

    It is always chosen from the first rows, so that it doesn't depend on where reading starts.
    """
    wanted = options.column or TEXT_NAMES[0]
    sample: list[Row] = []
    size = 0
    for row in read_rows(file, options, reporter):
        if row.damage and not options.skip_damaged:
            raise refusal(file, row, row.damage)
        if row.fields:
            sample.append(row)
            if wanted in row.fields:
                return wanted
            size += len(str(row.fields))
            if len(sample) >= _SAMPLE_ROWS or size >= _SAMPLE_CHARACTERS:
                break
    return choose_column(file.name, sample, options.column, reporter) if sample else wanted


def text_of(row: Row, column: str) -> str:
    """Returns the text in a row's column, with "" for a missing value. Raises Unusable."""
    if row.damage:
        raise Unusable(row.damage)
    value: Any = row.fields.get(column)
    if value is None and row.fields and column not in row.fields:
        alike = matching(column, row.fields)
        if len(alike) != 1:
            raise Unusable(f"the record has no field {column!r} (--data.column chooses another)")
        value = row.fields[alike[0]]
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # JSON can spell half a surrogate pair, which no tokenizer accepts
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise Unusable(f"{column!r} is not valid Unicode") from None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    raise Unusable(f"{column!r} holds {str(value)[:40]}, which is not text (--data.column chooses another)")


def _cut(text: str, done: int, before: Cursor, after: Cursor) -> Iterator[Piece]:
    """Yields a long text from `done` on, in pieces that end at a line end or else a space where there is one."""
    while len(text) - done > PIECE_CHARACTERS:
        limit = done + PIECE_CHARACTERS
        end = text.rfind("\n", done, limit) + 1
        if not end:
            space = text.rfind(" ", done + 1, limit)
            end = space if space > 0 else limit
        yield Piece(text[done:end], False, (end, *before))
        done = end
    yield Piece(text[done:], True, (0, *after))
