"""Under torchrun or srun, every rank runs the command. Rank 0 owns the run folder, and the others follow it."""

import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import Board, RankInfo
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.launchers import Sink, as_rank
from lmkiln.supervisor.peers import NO_SIGN_OF_LIFE
from lmkiln.supervisor.restarts import failure_of
from lmkiln.supervisor.watchdog import Signals
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, remove, remove_if_empty

_SECONDS_FOR_LATECOMERS = 10


def gathered(
    rank_info: RankInfo, out: str | None, timeout: float, sink: Sink, lead: Callable[[RankInfo], dict[str, Any]]
) -> dict[str, Any]:
    """Rank 0 calls `lead`. Every rank returns its result, or raises its error."""
    launch = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")]
    door = Board(
        Path(out).expanduser().absolute() / ".ranks" if out else Path("runs", f".ranks-{name_for(launch)}").absolute()
    )
    try:
        door.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't make the run folder {door.folder.parent}: {error.strerror}. Give another --out."
        ) from None
    return _follow(rank_info, door, timeout, sink) if rank_info.rank else _lead(rank_info, door, lead)


def _lead(rank_info: RankInfo, door: Board, lead: Callable[[RankInfo], dict[str, Any]]) -> dict[str, Any]:
    """Each launch has a new board, which a rank learns of by knocking, so that no old note can mislead it."""
    rank_info = replace(rank_info, notes=str(door.folder / uuid.uuid4().hex))
    board, done = rank_info.board, threading.Event()
    board.folder.mkdir()

    def answer() -> None:
        beats = 0
        while not done.wait(0.25):
            board.post("alive", beats := beats + 1)
            for knock in door.folder.glob("knock-*"):
                door.post(knock.name.replace("knock", "answer"), board.folder.name)
                remove(knock)

    threading.Thread(target=answer, daemon=True, name="door").start()
    ending: dict[str, Any] = {"status": 1, "message": "Rank 0 failed. Its own output has the cause."}
    try:
        ending = {"result": lead(rank_info)}
        return dict(ending["result"])
    except LmkilnError as error:
        ending = {"status": error.status, "message": str(error)}
        raise
    finally:
        board.post("ending", ending)
        deadline = time.monotonic() + (1 if board.read("failed") not in (None, "stopped") else _SECONDS_FOR_LATECOMERS)
        while (
            not (all_left := all(board.read(f"left-{n}") for n in range(1, rank_info.size)))
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        done.set()
        if all_left:
            remove(board.folder)
            remove_if_empty(door.folder)


def _follow(rank_info: RankInfo, door: Board, timeout: float, sink: Sink) -> dict[str, Any]:
    signals, key = Signals(), f"{rank_info.rank}-{uuid.uuid4().hex}"

    def wait_for(read: Callable[[], Any], pulse: Callable[[], Any], problem: str, stoppable: bool = True) -> Any:
        last, waited = None, 0.0
        while not (found := read()):
            if signals.received and stoppable:
                raise Stopped("Stopped, before training began.", signals.received[0])
            time.sleep(0.1)
            last, waited = (now := pulse()), waited + 0.1 if now == last else 0
            if waited > timeout:
                raise LmkilnError(f"Rank {rank_info.rank} waited {timeout:.0f} s, but rank 0 {problem}")
        return found

    with signals.caught():
        Reporter(sink).say(f"Rank {rank_info.rank} is waiting for rank 0.")
        door.post(f"knock-{key}", True)
        absent = "never arrived. Check that it started, and that --out is on a file system that all nodes share."
        rank_info = replace(
            rank_info, notes=str(door.folder / wait_for(lambda: door.read(f"answer-{key}"), lambda: None, absent))
        )
        remove(door.folder / f"answer-{key}")
        board, gone = rank_info.board, NO_SIGN_OF_LIFE
        try:
            wait_for(lambda: board.read("job") or board.read("ending"), lambda: board.read("alive"), gone)
            if job := board.read("job"):
                outcome = as_rank(job, rank_info, RunFolder(Path(job["run"])), timeout, sink, signals)
                if outcome.kind not in ("result", "stopped"):
                    raise failure_of(outcome, RunFolder(Path(job["run"])))
            ending = wait_for(lambda: board.read("ending"), lambda: board.read("alive"), gone, stoppable=False)
        finally:
            board.post(f"left-{rank_info.rank}", True)
    if "result" in ending:
        return dict(ending["result"])
    if ending["status"] > 128:
        raise Stopped(ending["message"], ending["status"] - 128)
    raise (InputError if ending["status"] == 2 else LmkilnError)(ending["message"])
