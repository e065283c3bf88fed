"""Which columns of a table hold the labels, and each row's labels as one cell of text."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.reading.table import Table
from lmkiln.data.reading.types import Row
from lmkiln.tasks.classify.labels import shown
from lmkiln.tasks.classify.spellings import class_name, label_text, may_mean_no_label
from lmkiln.util.events import Reporter

_SURE_LABELS = ("label", "labels", "gold_label")  # One of these wins over any other usual name.
USUAL_LABELS = (*_SURE_LABELS, "class", "is_duplicate", "quality", "score", "sentiment", "target")
_NUMBERING = ("id", "idx", "index")
_TICKS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n"), False)


class LabelChoice(NamedTuple):
    """Holds what is known of the labels' columns before a table is opened."""

    asked: str | None = None  # --data.label
    is_multi: bool = False  # The user has said that a text may have several.
    classes: Sequence[str] = ()  # Those of the training data, which may each have a column.
    allows_several: bool = True  # Runs of format version 1 took a list for damage, and only ever read one column.


def asked_columns(table: Table, asked: str | None) -> tuple[str, ...]:
    if not asked:
        return ()
    parts = [asked] if matching(asked, table.names) else asked.split(",")
    return tuple(dict.fromkeys(table.named(part.strip(), "--data.label") for part in parts))


def found_columns(table: Table, texts: Sequence[str], choice: LabelChoice, reporter: Reporter) -> tuple[str, ...]:
    """Returns the column with a label's usual name, or else several of 0 and 1, or the only one that could do."""
    others = [name for name in table.names if name not in texts]
    usual = [name for wanted in USUAL_LABELS for name in matching(wanted, others)]
    if usual and matching(usual[0], _SURE_LABELS):
        return (usual[0],)
    ticked = _ticked_columns(table, others) if choice.allows_several else []
    of_classes = [found[0] for name in choice.classes[: len(ticked) + 1] if (found := matching(name, ticked))]
    if len(of_classes) == len(choice.classes) > 1:
        return tuple(of_classes)
    candidates = usual or (others if len(others) == 1 else [name for name in others if _has_classes(table, name)])
    if len(ticked) > 1 and (choice.is_multi or (not usual and set(candidates) <= set(ticked))):
        reporter.notice(f"Each of these columns is read as a label: {shown(ticked)}. --data.label A,B chooses others.")
        return tuple(ticked)
    several = " If each column of 0 and 1 is a label, pass --data.label-kind multi." if len(ticked) > 1 else ""
    if len(usual) == 1 and not several:
        return (usual[0],)
    if len(candidates) != 1 or matching(candidates[0], _NUMBERING):
        raise table.unclear("no one column plainly holds the label.", f"Name it with --data.label.{several}")
    reporter.notice(f"The label is read from the column {candidates[0]!r}. --data.label chooses another.{several}")
    return (candidates[0],)


def _has_classes(table: Table, name: str) -> bool:
    """Tells whether a column is always filled, with a few values that repeat."""
    values = [str(row.fields.get(name, "")).strip() for row in table.sample]
    return all(values) and 1 < len(set(values)) <= len(values) / 2


def _ticked_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Returns the columns of 0 and 1, or of ticks and blanks."""
    marks = {name: [_mark(row.fields.get(name)) for row in table.sample] for name in names}
    marks = {name: [mark for mark in found if mark and not may_mean_no_label(mark)] for name, found in marks.items()}
    # A stray value must be refused with its line, and not take its column out.
    ticked = [name for name in names if 10 * sum(mark not in _TICKS for mark in marks[name]) <= len(marks[name])]
    ticked = [name for name in ticked if not matching(name, _NUMBERING)]
    # Where a blank stands for 0, the column of a rare label may be blank in all of the first rows.
    has_zeros = any(_TICKS.get(mark) is False for name in ticked for mark in marks[name])
    filled = [name for name in ticked if marks[name]]
    return filled if has_zeros or len(filled) < 2 else [name for name in ticked if marks[name] or not name.isdecimal()]


def _mark(value: Any) -> str:
    return class_name(label_text(value)).lower()


def label_of(row: Row, columns: Sequence[str], allows_several: bool = True) -> str:
    """Returns a row's label as text, a list of them as JSON, and "" for a missing one. Raises Unusable."""
    if len(columns) > 1:
        return _ticked({column: _field(row, column) for column in columns})
    value = _field(row, columns[0])
    if not isinstance(value, dict | list):
        return label_text(value)
    items = list(value.values()) if isinstance(value, dict) else value
    if not allows_several or any(isinstance(item, dict | list) for item in items):
        raise Unusable(f"{columns[0]!r} holds {str(value)[:40]}, but a label is a class, a list of them or a number")
    return _ticked(value) if isinstance(value, dict) else json.dumps(list(map(label_text, value)), ensure_ascii=False)


def _field(row: Row, column: str) -> Any:
    if column not in row.fields and (alike := matching(column, row.fields)):
        column = alike[0]
    return row.fields.get(column)


def _ticked(values: dict[str, Any]) -> str:
    """Returns the names that are ticked. The row has no label if all are blank, or if any is marked as missing."""
    marks = {name: _mark(value) for name, value in values.items()}
    if not any(marks.values()) or any(map(may_mean_no_label, marks.values())):
        return ""
    for name, mark in marks.items():
        if mark and mark not in _TICKS:
            raise Unusable(f"{name!r} holds {mark[:40]}, but each of several labels is 0 or 1 (see --data.label)")
    return json.dumps([name for name, mark in marks.items() if _TICKS.get(mark)], ensure_ascii=False)
