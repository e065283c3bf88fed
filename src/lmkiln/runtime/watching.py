"""Watches one worker to its end: no wait without a name and a deadline."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lmkiln.events import Event
from lmkiln.runtime.channel import STOP
from lmkiln.runtime.process import WorkerProcess

_TICK = 0.1
_LONGEST_COUNTED_TICK = 1.0  # A longer gap means that this process slept too.
_SECONDS_BETWEEN_LOOKS = 0.5
_OPAQUE_PHASE_SECONDS = 3600  # Even a busy opaque phase has a deadline: an endless loop is busy too.


@dataclass
class Outcome:
    kind: Literal["result", "error", "stopped", "crash", "killed", "stall"]
    value: Any = None  # The result, the error event, or the signal's number.
    phase: str = ""
    trying: str | None = None
    cause: str = ""
    detail: str = ""
    short_of_memory: bool = False

    def describe(self) -> str:
        if self.kind == "stall":
            return f'The run stalled in the phase "{self.phase}": {self.cause}.'
        return f'The worker {self.cause} in the phase "{self.phase}".'


@dataclass
class Signals:
    received: list[int] = field(default_factory=list)

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Only the main thread can have handlers. Elsewhere, signals stay the caller's business."""
        main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM, *([signal.SIGBREAK] if hasattr(signal, "SIGBREAK") else [])]
        earlier = {n: signal.signal(n, lambda number, _: self.received.append(number)) for n in numbers if main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)


def watch(job: dict[str, Any], log: Path, timeout: float, sink: Callable[[Event], None], signals: Signals) -> Outcome:
    worker = WorkerProcess(job, log)
    try:
        return _Watch(worker, timeout, sink, signals).until_the_end()
    finally:
        worker.end()


@dataclass
class _Watch:
    worker: WorkerProcess
    timeout: float
    sink: Callable[[Event], None]
    signals: Signals
    phase: Event = field(default_factory=lambda: {"name": "starting", "opaque": True, "trying": None, "unsaved": False})
    silent: float = 0.0  # Seconds since the last event.
    idle: float = 0.0  # Seconds since the last event or, in an opaque phase, sign of work.
    asked_to_stop: bool = False

    def until_the_end(self) -> Outcome:
        then = looked = time.monotonic()
        while True:
            event = self.worker.next_event(_TICK)
            now = time.monotonic()
            gap, then = min(now - then, _LONGEST_COUNTED_TICK), now
            self.silent, self.idle = (0, 0) if event else (self.silent + gap, self.idle + gap)
            if now - looked > _SECONDS_BETWEEN_LOOKS:
                looked = now
                self.worker.note_memory()
                if self.phase["opaque"] and self.worker.is_working():
                    self.idle = 0
            outcome = self._on_event(event) if event else self._on_silence()
            if outcome := outcome or self._on_signals():
                outcome.phase, outcome.trying = self.phase["name"], self.phase["trying"]
                return outcome

    def _on_event(self, event: Event) -> Outcome | None:
        if event["kind"] == "result":
            if event["value"] is None:
                return Outcome("stopped", next(iter(self.signals.received), signal.SIGTERM))
            return Outcome("result", event["value"])
        if event["kind"] == "error":
            return Outcome("error", event)
        if event["kind"] == "crash":
            return Outcome("crash", cause=f"failed ({event['cause']})", detail=self.worker.log_tail())
        if event["kind"] == "phase":
            self.phase = event
        self.sink(event)
        return None

    def _on_silence(self) -> Outcome | None:
        if (status := self.worker.exit_status()) is not None:
            return self._on_exit(status)
        if self.idle > self.timeout or self.silent > max(_OPAQUE_PHASE_SECONDS, 12 * self.timeout):
            seconds = self.idle if self.idle > self.timeout else self.silent
            stacks = f"The worker's stacks:\n{self.worker.stacks()}"
            return Outcome("stall", cause=f"no progress for {seconds:.0f} s", detail=stacks)
        return None

    def _on_exit(self, status: int) -> Outcome:
        if self.signals.received or status in (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGTERM):
            return Outcome("stopped", next(iter(self.signals.received), abs(status) % 128))
        names = {number.value: number.name for number in signal.Signals}
        if names.get(-status) == "SIGKILL":
            short = self.worker.was_short_of_memory
            cause = "was killed by SIGKILL" + (", probably for lack of memory," if short else "")
            return Outcome("killed", cause=cause, short_of_memory=short)
        cause = f"crashed with {names[-status]}" if -status in names else f"ended with status {status}"
        return Outcome("crash", cause=cause, detail=self.worker.log_tail())

    def _on_signals(self) -> Outcome | None:
        received = self.signals.received
        if not received:
            return None
        # A scheduler may send SIGTERM more than once. Only a person's second Ctrl-C gives up on saving.
        if signal.SIGINT in received[1:] or not self.phase["unsaved"]:
            return Outcome("stopped", received[0])
        if not self.asked_to_stop:
            self.asked_to_stop = True
            self.sink({"kind": "say", "text": "Saving, then stopping. Ctrl-C again ends at once."})
            self.worker.send(STOP)
        return None
