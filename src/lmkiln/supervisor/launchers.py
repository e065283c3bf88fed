"""One attempt at a job: in a worker, in a worker for each local rank, or in this very process."""

import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import RankInfo
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.watchdog import Signals, watch
from lmkiln.util import machine
from lmkiln.util.errors import LmkilnError, Unreachable
from lmkiln.util.events import Event, Reporter

Sink = Callable[[Event], None]


def run_job(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    """Does the job in this process, which is a worker or, with the inline launcher, the user's own."""
    from lmkiln.supervisor import commands, slurm
    from lmkiln.training import jobs

    try:
        return jobs.run(job, reporter, should_stop)
    except Unreachable as error:
        if job["kind"] != "train":
            raise
        run = RunFolder(Path(job["run"]))
        if not run.plan():
            raise
        # The address has worked before, so this is no mistake of the user's.
        slurm.ask_for_requeue(run)
        resume = f"lmkiln resume {commands.quoted(run.path)}"
        raise LmkilnError(f"{error}\nTo go on from the last checkpoint: {resume}") from None


def as_rank(
    job: dict[str, Any], rank_info: RankInfo, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Outcome:
    def only_waiting(event: Event) -> None:
        """Rank 0 tells the rest."""
        if event["kind"] == "phase" and event["name"].startswith("waiting"):
            sink({"kind": "say", "text": f"Rank {rank_info.rank} is {event['name']}."})

    job = job | {"rank_info": asdict(rank_info), "threads": machine.thread_share(rank_info.local_size)}
    return watch(job, run.log_of(rank_info.rank), timeout, only_waiting if rank_info.rank else sink, signals)


def local_ranks(
    job: dict[str, Any], count: int, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Outcome:
    if count == 1:
        return watch(job, run.log, timeout, sink, signals)
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as notes,
        ThreadPoolExecutor(count) as pool,
    ):
        seats = (RankInfo(rank, count, rank, count, notes=notes) for rank in range(count))
        ranks = [pool.submit(as_rank, job, rank_info, run, timeout, sink, signals) for rank_info in seats]
        while wait(ranks, 0.1).not_done:  # On Windows, an endless wait would not see Ctrl-C.
            pass
        return next(iter([rank.result() for rank in ranks]))


def inline(job: dict[str, Any], sink: Sink) -> Outcome:
    """With no supervisor: an exception is the caller's own, and nothing restarts or falls back."""
    received, unsaved = list[int](), False

    def tell(event: Event) -> None:
        nonlocal unsaved
        unsaved = event["unsaved"] if event["kind"] == "phase" else unsaved
        sink(event)

    def on_signal(number: int, _frame: object) -> None:
        received.append(number)
        if not unsaved or signal.SIGINT in received[1:]:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        result = run_job(job | {"inline": True}, Reporter(tell), lambda: bool(received))
    except KeyboardInterrupt:
        return Outcome("stopped", next(iter(received), signal.SIGINT))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
    return Outcome("stopped", received[0]) if result is None else Outcome("result", result)
