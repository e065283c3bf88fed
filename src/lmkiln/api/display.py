"""Shows events on standard error: live in a terminal, and as plain lines elsewhere."""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from lmkiln.config.units import format_count, format_seconds
from lmkiln.util.events import Event

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")  # As Python holds one in a file's name.
_SECONDS_BETWEEN_LINES = 10
_MOST_NOTICES = 40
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
    """Text from data or a model must not be able to steer the terminal. A byte that is not UTF-8 shows as \\xe9."""
    text = _STRAY_BYTE.sub(lambda found: f"\\x{ord(found[0]) - 0xDC00:x}", text)
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


class _Status:
    """What the events so far add up to."""

    def __init__(self) -> None:
        self.phase, self.numbers = "", ""
        self.fraction: float | None = None
        self._recent: deque[Event] = deque(maxlen=30)
        self._valid = ""

    def update(self, event: Event) -> None:
        if event["kind"] == "phase":
            self.phase = event["name"]
            if self.phase not in _WITHIN_TRAINING:
                self.fraction, self.numbers = None, ""
                self._recent.clear()
        elif event["kind"] == "progress" and event["fraction"] is not None:
            self.fraction = event["fraction"]
        elif event["kind"] == "step":
            self._on_step(event)

    def _on_step(self, step: Event) -> None:
        self._recent.append(step)
        first, self.fraction = self._recent[0], step["fraction"]
        self._valid = f"  valid {step['valid_loss']:.3f}" if "valid_loss" in step else self._valid
        self.numbers = f"step {step['step']:,}  loss {step['loss']:.3f}{self._valid}"
        if (seconds := step["seconds"] - first["seconds"]) > 0:
            left = (1 - step["fraction"]) * seconds / max(step["fraction"] - first["fraction"], 1e-12)
            if step["budget_seconds"]:  # Small data can end the run sooner.
                left = min(left, step["budget_seconds"] - step["seconds"])
            speed = format_count((step["tokens"] - first["tokens"]) / seconds)
            self.numbers += f"  {speed} tokens/s  {format_seconds(left)} left"

    @property
    def percent(self) -> str:
        return "" if self.fraction is None else f"{self.fraction:.0%}"


class _Display:
    def __init__(self, progress: Progress | None, show_phases: bool) -> None:
        self._progress, self._show_phases, self._status = progress, show_phases, _Status()
        self._task = progress.add_task("", total=None, percent="", numbers="") if progress else None
        self._phases_shown: set[str] = set()
        self._line_at, self._notices, self._stepped = time.monotonic(), 0, False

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
        if event["kind"] == "step" and (not self._stepped or "valid_loss" in event):
            self._stepped = True
            return True
        return time.monotonic() - self._line_at >= _SECONDS_BETWEEN_LINES

    def _notice(self, text: str) -> None:
        # Reading can give one notice a file, for thousands of files.
        self._notices += self._status.phase in ("reading", "tokenizing", "")
        if self._notices < _MOST_NOTICES or self._status.phase not in ("reading", "tokenizing", ""):
            self._line(f"Notice: {text}", "bold yellow")
        elif self._notices == _MOST_NOTICES:
            self._line("Further notices about files are not shown. A run keeps them in notices.jsonl.", "yellow")

    def _line(self, text: str, style: str = "") -> None:
        self._line_at = time.monotonic()
        with suppress(OSError):  # A closed terminal or pipe is no reason to lose a run.
            if self._progress:
                self._progress.console.print(Text(printable(text), style), soft_wrap=True)
            elif sys.stderr:  # With none, `print` would write among the results.
                print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def display(*, live: bool = True) -> Iterator[Callable[[Event], None]]:
    """Without `live`, only messages are shown, for commands whose results go to the same terminal."""
    console = Console(stderr=True)
    if not (live and console.is_terminal and console.is_interactive and sys.stderr and sys.stderr.isatty()):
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
