"""What a run's folder says of how it went, cut down to what a chart can show."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.runs.folder import RunFolder

Row = dict[str, Any]
_MOST_PARSED = 20_000
_NOTABLE = (b'"valid_loss"', b'"skipped"', b'"rolled_back_to"')


@dataclass
class Course:
    steps: list[Row] = field(default_factory=list)  # Evenly spaced, with the first and the last.
    notable: list[Row] = field(default_factory=list)  # Every one that was validated, skipped or rolled back.
    history: list[Row] = field(default_factory=list)
    notices: list[Row] = field(default_factory=list)

    @property
    def last(self) -> Row:
        return self.steps[-1] if self.steps else {}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_course(run: RunFolder) -> Course:
    course = Course(notices=[row for row in map(_parsed, _lines(run.notices)) if "text" in row])
    stride, last = 1, b""
    for number, line in enumerate(_lines(run.metrics)):
        if not number:
            stride = 1 + run.metrics.stat().st_size // len(line) // _MOST_PARSED
        if number % stride == 0:
            course.steps.append(_parsed(line))
        if _NOTABLE[0] in line or _NOTABLE[1] in line or _NOTABLE[2] in line:
            course.notable.append(_parsed(line))
        last = b"" if number % stride == 0 else line
    course.steps, course.notable = (
        list(filter(_is_step, rows)) for rows in ([*course.steps, _parsed(last)], course.notable)
    )
    for row in filter(lambda row: is_number(row.get("step")), map(_parsed, _lines(run.history))):
        if "resumed" in row:  # What came after that checkpoint was lost, and done again.
            course.history = [each for each in course.history if each["step"] <= row["step"] or "resumed" in each]
        course.history.append(row)
    return course


def _is_step(row: Row) -> bool:
    return all(is_number(row.get(name)) for name in ("step", "tokens", "seconds"))


def _lines(file: Path) -> Iterator[bytes]:
    with suppress(FileNotFoundError), file.open("rb") as lines:
        yield from lines


def _parsed(line: bytes) -> Row:
    """A live run's last line may be half written."""
    with suppress(ValueError):
        return row if isinstance(row := json.loads(line), dict) else {}
    return {}
