"""Reads a run's logs, cut down to what a chart can show."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.runs.folder import RunFolder

Row = dict[str, Any]
_MOST_PARSED = 20_000  # Parsing every line of a run of a million steps would take seconds.


@dataclass(frozen=True)
class History:
    steps: list[Row]  # Evenly spaced rows of metrics.jsonl, with the first and the last.
    notable_steps: list[Row]  # Every one that was validated, skipped or rolled back.
    events: list[Row]  # The rows of history.jsonl: samples, memory, resumptions and changes of the budget.
    notices: list[Row]

    @property
    def last_step(self) -> Row:
        return self.steps[-1] if self.steps else {}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_history(run: RunFolder) -> History:
    """Reads the logs of a live or finished run. Lines that can't be understood are passed over."""
    steps, notable_steps = _read_steps(run.metrics)
    notices = [row for row in map(_parsed, _lines(run.notices)) if "text" in row]
    return History(steps, notable_steps, _read_events(run.history), notices)


def _read_steps(file: Path) -> tuple[list[Row], list[Row]]:
    """Returns the evenly spaced steps, and the notable ones."""
    spaced = []
    notable = []
    stride = 1
    last_unparsed = b""
    for number, line in enumerate(_lines(file)):
        if number == 0:
            stride = 1 + file.stat().st_size // len(line) // _MOST_PARSED
        if number % stride == 0:
            spaced.append(_parsed(line))
            last_unparsed = b""
        else:
            last_unparsed = line
        if b'"valid_loss"' in line or b'"skipped"' in line or b'"rolled_back_to"' in line:
            notable.append(_parsed(line))
    spaced.append(_parsed(last_unparsed))
    return list(filter(_is_step, spaced)), list(filter(_is_step, notable))


def _read_events(file: Path) -> list[Row]:
    events: list[Row] = []
    for row in map(_parsed, _lines(file)):
        if not is_number(row.get("step")):
            continue
        if "resumed" in row:  # What came after that checkpoint was lost, and done again.
            events = [each for each in events if each["step"] <= row["step"] or "resumed" in each]
        events.append(row)
    return events


def _is_step(row: Row) -> bool:
    return all(is_number(row.get(name)) for name in ("step", "tokens", "seconds"))


def _lines(file: Path) -> Iterator[bytes]:
    with suppress(FileNotFoundError), file.open("rb") as lines:
        yield from lines


def _parsed(line: bytes) -> Row:
    """Returns the line's object, or an empty one. A live run's last line may be half written."""
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict):
            return row
    return {}
