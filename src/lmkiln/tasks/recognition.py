"""What a task is shown of a file, and what it answers, when lmkiln asks whose data that is.

A task's spec has a `recognise` function from a `FileSample` to a `Claim` or None. `wrong_task.py` weighs the claims.
"""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import read_blocks
from lmkiln.data.reading.columns import choose_column, column_names, is_prose, matching
from lmkiln.data.reading.rows import read_rows
from lmkiln.data.reading.types import Row, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

# These bound the time and the memory that a look at a file takes.
_MOST_ROWS = 50
_MOST_CHARACTERS = 100_000


class Fit(IntEnum):
    """Says how well a file suits a task."""

    POSSIBLE = 1  # The task can read it. So the task's own errors stand, but no user is sent to it.
    PLAIN = 2  # A task that fails on the file names this one.
    EXCLUSIVE = 3  # Another task would train on it wrongly. It refuses, unless the user says what to read.


class Claim(NamedTuple):
    """A task's answer for a file that it can read."""

    fit: Fit
    holds: str = ""  # What the file holds, in a few words, such as "conversations". A possible fit needs none.


@dataclass(frozen=True)
class FileSample:
    """Holds the start of a file, as far as it could be read."""

    file: SourceFile
    options: ReadOptions
    rows: list[Row] = field(default_factory=list)  # Of a table or of JSON.
    lines: list[str] = field(default_factory=list)  # Of a text or TSV file, blank ones included.

    @classmethod
    def of(cls, file: SourceFile, options: ReadOptions) -> "FileSample":
        """Reads the sample. A stream's files get an empty one, because looking would download them twice."""
        sample = cls(file, options)
        if file.holds_tokens or not isinstance(file.location, Path):
            return sample
        # Whatever is wrong with the file, the task's own reader will say.
        with suppress(InputError, OSError):
            if file.format in ("text", "tsv"):
                sample.lines.extend(first_lines(file, options))
            if file.format != "text":
                sample._read_rows()
        return sample

    def _read_rows(self) -> None:
        # A header is found by one column's name.
        reading = self.options.model_copy(update={"column": next(iter(self.asked), None)})
        size = 0
        for row in islice(read_rows(self.file, reading, Reporter()), _MOST_ROWS):
            if row.fields:
                self.rows.append(row)
            size += len(str(row.fields))
            if row.damage or size > _MOST_CHARACTERS:
                return

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return column_names(self.rows)

    @property
    def asked(self) -> list[str]:
        """The columns that the user named."""
        return self.options.column.split(",") if self.options.column else []

    def column(self, *wanted: str) -> str | None:
        """Returns the first of these columns that the file has, as the file spells it."""
        names = self.names
        return next((found for name in wanted for found in matching(name, names)), None)

    def values(self, column: str | None) -> list[Any]:
        """Returns a column's values, without the missing ones."""
        return [row.fields[column] for row in self.rows if column and row.fields.get(column) is not None]

    def is_text(self, column: str | None) -> bool:
        """Tells whether there is such a column, and it holds only strings."""
        return set(map(type, self.values(column))) == {str}


def first_lines(file: SourceFile, options: ReadOptions) -> list[str]:
    """Returns the whole lines at the start of a file."""
    blocks: Any = read_blocks(file, options, Reporter(), None)
    with closing(blocks):
        text = next((block.text for block in blocks), "")
    return text[:_MOST_CHARACTERS].split("\n")[:-1]


def recognise_text(sample: FileSample) -> Claim | None:
    """Recognises what a task on plain text can read."""
    if sample.file.format == "text":
        # It may be a table under another name.
        like_rows = sum("\t" in line.strip() or line.lstrip().startswith(("{", "[")) for line in sample.lines)
        may_be_a_table = 4 * like_rows > len(sample.lines)
        return Claim(Fit.PLAIN, "plain text") if is_prose(sample.lines) and not may_be_a_table else Claim(Fit.POSSIBLE)
    with suppress(InputError):
        if sample.is_text(choose_column(sample.file.name, sample.rows, sample.options.column, Reporter())):
            return Claim(Fit.POSSIBLE)
    return None
