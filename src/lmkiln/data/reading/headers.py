"""A CSV or TSV file's delimiter and header, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lmkiln.data.reading.columns import TEXT_NAMES, simplified
from lmkiln.data.reading.sizes import first_excess_cell

# These bound how much of a file the guess looks at.
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20
_LONGEST_NAME = 10_000
_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,:/ TZ-]*\d([eE][-+]?\d+)?[%Z]?")
_LABEL = re.compile(r"(\S+\s+){0,3}\S*[^\s.!?]")


class Layout(NamedTuple):
    """Describes how a delimited file is laid out."""

    delimiter: str
    names: list[str]
    header: list[str]  # the cells as written; empty if the file has no header
    title_lines: int  # lines above the table
    body_line: int  # the first line that can hold a row
    doubtful: bool  # the header could also be a row of data

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])


class _Sample(NamedTuple):
    """Holds one parsed row from the file's start, with the lines that it spans."""

    cells: list[str]
    first_line: int
    last_line: int


def find_layout(lines: Sequence[str], format: str, column: str | None) -> Layout | None:
    """Returns the layout that explains the lines best, or None if they are all blank."""
    wanted = {simplified(column)} if column else set(TEXT_NAMES)
    candidates = []
    delimiters = "\t,;|" if format == "tsv" else ",;\t|"  # Of two that score the same, the first wins.
    for delimiter in delimiters:
        quotings = (False, True) if delimiter == "\t" else (True,)
        for quoted in quotings:
            if rows := _parse(lines, delimiter, quoted):
                candidates.append(_candidate(rows, delimiter, wanted, by_number=(column or "").isdecimal()))
    if format == "tsv":
        candidates = [(score, layout) for score, layout in candidates if _can_be_named_tsv(layout)]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _can_be_named_tsv(layout: Layout) -> bool:
    """Tells whether a file called .tsv may have this layout.

    In a TSV file of one column, commas are only punctuation. So another delimiter needs a clear header.
    """
    return layout.delimiter == "\t" or (
        len(layout.header) > 1 and not (layout.doubtful and " " in "".join(layout.header))
    )


def _parse(lines: Sequence[str], delimiter: str, quoted: bool) -> list[_Sample]:
    """Returns the first rows that are not blank, as this delimiter and quoting split them."""
    # A line with too many cells keeps one more than is allowed, which is enough to refuse it by.
    reader = csv.reader(
        (line[: first_excess_cell(line, delimiter, quoted)].replace("\r", "") for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    rows: list[_Sample] = []
    line = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append(_Sample(cells, line + 1, reader.line_num))
        line = reader.line_num
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _candidate(
    rows: list[_Sample], delimiter: str, wanted: set[str], *, by_number: bool
) -> tuple[tuple[bool, bool, float, int], Layout]:
    """Returns a score, and the layout that the rows have with this delimiter.

    Scores compare in this order: a header names the text column; most rows have the same several cells; the share of
    rows that agree; the number of cells.
    """
    named = None if by_number else _named_header(rows, wanted)
    top = _first_full_row(rows) if named is None else named
    if named is None and _groups_columns([row.cells for row in rows[top:]]):
        top += 1
    cells = rows[top].cells
    below = [row.cells for row in rows[top + 1 :]]
    certain = named is not None or _heads_numbers(cells, below) or _has_text_name(cells, set(TEXT_NAMES))
    doubtful = not certain and not by_number and _looks_like_labels(cells, below)
    header = cells if certain or doubtful else []
    if not header:
        # With no header to vouch for them, the rows above can't be dismissed as a title.
        top = 0
    names = _names(header or [""] * len(cells))
    body_line = rows[top].last_line + 1 if header else 1
    title_lines = rows[top].first_line - 1 if top else 0
    layout = Layout(delimiter, names, header, title_lines, body_line, doubtful)
    agreement = sum(len(row) == len(cells) for row in below) / len(below) if below else 1.0
    return (named is not None, len(cells) > 1 and agreement > 0.5, agreement, len(cells)), layout


def _has_text_name(cells: list[str], wanted: set[str]) -> bool:
    return any(simplified(cell) in wanted for cell in cells if len(cell) <= _LONGEST_NAME)


def _named_header(rows: list[_Sample], wanted: set[str]) -> int | None:
    """Returns the index of the first row that names the text column, unless the name is one of a column's values."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if _has_text_name(row.cells, wanted):
            later = [other.cells for other in rows[index + 1 :] if other.cells != row.cells]
            is_value = (
                index > 0
                and any(_has_text_name(cells, wanted) for cells in later)
                and all(len(above.cells) == len(row.cells) for above in rows[:index])
                and _filled(rows[0].cells) > 1
            )
            return None if is_value else index
    return None


def _filled(cells: list[str]) -> int:
    """Counts the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _first_full_row(rows: list[_Sample]) -> int:
    """Returns the index of the first row below any title.

    A title has fewer cells than the table, or fills only the first.
    """
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    for index, (cells, _, _) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(cells) == width and (width == 1 or _filled(cells[1:])) and not cells[0].endswith(":"):
            return index
    return 0


def _groups_columns(rows: list[list[str]]) -> bool:
    """Tells whether the first row is only a caption over a second, which is the real header."""
    return (
        len(rows) > 2
        and len(rows[0]) == len(rows[1])
        and all(_looks_like_labels(row, rows[2:]) for row in rows[:2])
        and _heads_numbers(rows[1], rows[2:])
    )


def _is_number(cell: str) -> bool:
    return len(cell) < 40 and bool(_NUMBER_OR_DATE.fullmatch(cell.strip()))


def _column(rows: list[list[str]], index: int) -> list[str]:
    """Returns a column's cells that are not blank."""
    return [row[index] for row in rows if index < len(row) and row[index].strip()]


def _heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Tells whether a word stands above a column of numbers, in a row that has no numbers or sentences."""
    if any(map(_is_number, cells)) or any(cell.strip().endswith((".", "!")) and " " in cell for cell in cells):
        return False
    for index, cell in enumerate(cells):
        is_word = cell.strip().upper() not in ("", "NA", "N/A", "NAN", "NULL")
        if is_word and (values := _column(below, index)) and all(map(_is_number, values)):
            return True
    return False


def _looks_like_labels(cells: list[str], below: list[list[str]]) -> bool:
    """Tells whether the cells could be column names: each is a few words, and is not repeated below."""
    return all(
        len(cell) <= 60
        and _LABEL.fullmatch(cell.strip())
        and not _is_number(cell)
        and cell not in _column(below, index)
        for index, cell in enumerate(cells)
        if cell.strip()
    )


def _names(header: list[str]) -> list[str]:
    """Returns the columns' names. One with no name is called by its number, and repeated names get theirs added."""
    names = [cell.strip().strip('"') or str(number) for number, cell in enumerate(header, 1)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
