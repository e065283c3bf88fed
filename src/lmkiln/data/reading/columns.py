"""Which column of a table holds the text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lmkiln.data.reading.types import Row
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter

TEXT_NAMES = ("text", "content")
_MOST_NAMES_SHOWN = 30
_WORD = re.compile(r"(?<!\S)\W*[^\W\d_]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def simplified(name: str) -> str:
    return "".join(name.casefold().split()).strip('"')


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The exact name, or else those that differ only in case and spaces."""
    alike = [name for name in names if simplified(name) == simplified(wanted)]
    return [wanted] if wanted in alike else alike


def choose_column(name: str, sample: Sequence[Row], asked: str | None, reporter: Reporter) -> str:
    names = list(dict.fromkeys(column for row in sample for column in row.fields))
    if asked:
        found = matching(asked, names)
        if not found and asked.isdecimal() and 1 <= int(asked) <= len(names):
            return names[int(asked) - 1]
        if _is_one_column(found, sample):
            return found[0]
        problem = f"several columns are called {asked!r}." if found else f"there is no column {asked!r}."
        problem += "" if found else did_you_mean(asked, names)
    else:
        if _is_one_column(found := matching(TEXT_NAMES[0], names), sample):
            return found[0]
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
    shown = ", ".join(repr(column[:60]) for column in names[:_MOST_NAMES_SHOWN])
    return f"The columns are {shown}{', ...' * (len(names) > _MOST_NAMES_SHOWN)}."


def _is_one_column(spellings: list[str], sample: Sequence[Row]) -> bool:
    return bool(spellings) and all(sum(name in row.fields for name in spellings) <= 1 for row in sample)


def _has_words(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def is_prose(values: list[Any]) -> bool:
    """Whether the values average 2.5 words or more. Nested text counts, so that it isn't overlooked."""
    texts = [text[:200] for text in _strings(values) if text.strip()]
    words = sum(len(_WORD.findall(text)) + len(_UNSPACED_SCRIPT.findall(text)) / 2 for text in texts)
    return bool(texts) and words >= 2.5 * len(texts)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value)[:200]:
            yield from _strings(item)
