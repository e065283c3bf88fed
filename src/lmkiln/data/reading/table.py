"""A table's column names and first rows, from which a task chooses the columns that it reads."""

from collections.abc import Callable
from itertools import islice

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import column_names, listed, matching, numbered_column
from lmkiln.data.reading.rows import read_rows, refusal
from lmkiln.data.reading.types import Row, SourceFile
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter

_SAMPLE_ROWS = 200


class Table:
    """Holds a file's name, its first rows and the names of their columns."""

    def __init__(self, name: str, sample: list[Row]) -> None:
        self.name = name
        self.sample = sample
        self.names = column_names(sample)

    def unclear(self, problem: str, fix: str) -> InputError:
        """Returns the error for a choice of columns that can't be made. It lists the columns."""
        return InputError(f"{self.name}: {problem}\n{listed(self.names)}\n{fix}")

    def named(self, wanted: str, option: str) -> str:
        """Returns the column that the user gave to `option`, by its name or its number."""
        if found := matching(wanted, self.names):
            return found[0]
        numbered = numbered_column(wanted, self.names)
        if numbered is not None:
            return numbered
        problem = f"there is no column {wanted!r}.{did_you_mean(wanted, self.names)}"
        raise self.unclear(problem, f"Choose one with {option}.")


def open_table(
    file: SourceFile, options: ReadOptions, reporter: Reporter, reshape: Callable[[Row], Row] = lambda row: row
) -> tuple[Table, ReadOptions]:
    """Returns the table, and the options to read its rows with.

    Those name only the first of the user's columns, because a header is found by one column's name.
    """
    first_column = options.column.split(",")[0] if options.column else None
    options = options.model_copy(update={"column": first_column})
    rows = (row for row in read_rows(file, options, reporter) if row.fields or row.damage)
    sample = []
    for row in islice(rows, _SAMPLE_ROWS):
        if row.damage and not options.skip_damaged:
            raise refusal(file, row, row.damage)
        if row.fields:
            sample.append(reshape(row))
    if not sample:
        raise InputError(f"{file.name} has no rows.")
    return Table(file.name, sample), options
