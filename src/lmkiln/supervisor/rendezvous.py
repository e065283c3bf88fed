"""Brings together the ranks that torchrun or srun started. Each runs the command, and rank 0 owns the run folder.

The ranks talk through small files in a shared folder, which a run on several nodes needs anyway. torch's TCPStore
and FileStore can't serve here: a supervisor imports no torch, so that it outlives whatever torch does, and srun starts
no store and names no port for one. The files also stay readable after rank 0 or the process group has died, which
is when the ranks need them to name the cause. The process group itself is set up by torch, in the workers.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import RankInfo, SharedNotes
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.launchers import run_as_rank
from lmkiln.supervisor.peers import NO_SIGN_OF_LIFE
from lmkiln.supervisor.restarts import failure_of
from lmkiln.supervisor.watchdog import Signals
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Reporter, Sink
from lmkiln.util.files import name_for, remove, remove_if_empty

Result = dict[str, Any]
_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.25
# Rank 0 stays this long at its end, so that a rank that started late can still read the result.
_SECONDS_FOR_LATE_RANKS = 10
_SECONDS_AFTER_A_FAILURE = 1


def run_on_all_ranks(
    rank_info: RankInfo, out: str | None, timeout: float, sink: Sink, lead: Callable[[RankInfo], Result]
) -> Result:
    """Calls `lead` on rank 0, while the other ranks run its job. Every rank returns its result, or raises its error."""
    registry = SharedNotes(_registry_folder(out))
    try:
        registry.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't make the run folder {registry.folder.parent}: {error.strerror}. Give another --out."
        ) from None
    if rank_info.rank == 0:
        return _lead(rank_info, registry, lead)
    return _Follower(rank_info, timeout, sink).follow(registry)


def _registry_folder(out: str | None) -> Path:
    """Returns a folder that every rank of this launch can name without having heard from the others."""
    if out:
        return Path(out).expanduser().absolute() / ".ranks"
    launch = [os.environ.get(name) for name in _LAUNCH_VARIABLES]
    return Path("runs", f".ranks-{name_for(launch)}").absolute()


def _lead(rank_info: RankInfo, registry: SharedNotes, lead: Callable[[RankInfo], Result]) -> Result:
    """Makes a new folder for this launch's notes, so that no note of an earlier launch can mislead a rank."""
    rank_info = replace(rank_info, notes=str(registry.folder / uuid.uuid4().hex))
    notes = rank_info.shared_notes
    notes.folder.mkdir()
    done = threading.Event()
    threading.Thread(target=_answer_requests, args=(registry, notes, done), daemon=True, name="rendezvous").start()
    ending: Result = {"status": 1, "message": "Rank 0 failed. Its own output has the cause."}
    try:
        ending = {"result": lead(rank_info)}
        return dict(ending["result"])
    except LmkilnError as error:
        ending = {"status": error.status, "message": str(error)}
        raise
    finally:
        notes.post("ending", ending)
        have_all_left = _wait_for_ranks_to_leave(notes, rank_info.size)
        done.set()
        if have_all_left:
            remove(notes.folder)
            remove_if_empty(registry.folder)


def _answer_requests(registry: SharedNotes, notes: SharedNotes, done: threading.Event) -> None:
    """Tells each rank that asks where this launch's notes are, and keeps rank 0's heartbeat going."""
    beats = 0
    while not done.wait(_HEARTBEAT_SECONDS):
        beats += 1
        notes.post("alive", beats)
        for request in registry.folder.glob("request-*"):
            registry.post(request.name.replace("request", "answer"), notes.folder.name)
            remove(request)


def _wait_for_ranks_to_leave(notes: SharedNotes, size: int) -> bool:
    """Returns whether they all left in time."""
    has_failed = notes.read("failed") not in (None, "stopped")
    deadline = time.monotonic() + (_SECONDS_AFTER_A_FAILURE if has_failed else _SECONDS_FOR_LATE_RANKS)
    while not all(notes.read(f"left-{rank}") for rank in range(1, size)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


@dataclass
class _Follower:
    """A rank other than 0. It runs the job that rank 0 posts, and ends as rank 0 does."""

    rank_info: RankInfo
    timeout: float
    sink: Sink
    signals: Signals = field(default_factory=Signals)

    def follow(self, registry: SharedNotes) -> Result:
        with self.signals.caught():
            self._join(registry)
            try:
                ending = self._run_posted_job()
            finally:
                self.rank_info.shared_notes.post(f"left-{self.rank_info.rank}", True)
        if "result" in ending:
            return dict(ending["result"])
        if ending["status"] > 128:
            raise Stopped(ending["message"], ending["status"] - 128)
        error_class = InputError if ending["status"] == InputError.status else LmkilnError
        raise error_class(ending["message"])

    def _join(self, registry: SharedNotes) -> None:
        """Asks rank 0 where this launch's notes are."""
        Reporter(self.sink).say(f"Rank {self.rank_info.rank} is waiting for rank 0.")
        key = f"{self.rank_info.rank}-{uuid.uuid4().hex}"
        registry.post(f"request-{key}", True)
        absent = "never arrived. Check that it started, and that --out is on a file system that all nodes share."
        name = self._wait_for(lambda: registry.read(f"answer-{key}"), lambda: None, absent)
        remove(registry.folder / f"answer-{key}")
        self.rank_info = replace(self.rank_info, notes=str(registry.folder / name))

    def _run_posted_job(self) -> Any:
        """Runs rank 0's job, if it posts one, and returns the note on how rank 0 ended."""
        notes = self.rank_info.shared_notes

        def heartbeat() -> Any:
            return notes.read("alive")

        self._wait_for(lambda: notes.read("job") or notes.read("ending"), heartbeat, NO_SIGN_OF_LIFE)
        if job := notes.read("job"):
            run = RunFolder(Path(job["run"]))
            outcome = run_as_rank(job, self.rank_info, run, self.timeout, self.sink, self.signals)
            if outcome.kind not in ("result", "stopped"):
                raise failure_of(outcome, run)
        return self._wait_for(lambda: notes.read("ending"), heartbeat, NO_SIGN_OF_LIFE, stoppable=False)

    def _wait_for(
        self, read: Callable[[], Any], heartbeat: Callable[[], Any], problem: str, stoppable: bool = True
    ) -> Any:
        """Returns what `read` finds. It gives up once the heartbeat has stood still for the timeout."""
        last_beat = None
        waited = 0.0
        while not (found := read()):
            if self.signals.received and stoppable:
                raise Stopped("Stopped, before training began.", self.signals.received[0])
            time.sleep(_POLL_SECONDS)
            beat = heartbeat()
            waited = waited + _POLL_SECONDS if beat == last_beat else 0
            last_beat = beat
            if waited > self.timeout:
                raise LmkilnError(f"Rank {self.rank_info.rank} waited {self.timeout:.0f} s, but rank 0 {problem}")
        return found
