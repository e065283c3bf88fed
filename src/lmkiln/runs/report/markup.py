"""Turns values into HTML. Every value on the page passes through `text`, so that a user's text stays text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

# These keep the page of any run small.
_MOST_ROWS = 200
_MOST_CHARACTERS = 4000


def text(value: Any) -> str:
    """Returns the value escaped, and cut short if it is very long."""
    shown = f"{value:,}" if isinstance(value, int) else str(value)
    if len(shown) > _MOST_CHARACTERS:
        shown = shown[:_MOST_CHARACTERS] + "…"
    return escape(shown)


def cells(values: Iterable[Any], tag: str = "td") -> str:
    return "".join(f"<{tag}>{text(value)}</{tag}>" for value in values)


def table(header: Sequence[str], rows: Sequence[str], css_class: str) -> str:
    """Returns a table of rows that are HTML already. It scrolls sideways on a narrow screen."""
    return f'<div class="scroll"><table class="{css_class}"><tr>{cells(header, "th")}</tr>{"".join(rows)}</table></div>'


def titled_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], css_class: str = "") -> str:
    """Returns a table of plain values under a heading, or nothing if it has no rows. A long one loses its middle."""
    lines = [f"<tr>{cells(row)}</tr>" for row in rows]
    if not lines:
        return ""
    if len(lines) > _MOST_ROWS:
        half = _MOST_ROWS // 2
        lines[half:-half] = [f'<tr><td></td><td class="faint">{len(lines) - _MOST_ROWS:,} more</td></tr>']
    return f"<h2>{text(title)}</h2>{table(header, lines, css_class)}"
