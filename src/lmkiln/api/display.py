"""Shows events on standard error: live in a terminal, and as plain lines elsewhere."""

import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from lmkiln.config.units import format_count, format_seconds
from lmkiln.util.events import Event, Sink

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")  # As Python holds one in a file's name.
_SECONDS_BETWEEN_LINES = 10
_MOST_NOTICES = 40  # Reading can give one notice a file, for thousands of files.
_READING_PHASES = ("reading", "tokenizing", "")
_STEPS_FOR_SPEED = 30  # The speed and the time left come from this many of the latest step events.
# The loss and the progress stay on show through these phases.
_WITHIN_TRAINING = (
    "training",
    "validating",
    "saving",
    "compiling",
    "rolling back",
    "final validation",
    "writing a sample",
)


def printable(text: str) -> str:
    """Replaces control characters, so that text from data or a model can't steer the terminal.

    A byte that is not UTF-8 shows as \\xe9.
    """
    text = _STRAY_BYTE.sub(lambda found: f"\\x{ord(found[0]) - 0xDC00:x}", text)
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


class _Status:
    """Holds the phase, the progress and the latest numbers, as the events so far give them."""

    def __init__(self) -> None:
        self.phase = ""
        self.numbers = ""
        self.fraction: float | None = None
        self._recent: deque[Event] = deque(maxlen=_STEPS_FOR_SPEED)
        self._valid = ""
        self._pace = ""

    def update(self, event: Event) -> None:
        if event["kind"] == "phase":
            self.phase = event["name"]
            if self.phase not in _WITHIN_TRAINING:
                self.fraction = None
                self.numbers = ""
                self._pace = ""
                self._recent.clear()
        elif event["kind"] == "progress" and event["fraction"] is not None:
            self.fraction = event["fraction"]
        elif event["kind"] == "step":
            self._on_step(event)

    def _on_step(self, step: Event) -> None:
        self.fraction = step["fraction"]
        if "valid_loss" in step:
            self._valid = f"  valid {step['valid_loss']:.3f}"
        # A validation's time is in its step's fraction but not in its seconds, which would look like a burst of speed.
        if "valid_loss" not in step or not self._pace:
            self._measure_pace(step)
        self.numbers = f"step {step['step']:,}  loss {step['loss']:.3f}{self._valid}{self._pace}"

    def _measure_pace(self, step: Event) -> None:
        self._recent.append(step)
        first = self._recent[0]
        seconds = step["seconds"] - first["seconds"]
        if seconds > 0:
            left = (1 - step["fraction"]) * seconds / max(step["fraction"] - first["fraction"], 1e-12)
            if step["budget_seconds"]:  # Small data can end the run sooner.
                left = min(left, step["budget_seconds"] - step["seconds"])
            speed = format_count((step["tokens"] - first["tokens"]) / seconds)
            self._pace = f"  {speed} tokens/s  {format_seconds(left)} left"

    @property
    def percent(self) -> str:
        return "" if self.fraction is None else f"{self.fraction:.0%}"


class _Display:
    """A sink for events, which updates a progress bar if it has one, and otherwise prints a line now and then."""

    def __init__(self, progress: Progress | None, show_phases: bool) -> None:
        self._progress = progress
        self._show_phases = show_phases
        self._status = _Status()
        self._task = progress.add_task("", total=None, percent="", numbers="") if progress else None
        self._phases_shown: set[str] = set()
        self._last_line_at = time.monotonic()
        self._reading_notices = 0
        self._has_shown_a_step = False

    def __call__(self, event: Event) -> None:
        status = self._status
        status.update(event)
        if event["kind"] == "notice":
            self._notice(event["text"])
        elif event["kind"] == "say":
            self._line(event["text"])
        elif self._progress and self._task is not None:
            self._progress.tasks[0].total = None if status.fraction is None else 1
            self._progress.update(
                self._task,
                description=status.phase,
                completed=status.fraction or 0,
                percent=status.percent,
                numbers=status.numbers,
            )
        elif event["kind"] == "phase":
            if self._show_phases and status.phase not in self._phases_shown:
                self._phases_shown.add(status.phase)
                self._line(f"[{status.phase}]")
        elif self._line_is_due(event):
            self._line(f"[{status.phase}] {status.percent}  {status.numbers}".rstrip())

    def _line_is_due(self, event: Event) -> bool:
        if event["kind"] == "step" and (not self._has_shown_a_step or "valid_loss" in event):
            self._has_shown_a_step = True
            return True
        return time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES

    def _notice(self, text: str) -> None:
        is_reading = self._status.phase in _READING_PHASES
        if is_reading:
            self._reading_notices += 1
        if not is_reading or self._reading_notices < _MOST_NOTICES:
            self._line(f"Notice: {text}", "bold yellow")
        elif self._reading_notices == _MOST_NOTICES:
            self._line("Further notices about files are not shown. A run keeps them in notices.jsonl.", "yellow")

    def _line(self, text: str, style: str = "") -> None:
        self._last_line_at = time.monotonic()
        with suppress(OSError):  # A closed terminal or pipe is no reason to lose a run.
            if self._progress:
                self._progress.console.print(Text(printable(text), style), soft_wrap=True)
            elif sys.stderr:  # With none, `print` would write among the results.
                print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def display(*, live: bool = True) -> Iterator[Sink]:
    """Yields a sink that shows events.

    Without `live`, only messages are shown, for commands whose results go to the same terminal.
    """
    console = Console(stderr=True) if live else None
    if not (console and console.is_terminal and console.is_interactive and sys.stderr and sys.stderr.isatty()):
        yield _Display(None, show_phases=live)
        return
    columns = (
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[percent]} {task.fields[numbers]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as progress:
        yield _Display(progress, show_phases=True)
