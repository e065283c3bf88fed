"""Rows of CSV and TSV. A cursor is a line's cursor and what is known about the file's quotes."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain, dropwhile

from lmkiln.config.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, MAX_ROW_LINES
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import DAMAGE, read_blocks
from lmkiln.data.reading.headers import Layout, find_layout
from lmkiln.data.reading.lines import Line, whole_lines
from lmkiln.data.reading.sizes import TOO_WIDE, first_excess_cell
from lmkiln.data.reading.types import BLANKS, TOO_LONG, Row, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 1 << 20
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)(?:"(?![^\t\n])|\Z)')


class _Quotes(IntEnum):
    """Says what is known of a file's double quotes. In TSV they may be plain text."""

    UNSEEN = 0
    ENCLOSE_CELLS = 1
    ARE_TEXT = 2


class _Unclosed(Exception):
    """Says why a row that spans lines is given up."""


def csv_rows(file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None) -> Iterator[Row]:
    """Yields the file's rows after the cursor `start`. The layout always comes from the file's first lines."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    lines = whole_lines(read_blocks(file, options, reporter, None))
    head = _sample(lines)
    layout = find_layout([text or "" for text, _, _ in head], file.format, options.column)
    if layout is None:
        layout = Layout(delimiter=",", names=["1"], header=[], title_lines=0, body_line=1, doubtful=False)
    elif len(layout.names) > MAX_COLUMNS:
        raise InputError(f"{file.name}: {TOO_WIDE}.\nIf it is not a table, give --data.format text.")
    else:
        _explain(layout, file.name, reporter)
    if start:
        lines = whole_lines(read_blocks(file, options, reporter, start), start)
        return _Parser(lines, layout, _Quotes(start[-1])).rows()
    body_line = layout.body_line
    quoted_header = any('"' in (text or "") for text, _, _ in head[layout.title_lines : body_line - 1])
    undecided = layout.delimiter == "\t" and file.format == "tsv" and not quoted_header
    body = dropwhile(lambda line: line[1] < body_line, chain(head, lines))
    return _Parser(body, layout, _Quotes.UNSEEN if undecided else _Quotes.ENCLOSE_CELLS).rows()


def _sample(lines: Iterator[Line]) -> list[Line]:
    """Takes and returns the next lines, as many as a guess about the file is based on."""
    sample = []
    size = 0
    for line in lines:
        sample.append(line)
        size += MAX_ROW_CHARACTERS if line[0] is None else len(line[0])
        if len(sample) >= _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
            break
    return sample


def _explain(layout: Layout, name: str, reporter: Reporter) -> None:
    """Tells the user what was assumed about the header."""
    if layout.title_lines:
        reporter.notice(f"{name}: the header is on line {layout.title_lines + 1}; what is above it is not read.")
    if not layout.header:
        reporter.notice(
            f"{name} seems to have no header, so its first row is read as data. "
            "If it has one, name the text column with --data.column."
        )
    elif layout.doubtful:
        reporter.notice(
            f"{name}: line {layout.body_line - 1} is taken as the header. "
            "If it is data, give the text column's number with --data.column."
        )


class _Parser:
    """Splits lines into rows. Only a line that has a quote goes through the slower `csv` module."""

    def __init__(self, lines: Iterator[Line], layout: Layout, quotes: _Quotes) -> None:
        self._lines = lines
        self._layout = layout
        self._quotes = quotes
        self._given_back: deque[Line] = deque()
        self._spaced = layout.spaced
        self._last_swallowed = 0  # The line at which the latest open quote was given up, and why.
        self._last_damage = ""

    def rows(self) -> Iterator[Row]:
        names = self._layout.names
        header = self._layout.header
        for line in self._unread():
            text, number, cursor = line
            cells: list[str] = []
            damage = None
            if text is None:
                damage = TOO_LONG
            elif '"' in text and self._quotes_enclose(line):
                cells, last_line, damage = self._read_quoted(line)
                _, _, cursor = last_line
            elif len(text) >= MAX_COLUMNS and first_excess_cell(text, self._layout.delimiter, quoted=False):
                damage = TOO_WIDE
            else:
                cells = text.rstrip("\r").split(self._layout.delimiter)
                if self._spaced:
                    cells = [cell.lstrip(" ") for cell in cells]
            cursor = (*cursor, int(self._quotes))
            joined = "".join(cells)
            if damage or DAMAGE in joined:
                yield Row({}, number, cursor, damage or "a byte is damaged")
            elif not joined.strip(BLANKS):
                yield Row({}, number, cursor)
            elif len(cells) != len(names) and (damage := self._misfit(cells)):
                yield Row({}, number, cursor, damage)
            # Exports that were joined end to end repeat their header.
            elif cells != header or len(header) == 1:
                yield Row(dict(zip(names, cells, strict=False)), number, cursor)

    def _unread(self) -> Iterator[Line]:
        """Yields the next lines, starting with any that were read ahead and given back."""
        while True:
            if self._given_back:
                yield self._given_back.popleft()
            elif line := next(self._lines, None):
                yield line
            else:
                return

    def _misfit(self, cells: list[str]) -> str | None:
        """Returns why a row of another width is damaged, or None if the difference is only delimiters at the end."""
        names = self._layout.names
        header = self._layout.header
        if len(cells) < len(names):
            missing_are_unnamed = not "".join(header[len(cells) :]).strip()
            if header and missing_are_unnamed:
                return None
        elif not "".join(cells[len(names) :]).strip():
            return None
        advice = "a cell that holds a delimiter or a line break needs quotes"
        if self._quotes == _Quotes.ARE_TEXT:
            advice = "quotes were taken as plain text; with --data.format csv they enclose cells"
        noun = "cell" if len(cells) == 1 else "cells"
        return f"the row has {len(cells)} {noun} instead of {len(names)} ({advice})"

    def _read_quoted(self, first: Line) -> tuple[list[str], Line, str | None]:
        """Returns the cells of a row that may span lines, its last line, and any damage."""
        taken: list[Line] = []

        def texts() -> Iterator[str]:
            size = 0
            for line in chain([first], self._unread()):
                taken.append(line)
                text, number, _ = line
                size += len(text or "") + 1
                if text is None or size > MAX_ROW_CHARACTERS:
                    raise _Unclosed(f"a quote is not closed, or {TOO_LONG}")
                if len(taken) > MAX_ROW_LINES:
                    raise _Unclosed(f"a quote is not closed within the limit of {MAX_ROW_LINES:,} lines")
                if len(text) >= MAX_COLUMNS:
                    reopened = text if line is first else '"' + text  # A further line starts inside quotes.
                    if first_excess_cell(reopened, self._layout.delimiter, quoted=True):
                        raise _Unclosed(TOO_WIDE)
                # An earlier quote was open here too and came to no good end, so this one needn't be followed.
                if line is not first and number <= self._last_swallowed:
                    raise _Unclosed(self._last_damage)
                yield text + "\n"

        reader = csv.reader(texts(), delimiter=self._layout.delimiter, skipinitialspace=self._spaced, strict=True)
        try:
            return next(reader), taken[-1], None
        except _Unclosed as error:
            damage = str(error)
        except csv.Error as error:
            damage = "a quote is not closed, or text follows the closing quote"
            if "new-line" in str(error):
                damage = "a carriage return stands outside quotes"
        if taken[-1][1] > self._last_swallowed:
            self._last_swallowed = taken[-1][1]
            self._last_damage = damage
        # The lines that an open quote swallowed may be good rows.
        self._given_back.extendleft(reversed(taken[1:]))
        return [], first, damage

    def _quotes_enclose(self, line: Line) -> bool:
        """Tells whether quotes enclose cells in this file. The lines from its first quote on decide that."""
        if self._quotes == _Quotes.UNSEEN:
            ahead = _sample(self._unread())
            self._given_back.extendleft(reversed(ahead))
            texts = [text or "" for text, _, _ in (line, *ahead)]
            written = _is_from_csv_writer(texts, len(self._layout.names))
            self._quotes = _Quotes.ENCLOSE_CELLS if written else _Quotes.ARE_TEXT
        return self._quotes == _Quotes.ENCLOSE_CELLS


def _is_from_csv_writer(lines: list[str], width: int) -> bool:
    """Tells whether a CSV writer wrote these lines: one leaves no quote outside a quoted cell, and has a reason to
    quote.
    """
    text = "\n".join(lines)
    outside = _QUOTED_CELL.sub("", text)
    quoted = [match[1] for match in _QUOTED_CELL.finditer(text) if match.end(1) < match.end()]
    if '"' in outside or not quoted:
        return False
    if any('""' in cell or not cell for cell in quoted):
        return True
    if any("\n" in cell or "\t" in cell for cell in quoted):
        # If each line is a whole row anyway, two unrelated quotes have met by chance.
        return width == 1 or any(line.count("\t") + 1 != width for line in lines if line.strip())
    # Excel also quotes the cells that hold a comma.
    return all("," in cell for cell in quoted) and "," not in outside
