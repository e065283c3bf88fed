"""Watches one worker to its end, so that there is no wait without a name and a deadline."""

import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import RankInfo
from lmkiln.supervisor.channel import STOP
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.peers import Peers
from lmkiln.supervisor.process import WorkerProcess
from lmkiln.util.events import Event, Sink
from lmkiln.util.signals import handling_signals

_POLL_SECONDS = 0.1
_LONGEST_COUNTED_GAP = 1.0  # A longer gap means that this process slept too.
_SECONDS_BETWEEN_LOOKS = 0.5
_OPAQUE_PHASE_SECONDS = 3600  # Even a busy opaque phase has a deadline: an endless loop is busy too.
_TIMEOUTS_IN_AN_OPAQUE_PHASE = 12  # With the default timeout of 5 minutes, that is the same hour.
# A stack with one of these frames belongs to a worker that waits for other ranks.
_WAITING_FOR_RANKS = re.compile(
    r"distributed_c10d\.py|_fsdp_collectives\.py|distributed.group\.py|_once_prepared|_wait_for_downloads"
)
_ABORTED_FOR_MEMORY = re.compile(r"bad_alloc|out of memory|memory allocation of \d+ bytes failed")  # C++, CUDA, Rust.


@dataclass
class Signals:
    """Collects the signals that ask a run to stop, so that its supervisor can have the worker save first."""

    received: list[int] = field(default_factory=list)

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Collects them within the block. Outside the main thread, signals stay the caller's business."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGBREAK"):  # Windows has it.
            numbers.append(signal.SIGBREAK)
        with handling_signals(dict.fromkeys(numbers, self._receive)):
            yield

    def first(self, default: int) -> int:
        return self.received[0] if self.received else default

    def _receive(self, number: int, _frame: object) -> None:
        self.received.append(number)


def watch(job: dict[str, Any], log: Path, timeout: float, sink: Sink, signals: Signals) -> Outcome:
    """Runs the job in a new worker, passes its events to `sink`, and returns how it ended."""
    worker = WorkerProcess(job, log)
    peers = Peers(RankInfo(**job["rank_info"])) if "rank_info" in job else None
    try:
        outcome = _Watchdog(worker, timeout, sink, signals, peers).run()
        return peers.conclude(outcome) if peers else outcome
    finally:
        worker.end()


@dataclass
class _Watchdog:
    """Follows a worker's events. Each `_on_` method returns an outcome if the watch is over, and otherwise None."""

    worker: WorkerProcess
    timeout: float
    sink: Sink
    signals: Signals
    peers: Peers | None
    phase: Event = field(default_factory=lambda: {"name": "starting", "opaque": True, "trying": None, "unsaved": False})
    silent: float = 0.0  # Seconds since the last event.
    idle: float = 0.0  # Seconds since the last event or, in an opaque phase, sign of work.
    asked_to_stop: bool = False
    looks_since_a_peer_failed: int = 0
    peers_asked_at: float = 0.0

    def run(self) -> Outcome:
        polled_at = time.monotonic()
        looked_at = polled_at
        while True:
            event = self.worker.next_event(_POLL_SECONDS)
            now = time.monotonic()
            if event:
                self.silent = 0
                self.idle = 0
            else:
                gap = min(now - polled_at, _LONGEST_COUNTED_GAP)
                self.silent += gap
                self.idle += gap
            polled_at = now
            if now - looked_at > _SECONDS_BETWEEN_LOOKS:
                looked_at = now
                self._look()
            if self.peers and not self.idle:
                self.peers.record_progress()
            outcome = self._on_event(event) if event else self._on_silence()
            outcome = outcome or self._on_signals() or self._on_peers()
            if outcome:
                outcome.phase = self.phase["name"]
                outcome.trying = self.phase["trying"] if outcome.blames_the_tried_choice() else None
                return outcome

    def _look(self) -> None:
        """Makes the checks that cost too much for every event."""
        self.worker.note_memory()
        if self.phase["opaque"] and self.worker.is_working():
            self.idle = 0
        if self.peers and self.peers.failure():
            self.looks_since_a_peer_failed += 1

    def _on_event(self, event: Event) -> Outcome | None:
        if event["kind"] == "result":
            if event["value"] is None:
                return Outcome("stopped", self.signals.first(signal.SIGTERM))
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
        status = self.worker.exit_status()
        if status is not None:
            return self._on_exit(status)
        if self.silent > max(_OPAQUE_PHASE_SECONDS, _TIMEOUTS_IN_AN_OPAQUE_PHASE * self.timeout):
            return self._stall(self.silent)
        if self._are_peers_working():
            self.silent = 0
            self.idle = 1e-9  # Zero would count as progress of this rank's own, and two idle ranks would wait for ever.
        return self._stall(self.idle) if self.idle > self.timeout else None

    def _are_peers_working(self) -> bool:
        """Asks only after some idle time, and only now and then, since that costs a read for every rank."""
        if not self.peers or self.idle <= min(self.timeout / 2, 10):
            return False
        if time.monotonic() - self.peers_asked_at <= min(self.timeout / 4, 5):
            return False
        self.peers_asked_at = time.monotonic()
        return self.peers.have_progressed()

    def _stall(self, seconds: float) -> Outcome:
        is_frozen = self.worker.is_frozen()  # Asking for the stacks wakes it.
        stacks = self.worker.stacks()
        cause = f"no progress for {seconds:.0f} s"
        if is_frozen:
            cause += ", frozen by a signal"
        waiting = not is_frozen and bool(_WAITING_FOR_RANKS.search(stacks))
        return Outcome("stall", cause=cause, detail=f"The worker's stacks:\n{stacks}", was_waiting=waiting)

    def _on_peers(self) -> Outcome | None:
        """Ends this rank once another has failed.

        It waits for the second look, so that this worker's own end, if that is the cause, is seen first.
        """
        if not self.peers or self.looks_since_a_peer_failed < 2:
            return None
        return self._stall(self.idle) if self.peers.failure() == "stall" else Outcome("crash", was_waiting=True)

    def _on_exit(self, status: int) -> Outcome:
        if self.signals.received or status in (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGTERM):
            return Outcome("stopped", self.signals.first(abs(status) % 128))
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
