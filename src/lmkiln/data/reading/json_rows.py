"""Rows of JSON: one on each line, in one array, or one after another over any number of lines."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any

from lmkiln.config.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import DAMAGE, MARK_LENGTH, Block, Mark, read_blocks
from lmkiln.data.reading.lines import whole_lines
from lmkiln.data.reading.sizes import TOO_MANY_VALUES, has_too_many_values
from lmkiln.data.reading.types import BLANKS, TOO_LONG, Cursor, Row, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_DECODER = json.JSONDecoder(strict=False)  # allows a raw tab in a string
_NOT_BLANK = re.compile(f"[^{BLANKS}\ufeff]")
_OBJECT_ON_A_LINE = re.compile(r"^\{.*\}[ \t]*$", re.MULTILINE)
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
_CUT_SHORT = "the JSON is cut short"
_LONGEST_TOKEN = 16  # an error this near the end of the text so far may be a token that was cut in two


class _Place(IntEnum):
    """Says where the parser stands in relation to a top-level array."""

    OUTSIDE = 0
    AFTER_ITEM = 1
    AFTER_COMMA = 2
    ABANDONED = 3


def json_rows(file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None) -> Iterator[Row]:
    """Yields the file's rows after the cursor `start`, whose length shows which of the two parsers made it."""
    blocks = read_blocks(file, options, reporter, start)
    if start:
        by_line = len(start) == MARK_LENGTH + 1
    elif first := next(blocks, None):
        by_line = _is_json_lines(first.text, file.format)
        blocks = chain([first], blocks)
    else:
        return iter(())
    return _line_rows(blocks, start) if by_line else _ValueStream(file.name, blocks, start).rows()


def _is_json_lines(head: str, format: str) -> bool:
    """Tells from a file's first two lines whether each line is one value."""
    first, _, rest = head.lstrip(BLANKS).partition("\n")
    second = rest.lstrip(BLANKS).partition("\n")[0]
    if first.startswith("["):
        return first.rstrip().endswith("]") and second.startswith("[")
    if _OBJECT_ON_A_LINE.match(first) or _OBJECT_ON_A_LINE.match(second):
        return True
    return format == "jsonl" and first.strip() != "{"


def _line_rows(blocks: Iterator[Block], start: Sequence[int] | None) -> Iterator[Row]:
    """Yields a row for each line of JSON Lines."""
    for text, line, cursor in whole_lines(blocks, start):
        if text is None:
            yield Row({}, line, cursor, TOO_LONG)
        elif not (stripped := text.strip(BLANKS)):
            yield Row({}, line, cursor)
        elif has_too_many_values(stripped):
            yield Row({}, line, cursor, TOO_MANY_VALUES)
        else:
            try:
                value, end = _DECODER.raw_decode(stripped)
                if end < len(stripped):
                    raise json.JSONDecodeError("Extra data", stripped, end)
            except (ValueError, RecursionError) as error:
                yield Row({}, line, cursor, _cause(error))
            else:
                yield _row(value, stripped, line, cursor)


def _cause(error: Exception) -> str:
    """Returns a parser's error in words for the user."""
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        problem = re.sub("( starting)? at$", "", error.msg)
        return f"the JSON is not valid ({problem} at {repr(near) if near else 'the end of the line'})"
    return "the JSON holds a number with too many digits"


def _row(value: Any, source: str, line: int, cursor: Cursor) -> Row:
    """Returns the row for a value that was parsed from the text `source`."""
    if DAMAGE in source:
        return Row({}, line, cursor, "a byte is damaged")
    if len(source) > 2 * MAX_NESTING and _is_too_deep(value):
        return Row({}, line, cursor, _TOO_DEEP)
    if isinstance(value, dict):
        return Row(value, line, cursor)
    if isinstance(value, str) or value is None:
        return Row({"text": value}, line, cursor)
    return Row({}, line, cursor, "the record is neither a JSON object nor a string")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


