"""What an evaluation finds beside its metrics: tables for a person to read, and settings for the saved model."""

import json
from typing import Any

from pydantic import BaseModel

Cell = str | int | float | None


class Section(BaseModel):
    """A table that report.html and `lmkiln evaluate` show. Its cells are plain text or numbers, never markup."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]  # A cell may hold a text of several lines. A section with no rows is not shown.


class Findings(BaseModel):
    """Checkpoints keep those of the best validation, so they should stay small."""

    sections: list[Section] = []
    calibration: dict[str, Any] | None = None  # It is given to the recipe's `calibrate` if these weights are kept.


def dumped(sections: list[Section]) -> dict[str, Any]:
    """Returns the entry for a command's result or for summary.json, or nothing if there is nothing to show."""
    shown = [json.loads(section.model_dump_json()) for section in sections if section.rows]  # NaN becomes None.
    return {"sections": shown} if shown else {}


def cell_text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.3f}" if cell == 0 or 0.001 <= abs(cell) < 1e6 else f"{cell:.3g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell or ""
