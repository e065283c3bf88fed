"""Whole numbered lines, for the formats that put a row on a line."""

from collections.abc import Iterable, Iterator, Sequence

from lmkiln.config.limits import MAX_ROW_CHARACTERS
from lmkiln.data.reading.blocks import MARK_LENGTH, Block
from lmkiln.data.reading.types import Cursor

# The text (None if it is over the limit), the line's number, and the cursor after it.
Line = tuple[str | None, int, Cursor]

_PAST_THE_LIMIT = -1


def whole_lines(blocks: Iterable[Block], start: Sequence[int] | None = None) -> Iterator[Line]:
    """Yields the lines after the cursor `start`.

    One that is too long is reported as soon as it passes the limit, and only then skipped.
    """
    done = start[MARK_LENGTH] if start else 0
    skipping = done == _PAST_THE_LIMIT
    parts: list[str] = []
    size = 0
    for text, mark, _ in blocks:
        lines = text.split("\n")
        unfinished = lines.pop()
        if skipping:
            skipping = not lines
            done = 1
        elif not lines:
            parts.append(unfinished)
            size += len(unfinished)
            if size > MAX_ROW_CHARACTERS:
                parts = []
                size = 0
                skipping = True
                yield None, mark.line, (*mark, _PAST_THE_LIMIT)
        elif parts:
            first = "".join([*parts, lines[0]])
            parts = []
            size = 0
            done = 1
            yield first if len(first) <= MAX_ROW_CHARACTERS else None, mark.line, (*mark, 1)
        for index, line in enumerate(lines[done:], done):
            # Files that were joined end to end keep their byte-order marks.
            yield line.removeprefix("\ufeff"), mark.line + index, (*mark, index + 1)
        done = 0
