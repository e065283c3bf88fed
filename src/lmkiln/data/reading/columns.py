"""Which column of a table holds the text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lmkiln.data.reading.types import Row
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter

TEXT_NAMES = ("text", "content")
_MOST_NAMES_SHOWN = 30
_PROSE_WORDS = 2.5  # An estimate: labels, names and ids have one or two words, and sentences have more.
_WORD = re.compile(r"(?<!\S)\W*[^\W\d_]")
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def simplified(name: str) -> str:
    """Returns a column's name without its case, spaces and enclosing quotes."""
    return "".join(name.casefold().split()).strip('"')


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """Returns the exact name if it is there, or else those that differ from it only in case and spaces."""
    alike = [name for name in names if simplified(name) == simplified(wanted)]
    return [wanted] if wanted in alike else alike


def column_names(sample: Sequence[Row]) -> list[str]:
    """Returns the names of the rows' fields, in the order in which they first appear."""
    return list(dict.fromkeys(column for row in sample for column in row.fields))


def numbered_column(wanted: str, names: Sequence[str]) -> str | None:
    """Returns the name of the column, if `wanted` is a column's number. The first is 1."""
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    return None


def choose_column(name: str, sample: Sequence[Row], asked: str | None, reporter: Reporter) -> str:
    """Returns the column that was asked for, or else the one that plainly holds the text of the file `name`."""
    names = column_names(sample)
    found = matching(asked or TEXT_NAMES[0], names)
    if _is_one_column(found, sample):
        return found[0]
    if asked and found:
        problem = f"several columns are called {asked!r}."
    elif asked:
        numbered = numbered_column(asked, names)
        if numbered is not None:
            return numbered
        problem = f"there is no column {asked!r}.{did_you_mean(asked, names)}"
    else:
        prose = [column for column in names if is_prose([row.fields.get(column) for row in sample])]
        found = [column for other in TEXT_NAMES[1:] for column in matching(other, prose)] or prose or names
        if len(found) == 1 and any(_has_words(row.fields.get(found[0])) for row in sample):
            reporter.notice(f"The text is read from the column {found[0]!r}. --data.column chooses another.")
            return found[0]
        problem = "several columns hold text." if len(prose) > 1 else "no column plainly holds the text."
    raise InputError(
        f"{name}: {problem}\n{listed(names)}\n"
        "Choose one with --data.column, or read the file as plain text with --data.format text."
    )


def listed(names: Sequence[str]) -> str:
    """Returns a sentence that lists the columns, for an error message."""
    shown = ", ".join(repr(column[:60]) for column in names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        shown += ", ..."
    return f"The columns are {shown}."


def _is_one_column(spellings: list[str], sample: Sequence[Row]) -> bool:
    """Tells whether these are spellings of one column: there are some, and no row has two of them."""
    return bool(spellings) and all(sum(name in row.fields for name in spellings) <= 1 for row in sample)


def _has_words(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def is_prose(values: list[Any]) -> bool:
    """Tells whether the values read like sentences. Nested text counts, so that it isn't overlooked."""
    texts = [text[:200] for text in strings_in(values) if text.strip()]
    words = sum(len(_WORD.findall(text)) + len(UNSPACED_SCRIPT.findall(text)) / 2 for text in texts)
    return bool(texts) and words >= _PROSE_WORDS * len(texts)


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings in a JSON value, looking at no more than 200 items of each list or object."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value)[:200]:
            yield from strings_in(item)
