"""Rows of a JSON file that is one object, with its records in a list under one key: {"version": 1, "data": [...]}.

A cursor is the number of records read.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import TEXT_NAMES, is_prose, matching
from lmkiln.data.reading.json_rows import json_rows
from lmkiln.data.reading.types import Row, SourceFile
from lmkiln.util.events import Reporter

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "instances", "results")
_MOST_BLANK_LINES = 1000
_SPEAKERS = ("role", "from", "speaker")  # A list of objects with one of these is a conversation, and so one record.


def unwrapped_rows(
    file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None
) -> Iterator[Row]:
    """Yields a JSON file's rows after the cursor `start`, which for such an object are the records inside it."""
    if start and len(start) > 1:
        return json_rows(file, options, reporter, start)
    rows = json_rows(file, options, reporter, None)
    first = _next_filled(rows)
    key = _key_of_records(first[-1].fields, options) if first else None
    if key is None:
        return chain(first, rows)
    later = _next_filled(rows)
    if later and (later[-1].fields or later[-1].damage or len(later) == _MOST_BLANK_LINES):
        return chain(first, later, rows)
    reporter.notice(f"{file.name}: the records are read from the list under {key!r}.")
    wrapper = first[-1]
    done = start[0] if start else 0
    records = enumerate(wrapper.fields[key][done:], done + 1)
    return (Row(_fields(record), wrapper.line, (number,)) for number, record in records)


def _next_filled(rows: Iterator[Row]) -> list[Row]:
    """Takes and returns the rows up to the next that is not blank, or at least a great many blank ones."""
    taken = []
    for row in rows:
        taken.append(row)
        if row.fields or row.damage or len(taken) == _MOST_BLANK_LINES:
            break
    return taken


def _fields(record: Any) -> dict[str, Any]:
    return record if isinstance(record, dict) else {"text": record}


def _key_of_records(fields: dict[str, Any], options: ReadOptions) -> str | None:
    """Returns the key that holds the records, or None if the object is a record itself."""
    lists = [key for key, value in fields.items() if isinstance(value, list) and value]
    of_objects = [key for key in lists if all(isinstance(item, dict) for item in fields[key])]
    if not lists or any(matching(name, fields) for name in (*TEXT_NAMES, options.column or "text")):
        return None
    if any(name in fields[key][0] for key in of_objects for name in _SPEAKERS) and not _usual(of_objects):
        return None
    of_texts = [key for key in _usual(lists) if all(isinstance(item, str) for item in fields[key])]
    named = matching(options.split or "train", of_objects) or _usual(of_objects) or of_texts
    if named:
        return named[0]
    has_other_content = any(key in lists or is_prose([value]) for key, value in fields.items() if [key] != of_objects)
    return None if has_other_content else of_objects[0]


def _usual(keys: list[str]) -> list[str]:
    return [key for usual in _USUAL_KEYS for key in matching(usual, keys)]
