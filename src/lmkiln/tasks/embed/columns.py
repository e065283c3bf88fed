"""Which columns of a table hold the queries, their passages, any negatives and any score."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from lmkiln.data.reading.columns import TEXT_NAMES, is_prose, matching, simplified
from lmkiln.data.reading.table import Table

# The names that common data sets for search use. Earlier ones are preferred.
QUERIES = ("query", "question", "anchor")
POSITIVES = ("positive", "positives", "pos", "positive_passage", "positive_passages", "positive_ctxs")
PASSAGES = ("passage", "document")
_OTHER_PASSAGES = ("context", "answer", *TEXT_NAMES)
_LIKE_TEXTS = (
    *(("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("text1", "text2"), ("text_a", "text_b")),
    *(("text", "text_pair"), ("question1", "question2"), ("premise", "hypothesis"), ("#1 String", "#2 String")),
)
_NEGATIVE = re.compile(r"(hard_?)?neg(ative)?s?(_?(\d+|passages?|ctxs))?")
_SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "relevance")
_LABELS = ("label", "labels", "gold_label", "is_duplicate", "quality")
_FIX = "Name them with --data.column QUERY,PASSAGE or QUERY,PASSAGE,NEGATIVE. One name makes pairs from plain text."


class Columns(NamedTuple):
    """Names a table's columns. With no query, the passages are plain text."""

    query: str | None
    passage: str
    negatives: tuple[str, ...] = ()
    score: str | None = None
    is_guess: bool = False  # Neither the user nor their names say that these are pairs.

    @property
    def texts(self) -> list[str]:
        return [name for name in (self.query, self.passage, *self.negatives) if name is not None]


def choose_columns(table: Table, asked: str | None, label: str | None) -> Columns:
    """Returns the columns that were asked for, or else those with usual names, or else the only ones with prose."""
    columns = _asked_columns(table, asked) if asked else _usual_columns(table) or _guessed_columns(table)
    if label == "none":
        return columns
    takes_a_score = columns.query is not None and not columns.negatives
    if label and not takes_a_score:
        raise table.unclear("only a pair can have a score.", "Leave out --data.label, or name two with --data.column.")
    if label:
        return columns._replace(score=table.named(label, "--data.label"))
    if takes_a_score and not matching(columns.passage, POSITIVES):
        return columns._replace(score=_score_column(table, columns, is_asked=bool(asked)))
    return columns


def unread_columns(table: Table, columns: Columns) -> list[str]:
    """Returns the columns that are left out, though they hold prose or are named like labels."""
    others = [name for name in table.names if name not in (*columns.texts, columns.score)]
    return [name for name in others if is_prose(_values(table, name)) or matching(name, (*_SCORES, *_LABELS))]


def number_in(value: Any) -> float | None:
    """Returns the value as a number, if it is one. It may be written with a decimal comma, or as true or false."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value.replace(",", "."))
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def _asked_columns(table: Table, asked: str) -> Columns:
    parts = [asked] if matching(asked, table.names) else asked.split(",")
    names = [table.named(part.strip(), "--data.column") for part in parts]
    if len(set(names)) < len(names):
        raise table.unclear("--data.column names a column twice.", _FIX)
    return Columns(names[0], names[1], tuple(names[2:])) if names[1:] else Columns(None, names[0])


def _usual_columns(table: Table) -> Columns | None:
    names = [name for name in table.names if _holds_text(table, name)]
    negatives = tuple(name for name in names if _NEGATIVE.fullmatch(simplified(name)))
    usual = [(query, passage) for passage in (*POSITIVES, *PASSAGES, *_OTHER_PASSAGES) for query in QUERIES]
    for query, passage in (*_LIKE_TEXTS, *usual):
        if matching(query, names) and matching(passage, names):
            return Columns(matching(query, names)[0], matching(passage, names)[0], negatives)
    return None


def _guessed_columns(table: Table) -> Columns:
    """A table of documents has a column of text, and perhaps their titles. Any other with two holds pairs."""
    texts = [name for name in table.names if _holds_text(table, name)]
    if usual := [name for wanted in TEXT_NAMES for name in matching(wanted, texts)]:
        return Columns(None, usual[0], is_guess=True)
    prose = [name for name in texts if is_prose(_values(table, name))]
    if len(prose) == 2:
        return Columns(prose[0], prose[1], is_guess=True)
    if len(prose) == 1:
        return Columns(None, prose[0], is_guess=True)
    raise no_plain_columns(table)


def no_plain_columns(table: Table) -> Exception:
    return table.unclear("no columns plainly hold queries and their passages.", _FIX)


def _score_column(table: Table, columns: Columns, is_asked: bool) -> str | None:
    """Numbered classes, such as those of entailment, are in no order. So a label is a score only if it shows that."""
    others = [name for name in table.names if name not in columns.texts]
    if named := [name for wanted in _SCORES for name in matching(wanted, others)]:
        return named[0]
    labels = [name for wanted in _LABELS for name in matching(wanted, others)]
    for name in labels[:1] or (others if len(others) == 1 else []):
        numbers = {number_in(value) for value in _values(table, name)}
        is_fractional = any(number % 1 for number in numbers if number is not None)
        if numbers and None not in numbers and (is_fractional or numbers <= {0, 1}):
            return name
    if labels and not is_asked:
        raise table.unclear(
            f"the column {labels[0]!r} seems to hold classes, and not how alike each pair is.",
            "If it is a score, name it with --data.label. If every pair matches, give --data.label none.",
        )
    return None


def _values(table: Table, name: str) -> list[Any]:
    """Returns a column's values in the first rows, without the missing ones."""
    return [row.fields[name] for row in table.sample if row.fields.get(name) not in (None, "")]


def _holds_text(table: Table, name: str) -> bool:
    """Tells whether a column holds no mere numbers. One of negatives may be empty in all of the first rows."""
    values = _values(table, name)
    return not values or any(number_in(value) is None for value in values)
