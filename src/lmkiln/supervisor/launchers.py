"""Makes one attempt at a job: in a worker, in a worker for each local rank, or in this very process."""

import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmkiln.distributed.ranks import RankInfo
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor import slurm
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.watchdog import Signals, watch
from lmkiln.util import machine
from lmkiln.util.errors import LmkilnError, Unreachable
from lmkiln.util.events import Event, Reporter, Sink
from lmkiln.util.quoting import quoted
from lmkiln.util.signals import handling_signals


def run_job(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    """Does the job in this process, which is a worker or, with the inline launcher, the user's own."""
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
        resume = f"lmkiln resume {quoted(run.path)}"
        raise LmkilnError(f"{error}\nTo go on from the last checkpoint: {resume}") from None


def run_as_rank(
    job: dict[str, Any], rank_info: RankInfo, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Outcome:
    """Watches this rank's worker to its end."""

    def show_only_waiting(event: Event) -> None:
        """Drops the other events, which rank 0 shows."""
        if event["kind"] == "phase" and event["name"].startswith("waiting"):
            sink({"kind": "say", "text": f"Rank {rank_info.rank} is {event['name']}."})

    job = job | {"rank_info": asdict(rank_info), "threads": machine.thread_share(rank_info.local_size)}
    return watch(job, run.log_of(rank_info.rank), timeout, show_only_waiting if rank_info.rank else sink, signals)


def run_local_ranks(
    job: dict[str, Any], count: int, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Outcome:
    """Watches `count` workers on this machine, and returns the outcome on which their supervisors agree."""
    if count == 1:
        return watch(job, run.log, timeout, sink, signals)
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as notes,
        ThreadPoolExecutor(count) as pool,
    ):
        rank_infos = (RankInfo(rank, count, rank, count, notes=notes) for rank in range(count))
        futures = [pool.submit(run_as_rank, job, rank_info, run, timeout, sink, signals) for rank_info in rank_infos]
        while wait(futures, 0.1).not_done:  # On Windows, an endless wait would not see Ctrl-C.
            pass
        outcomes = [future.result() for future in futures]  # This raises what any rank's supervisor raised.
        return outcomes[0]


def run_inline(job: dict[str, Any], sink: Sink) -> Outcome:
    """Runs the job with no supervisor: an exception is the caller's own, and nothing restarts or falls back."""
    received: list[int] = []
    has_unsaved_work = False

    def on_event(event: Event) -> None:
        nonlocal has_unsaved_work
        if event["kind"] == "phase":
            has_unsaved_work = event["unsaved"]
        sink(event)

    def on_signal(number: int, _frame: object) -> None:
        received.append(number)
        if not has_unsaved_work or signal.SIGINT in received[1:]:
            raise KeyboardInterrupt

    with handling_signals({signal.SIGINT: on_signal, signal.SIGTERM: on_signal}):
        try:
            result = run_job(job | {"inline": True}, Reporter(on_event), lambda: bool(received))
        except KeyboardInterrupt:
            return Outcome("stopped", received[0] if received else signal.SIGINT)
    return Outcome("stopped", received[0]) if result is None else Outcome("result", result)
