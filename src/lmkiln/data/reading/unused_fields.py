"""Names the fields that hold text which no task reads, so that none is left out in silence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lmkiln.data.reading.columns import UNSPACED_SCRIPT, simplified, strings_in
from lmkiln.util.events import Reporter

CHOOSE_COLUMNS = "--data.column chooses what is read."
# Two words in a row make text. Ids, dates, addresses and most labels have fewer.
_TEXT = re.compile(rf"[^\W\d_]{{2}}[^\w\s]{{0,3}}\s+\W{{0,3}}[^\W\d_]|{UNSPACED_SCRIPT.pattern}{{4}}")
# These bound the time that looking takes, and the number and length of the notices.
_MOST_VALUES = 1000  # Of one field.
_MOST_CHARACTERS = 1000  # Of one value.
_MOST_FIELDS = 10_000
_MOST_NAMED = 10


def holds_text(value: Any) -> bool:
    """Tells whether a JSON value has words in it, at any depth."""
    return any(_TEXT.search(text, 0, _MOST_CHARACTERS) for text in strings_in(value))


def name_unused(names: Collection[str], advice: str, reporter: Reporter) -> None:
    """Gives the notice for these fields, if there are any."""
    if not names:
        return
    shown = ", ".join(repr(name[:60]) for name in list(names)[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        shown += f" and {len(names) - _MOST_NAMED:,} more"
    subject = f"The field {shown} holds" if len(names) == 1 else f"The fields {shown} hold"
    reporter.left_out(f"{subject} text that is not used. {advice}".strip())


class UnusedFields:
    """Is shown each row of a file, and names a field that is not `used` as soon as one row has text in it."""

    def __init__(self, used: Collection[str], reporter: Reporter, advice: str = CHOOSE_COLUMNS) -> None:
        self._used = set(map(simplified, used))
        self._reporter = reporter
        self._advice = advice
        self._settled = set(used)  # These need no further look.
        self._looks = Counter[str]()
        self._named = 0

    def see(self, fields: Mapping[str, Any]) -> None:
        if fields.keys() <= self._settled or self._named >= _MOST_NAMED or len(self._looks) > _MOST_FIELDS:
            return
        found = []
        for name, value in fields.items():
            if name in self._settled or value is None or value == "":
                continue
            self._looks[name] += 1
            is_used = simplified(name) in self._used
            is_text = not is_used and holds_text(value)
            if is_text:
                found.append(name)
            if is_used or is_text or self._looks[name] >= _MOST_VALUES:
                self._settled.add(name)
        self._named += len(found)
        name_unused(found, self._advice, self._reporter)


class WatchedFields:
    """Finds the unused fields where only the code that is given the rows knows which it uses."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._with_text: dict[str, None] = {}

    def watch(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the row, which notes the fields that are read from it."""
        for name, value in fields.items():
            is_open = name not in self._read and name not in self._with_text and len(self._with_text) < _MOST_FIELDS
            if is_open and holds_text(value):
                self._with_text[name] = None
        return _WatchedRow(fields, self._read)

    def unused(self) -> list[str]:
        """Returns the fields that have held text in some row, and have been read in none."""
        return [name for name in self._with_text if name not in self._read]


class _WatchedRow(dict[str, Any]):
    """A dict that adds the keys which are looked up to `read`. Going through all of it reads them all."""

    def __init__(self, fields: dict[str, Any], read: set[str]) -> None:
        super().__init__(fields)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self._read.add(name)
        return super().pop(name, *default)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(row)` and `**row` look each key up, where they would copy the table."""
        return super().__iter__()

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def values(self) -> Any:
        self._read.update(self)
        return super().values()

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