class _ValueStream:
    """Parses values that ignore line ends. A cursor is a Mark, an index into its block, and a _Place."""

    def __init__(self, name: str, blocks: Iterator[Block], start: Sequence[int] | None) -> None:
        self._name = name
        self._blocks = blocks
        self._text = ""
        self._index = 0
        self._line = start[1] if start else 1
        self._starts: deque[tuple[int, Mark]] = deque()  # where in the text each block starts
        self._place = _Place(start[-1]) if start else _Place.OUTSIDE
        self._extend()
        self._advance(start[MARK_LENGTH] if start else 0)

    def rows(self) -> Iterator[Row]:
        while self._place != _Place.ABANDONED:
            character = self._peek()
            if self._place == _Place.OUTSIDE and not character:
                return
            if not character:
                yield self._cut_short(self._line - 1)
            elif character == DAMAGE and self._index == len(self._text) - 2 and not self._extend():
                yield self._cut_short(self._line)  # the mark that ends a broken archive
            elif self._place == _Place.OUTSIDE and character == "[":
                self._step(_Place.AFTER_COMMA)
            elif self._place != _Place.OUTSIDE and character == "]":
                self._step(_Place.OUTSIDE)
            elif self._place != _Place.AFTER_ITEM:
                yield self._read_value()
            elif character == ",":
                self._step(_Place.AFTER_COMMA)
            else:
                raise self._lost(self._line, "the JSON is not valid (a comma or ] is missing)")

    def _read_value(self) -> Row:
        """Parses the next value, reading further blocks for as long as it seems unfinished."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._index)
                break
            except json.JSONDecodeError as error:
                if "Unterminated" not in error.msg and error.pos < len(self._text) - _LONGEST_TOKEN:
                    raise self._lost(self._line_at(error.pos), _cause(error)) from None
                if len(self._text) - self._index > MAX_ROW_CHARACTERS:
                    raise self._lost(self._line, TOO_LONG) from None
                if has_too_many_values(self._text[self._index :]):
                    raise self._lost(self._line, TOO_MANY_VALUES) from None
                error_line = self._line_at(error.pos)
                if self._extend():
                    continue
                # An error just before an array's closing bracket isn't a cut.
                if error.doc[error.pos :].rstrip(BLANKS).endswith("]"):
                    raise self._lost(error_line, _cause(error)) from None
                return self._cut_short(self._line)
            except (ValueError, RecursionError) as error:
                raise self._lost(self._line, _cause(error)) from None
        line = self._line
        source = self._text[self._index : end]
        if len(source) > MAX_ROW_CHARACTERS:
            raise self._lost(line, TOO_LONG)
        if has_too_many_values(source):
            raise self._lost(line, TOO_MANY_VALUES)
        self._advance(end)
        if self._place != _Place.OUTSIDE:
            self._place = _Place.AFTER_ITEM
        return _row(value, source, line, self._cursor())

    def _peek(self) -> str:
        """Returns the next character that isn't blank, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._index)):
            self._advance(len(self._text))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def _extend(self) -> bool:
        """Doubles the unread text, so that a long value is parsed only a few times.

        Tells whether there was any more.
        """
        parts = [self._text[self._index :]]
        unread = len(parts[0])
        size = unread
        self._starts = deque((start - self._index, mark) for start, mark in self._starts)
        for text, mark, _ in self._blocks:
            self._starts.append((size, mark))
            parts.append(text)
            size += len(text)
            if size > min(2 * unread, MAX_ROW_CHARACTERS):
                break
        self._text = "".join(parts)
        self._index = 0
        return size > unread

    def _step(self, place: _Place) -> None:
        """Moves past a bracket or comma."""
        self._place = place
        self._index += 1

    def _advance(self, index: int) -> None:
        """Moves to this index of the text, and forgets the blocks before it."""
        self._line = self._line_at(index)
        self._index = index
        while len(self._starts) > 1 and self._starts[1][0] < index:
            self._starts.popleft()

    def _line_at(self, index: int) -> int:
        return self._line + self._text.count("\n", self._index, index)

    def _cursor(self) -> Cursor:
        start, mark = self._starts[0]
        return (*mark, self._index - start, int(self._place))

    def _cut_short(self, line: int) -> Row:
        """Gives up on the rest of the file, and returns the damaged row that says so."""
        self._advance(len(self._text))
        self._place = _Place.ABANDONED
        return Row({}, line, self._cursor(), _CUT_SHORT)

    def _lost(self, line: int, cause: str) -> InputError:
        """Returns the error for damage after which the next record can't be found."""
        return InputError(
            f"{self._name}, line {line}: {cause}.\n"
            "Repair the file: --data.skip-damaged can't find the next record unless each is on a line of its "
            "own (--data.format jsonl). --data.format text reads it as plain text."
        )
