"""One attempt at a job: in a worker, in a worker for each local rank, or in this very process."""

import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any

from lmkiln import machine
from lmkiln.events import Event, Reporter
from lmkiln.run_folder import RunFolder
from lmkiln.runtime.outcome import Outcome
from lmkiln.runtime.watching import Signals, watch
from lmkiln.seat import Seat

Sink = Callable[[Event], None]


def as_rank(job: dict[str, Any], seat: Seat, run: RunFolder, timeout: float, sink: Sink, signals: Signals) -> Outcome:
    def only_waiting(event: Event) -> None:
        """Rank 0 tells the rest."""
        if event["kind"] == "phase" and event["name"].startswith("waiting"):
            sink({"kind": "say", "text": f"Rank {seat.rank} is {event['name']}."})

    job = job | {"seat": asdict(seat), "threads": machine.thread_share(seat.local_size)}
    return watch(job, run.log_of(seat.rank), timeout, only_waiting if seat.rank else sink, signals)


def local_ranks(
    job: dict[str, Any], count: int, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Outcome:
    if count == 1:
        return watch(job, run.log, timeout, sink, signals)
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as notes,
        ThreadPoolExecutor(count) as pool,
    ):
        seats = (Seat(rank, count, rank, count, notes=notes) for rank in range(count))
        ranks = [pool.submit(as_rank, job, seat, run, timeout, sink, signals) for seat in seats]
        while wait(ranks, 0.1).not_done:  # On Windows, an endless wait would not see Ctrl-C.
            pass
        return next(iter([rank.result() for rank in ranks]))


def inline(job: dict[str, Any], sink: Sink) -> Outcome:
    """With no supervisor: an exception is the caller's own, and nothing restarts or falls back."""
    from lmkiln.runtime import jobs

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
        result = jobs.run(job | {"inline": True}, Reporter(tell), lambda: bool(received))
    except KeyboardInterrupt:
        return Outcome("stopped", next(iter(received), signal.SIGINT))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
    return Outcome("stopped", received[0]) if result is None else Outcome("result", result)
