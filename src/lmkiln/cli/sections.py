"""Lays out the tables of an evaluation as plain text."""

import io
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lmkiln.api.display import printable
from lmkiln.scoring.findings import cell_text

_MOST_ROWS = 200


def describe_section(section: dict[str, Any]) -> str:
    """Returns a section's title and its table. Long cells wrap at the terminal's width."""
    rows = section["rows"]
    table = Table(box=None, pad_edge=False)
    for name, first in zip(section["columns"], rows[0], strict=True):
        is_number = isinstance(first, int | float)
        table.add_column(Text(name), justify="right" if is_number else "left", overflow="fold")
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(Text(printable(cell_text(cell))) for cell in row))  # As Text, it can't be taken for markup.
    page = io.StringIO()
    Console(file=page, color_system=None, force_jupyter=False).print(table)
    lines = [section["title"], *map(str.rstrip, page.getvalue().splitlines())]
    if len(rows) > _MOST_ROWS:
        lines.append(f"--json gives the other {len(rows) - _MOST_ROWS:,} rows.")
    return "\n".join(lines)
