"""One sheet of a workbook, as CSV. Its header and columns are then found as in any other table."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import python_calamine

from lmkiln.config.limits import MAX_SHEET_CELLS
from lmkiln.data.reading.containers.members import Container, Member, Unreadable, locked, opened_zip

_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]+)(\d+)"')


def workbook_members(container: Container) -> Iterator[Member]:
    if zipfile.is_zipfile(container.file):
        _check_size(container.file)
    try:
        with container.file.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
    except python_calamine.PasswordError:
        raise locked() from None
    visible = python_calamine.SheetVisibleEnum.Visible
    sheets = sorted(book.sheets_metadata, key=lambda sheet: sheet.visible != visible)
    tables = [sheet.name for sheet in sheets if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
    cells = partial(book.get_sheet_by_name, load_merged_cells=False)
    names = [name for name in tables if cells(name).height]
    if not names:
        return
    wanted = container.options.split
    chosen = next((name for name in names if name.casefold() == (wanted or "").casefold()), None)
    listed = ", ".join(map(repr, names))
    if not chosen and wanted not in (None, "validation"):  # That is asked of all validation data.
        raise Unreadable("other_sheets", f"has no sheet {wanted!r}. Choose one with --data.split: {listed}.")
    if not chosen and len(names) > 1:
        container.left_out(f"has the sheets {listed}. Only the first is read: --data.split chooses another.")
    rows = cells(chosen or names[0]).to_python()
    yield Member("", map(_csv_line, rows), "csv")


def _check_size(file: Path) -> None:
    """The library holds a sheet as a full grid, so one stray cell in a far corner would exhaust the memory."""
    with opened_zip(file) as book:
        for name in book.namelist():
            with book.open(name) as sheet:
                corner = _DIMENSION.search(sheet.read(4096))
            if not corner:
                continue
            columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(corner[1])))
            if columns * int(corner[2]) > MAX_SHEET_CELLS:
                cell = (corner[1] + corner[2]).decode()
                raise Unreadable(
                    "too_large",
                    f"has a sheet that reaches {cell}, past the limit of {MAX_SHEET_CELLS:,} cells. "
                    "Delete stray cells, or save it as CSV.",
                )


def _csv_line(row: list[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, row))
    return line.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    """A workbook holds every number as a float, but shows a label or an id as a whole number."""
    is_whole = isinstance(value, float) and math.isfinite(value) and value.is_integer()
    return int(value) if is_whole else value
