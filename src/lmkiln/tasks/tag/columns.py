"""Finds how a file holds its words and tags, and in which columns."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.sizes import has_too_many_values
from lmkiln.data.reading.table import Table
from lmkiln.tasks.tag.spans import is_span
from lmkiln.tasks.tag.tags import OUTSIDE, has_prefix

# Earlier names are preferred.
WORDS = ("tokens", "words", "token", "word", "form")
TEXTS = ("text", "sentence", "content", "data", "document")
TAGS = ("ner_tags", "tags", "labels", "tag", "label", "ner", "word_labels", "upos", "pos_tags", "pos")
_SPANS = ("spans", "entities", "ents", "label", "labels", "annotations")
_SENTENCES = ("sentence_id", "sentence #", "sent_id", "sentence_idx", "sentence")
_LONGEST_PYTHON_LIST = 1_000_000  # In characters. Python's parser needs hundreds of bytes for each.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


class Form(Enum):
    """Says what a row holds."""

    WORD = "one word and its tag"
    LISTS = "a list of words and a list of tags"
    SPANS = "a text and a list of spans"


class Layout(NamedTuple):
    form: Form
    words: str
    tags: str
    sentence: str | None = None  # Where a row is a word, a column that changes with each sentence.


def find_layout(table: Table, column: str | None, label: str | None) -> Layout:
    """Returns the table's layout, with the columns that the user named, or else those that plainly fit."""
    words = table.named(column, "--data.column") if column else None
    tags = table.named(label, "--data.label") if label else None
    if spans := _column_of_spans(table, tags):
        texts = [name for name in _usual_first(table, TEXTS) if name != spans and _holds(table, name, str)]
        is_plain = len(texts) == 1 or _first(texts, TEXTS)
        if words or is_plain:
            return Layout(Form.SPANS, words or texts[0], spans)
    words = words or _first(table.names, (*WORDS, *TEXTS)) or _unnamed_words(table)
    tags = tags or _first(table.names, TAGS) or _unnamed_tags(table, words)
    if not words or not tags or words == tags:
        raise table.unclear(
            "no columns plainly hold words and their tags, or a text and its spans.",
            "Name the words or the text with --data.column, and the tags or the spans with --data.label.",
        )
    cells = [as_list(value) for value in _values(table, tags)]
    if any(isinstance(cell, list) or " " in str(cell).strip() for cell in cells):
        return Layout(Form.LISTS, words, tags)
    if 2 * sum(" " in str(word).strip() for word in _values(table, words)) > len(table.sample):
        raise table.unclear(
            f"{tags!r} has one value for a whole text, and this task needs one for each word.",
            "Name a column of tags or of spans with --data.label.",
        )
    others = [name for name in table.names if name not in (words, tags)]
    return Layout(Form.WORD, words, tags, _first(others, _SENTENCES))


def as_list(value: Any) -> Any:
    """Returns the list that a cell of a CSV file spells as JSON, Python or NumPy would, or else the value itself."""
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")) or has_too_many_values(text):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _LONGEST_PYTHON_LIST:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy puts no commas between items, and Python would join such strings into one.
            if not _QUOTED.sub("", text).strip("[] \n"):
                return list(map(ast.literal_eval, _QUOTED.findall(text)))
            if re.fullmatch(r"\[[\d\s]+\]", text):
                return list(map(int, text[1:-1].split()))
            return json.loads(json.dumps(ast.literal_eval(text)))  # Tuples become lists.
    return value


def marks_entities(tags: Sequence[Any]) -> bool:
    """Tells whether nearly all of the values are tags such as O and B-PER. A few may be mistakes."""
    fitting = sum(tag == OUTSIDE or (isinstance(tag, str) and has_prefix(tag)) for tag in tags)
    return fitting > 0.9 * len(tags)


def _column_of_spans(table: Table, named: str | None) -> str | None:
    """Returns the column with spans. If the first rows have none, it is one of empty lists with a usual name."""
    candidates = [named] if named else _usual_first(table, _SPANS)
    lists = {name: [as_list(value) for value in _values(table, name)] for name in candidates}
    for name, cells in lists.items():
        if any(isinstance(cell, list) and cell and is_span(cell[0]) for cell in cells):
            return name
    empty = [name for name, cells in lists.items() if cells and not any(cells) and [] in cells]
    if named or not _first(table.names, WORDS) or not _first(table.names, TAGS):
        return next(iter(empty), None) if named else _first(empty, _SPANS)
    return None


def _unnamed_words(table: Table) -> str | None:
    """Of numbered columns, the words are in the first, unless that counts them or holds the tags."""
    if table.names[:2] != ["1", "2"]:
        return None
    counts_words = len(table.names) > 2 and all(str(value).isdecimal() for value in _values(table, "1"))
    return "2" if counts_words or marks_entities(_values(table, "1")) else "1"


def _unnamed_tags(table: Table, words: str | None) -> str | None:
    """Of numbered columns, the tags are in the last that marks entities, or else in the last."""
    if table.names[:2] != ["1", "2"]:
        return None
    marking = [name for name in table.names if name != words and marks_entities(_values(table, name))]
    return (marking or table.names)[-1]


def _first(names: Sequence[str], usual: Sequence[str]) -> str | None:
    return next((found for name in usual for found in matching(name, names)), None)


def _usual_first(table: Table, usual: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*(found for name in usual for found in matching(name, table.names)), *table.names]))


def _values(table: Table, column: str) -> list[Any]:
    return [row.fields[column] for row in table.sample if row.fields.get(column) not in (None, "")]


def _holds(table: Table, column: str, kind: type) -> bool:
    return any(isinstance(value, kind) for value in _values(table, column))
