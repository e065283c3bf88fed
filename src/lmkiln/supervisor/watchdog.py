"""Watches one worker to its end: no wait without a name and a deadline."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import RankInfo
from lmkiln.supervisor.channel import STOP
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.peers import Peers
from lmkiln.supervisor.process import WorkerProcess
from lmkiln.util.events import Event

_TICK = 0.1
_LONGEST_COUNTED_TICK = 1.0  # A longer gap means that this process slept too.
_SECONDS_BETWEEN_LOOKS = 0.5
_OPAQUE_PHASE_SECONDS = 3600  # Even a busy opaque phase has a deadline: an endless loop is busy too.
_WAITING_FOR_RANKS = re.compile(r"distributed_c10d\.py|_fsdp_collectives\.py|distributed.group\.py|in _once_prepared")
_ABORTED_FOR_MEMORY = re.compile(r"bad_alloc|out of memory|memory allocation of \d+ bytes failed")  # C++, CUDA, Rust.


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
    worker, peers = WorkerProcess(job, log), Peers(RankInfo(**job["rank_info"])) if "rank_info" in job else None
    try:
        outcome = _Watch(worker, timeout, sink, signals, peers).until_the_end()
        return peers.conclude(outcome) if peers else outcome
    finally:
        worker.end()


@dataclass
class _Watch:
    worker: WorkerProcess
    timeout: float
    sink: Callable[[Event], None]
    signals: Signals
    peers: Peers | None
    phase: Event = field(default_factory=lambda: {"name": "starting", "opaque": True, "trying": None, "unsaved": False})
    silent: float = 0.0  # Seconds since the last event.
    idle: float = 0.0  # Seconds since the last event or, in an opaque phase, sign of work.
    asked_to_stop: bool = False
    looks_since_a_peer_failed: int = 0
    peers_asked: float = 0.0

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
                self.looks_since_a_peer_failed += bool(self.peers and self.peers.failure())
            if self.peers and not self.idle:
                self.peers.advanced()
            outcome = self._on_event(event) if event else self._on_silence()
            if outcome := outcome or self._on_signals() or self._on_peers():
                outcome.phase = self.phase["name"]
                outcome.trying = self.phase["trying"] if outcome.speaks_against_the_choice() else None
                return outcome

    def _on_event(self, event: Event) -> Outcome | None:
        if event["kind"] == "result":
            if event["value"] is None:
                return Outcome("stopped", next(iter(self.signals.received), signal.SIGTERM))
            return Outcome("result", event["value"])
        if event["kind"] == "error":
            return Outcome("error", event)
        if event["kind"] == "crash":
            log = self.worker.log_tail()
            detail = log if event["may_be_a_bug"] else ""
            if event["short_of_memory"]:
                cause = f"ran out of memory ({event['cause']})"
                return Outcome("crash", cause=cause, detail=detail, short_of_memory=True)
            waiting = _WAITING_FOR_RANKS.search(log.rpartition("Traceback")[2])
            return Outcome("crash", cause=f"failed ({event['cause']})", detail=detail, was_waiting=bool(waiting))
        if event["kind"] == "phase":
            self.phase = event
        self.sink(event)
        return None

    def _on_silence(self) -> Outcome | None:
        if (status := self.worker.exit_status()) is not None:
            return self._on_exit(status)
        if self.silent > max(_OPAQUE_PHASE_SECONDS, 12 * self.timeout):
            return self._stall(self.silent)
        # Peers are asked only now and then: a look costs a read for every rank.
        if (
            self.peers
            and self.idle > min(self.timeout / 2, 10)
            and self.peers_asked + min(self.timeout / 4, 5) < time.monotonic()
        ):
            self.peers_asked = time.monotonic()
            if self.peers.have_advanced():
                self.idle, self.silent = 1e-9, 0
        return self._stall(self.idle) if self.idle > self.timeout else None

    def _stall(self, seconds: float) -> Outcome:
        is_frozen, stacks = self.worker.is_frozen(), self.worker.stacks()
        cause = f"no progress for {seconds:.0f} s" + ", frozen by a signal" * is_frozen
        waiting = not is_frozen and bool(_WAITING_FOR_RANKS.search(stacks))
        return Outcome("stall", cause=cause, detail=f"The worker's stacks:\n{stacks}", was_waiting=waiting)

    def _on_peers(self) -> Outcome | None:
        """From the second look on, so that this worker's own end, if it is the cause, is seen first."""
        if not self.peers or self.looks_since_a_peer_failed < 2:
            return None
        return self._stall(self.idle) if self.peers.failure() == "stall" else Outcome("crash", was_waiting=True)

    def _on_exit(self, status: int) -> Outcome:
        if self.signals.received or status in (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGTERM):
            return Outcome("stopped", next(iter(self.signals.received), abs(status) % 128))
        names = {number.value: number.name for number in signal.Signals}
        if names.get(-status) == "SIGKILL":
            short = self.worker.was_short_of_memory
            cause = "was killed by SIGKILL" + (", probably for lack of memory," if short else "")
            return Outcome("killed", cause=cause, short_of_memory=short)
        cause = f"crashed with {names[-status]}" if -status in names else f"ended with status {status}"
        detail = self.worker.log_tail()
        if status == -signal.SIGABRT and _ABORTED_FOR_MEMORY.search(detail):
            return Outcome("crash", cause=f"{cause}, for lack of memory,", detail=detail, short_of_memory=True)
        return Outcome("crash", cause=cause, detail=detail)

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
