"""Lets work say what it is doing. Events are plain dicts, so they can cross a pipe as JSON."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Event = dict[str, Any]
Sink = Callable[[Event], None]


class Reporter:
    """Sends events to a sink: the display, a supervisor's pipe, or by default nowhere."""

    def __init__(self, sink: Sink | None = None) -> None:
        self._sink = sink
        self._noticed: set[str] = set()
        self._collections: list[dict[str, None]] = []
        self.should_stop: Callable[[], bool] = lambda: False  # For long waits, which a signal must cut short.

    def emit(self, kind: str, **fields: Any) -> None:
        if self._sink:
            self._sink({"kind": kind, **fields})

    def phase(self, name: str, *, opaque: bool = False, trying: str | None = None, unsaved: bool = False) -> None:
        """Starts a named phase.

        An opaque phase is one long call that can't report, so CPU or I/O activity counts as its progress.
        `trying` names an automatic choice to give up if the worker fails in this phase.
        With `unsaved` work, a stop waits for the worker to save; otherwise it ends the worker at once.
        """
        self.emit("phase", name=name, opaque=opaque, trying=trying, unsaved=unsaved)

    def progress(self, fraction: float | None = None) -> None:
        """Says that the phase has moved on, and how far if that is known."""
        self.emit("progress", fraction=fraction)

    def notice(self, text: str) -> None:
        """Tells the user something, once however often the data is read."""
        if text not in self._noticed:
            self._noticed.add(text)
            self.emit("notice", text=text)

    def left_out(self, text: str) -> None:
        """Gives a notice of text that doesn't reach the model. The cache keeps it, and gives it again with the data."""
        for collection in self._collections:
            collection[text] = None
        self.notice(text)

    @contextmanager
    def collecting_left_out(self) -> Iterator[dict[str, None]]:
        """Gives a dict whose keys will be the texts of `left_out`, in order, even those that were shown before."""
        self._collections.append({})
        try:
            yield self._collections[-1]
        finally:
            self._collections.pop()

    def say(self, text: str) -> None:
        """Gives ordinary information, where a notice would ask for attention."""
        self.emit("say", text=text)
