"""Runs a job to its end through as many workers as it takes: falling back, restarting, or giving up."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lmkiln.config.units import parse_duration
from lmkiln.distributed.ranks import RankInfo
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor import launchers
from lmkiln.supervisor.out_of_memory import Shrinker
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.trackers import tracking
from lmkiln.supervisor.watchdog import Signals
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Event, Sink

_MOST_RESTARTS_AN_HOUR = 3  # A failure that keeps coming back is no accident.
_FALLBACKS = {
    "device": "Starting again.",  # The next worker says whether it can do without the GPU.
    "precision": "Falling back to fp32, which is slower. See `lmkiln doctor`: resuming tries the faster one again.",
    "compiler": "Falling back to eager mode, which is slower. See `lmkiln doctor`: resuming tries compiling again.",
}


@dataclass(frozen=True)
class Launch:
    """Holds what belongs to this one invocation, and so is never taken from a run folder."""

    sink: Sink
    code: list[str] = field(default_factory=list)  # The files and modules that the user has named.
    rank_info: RankInfo | None = None  # Rank 0's, under torchrun or srun.
    inline: bool = False
    processes: int | None = None  # In place of the run's own number.


def supervise(kind: str, run: RunFolder, launch: Launch) -> Any:
    """Runs a "train", "prepare" or "dry-run" job on the folder's options, and returns its result."""
    options = run.options()
    step = 0
    timeout = parse_duration(options.stall_timeout).amount
    job: dict[str, Any] = {"kind": kind, "run": str(run.path.absolute()), "avoid": [], "code": launch.code}

    def on_event(event: Event) -> None:
        nonlocal step
        if event["kind"] == "step":
            step = event["step"]
        elif event["kind"] == "notice":
            notice = {"time": round(time.time()), "step": step, "text": event["text"]}
            with suppress(OSError), run.notices.open("ab") as file:
                file.write(json.dumps(notice).encode() + b"\n")
        launch.sink(event)

    with tracking(run, options.track if kind == "train" else [], on_event):
        if launch.inline:
            return _value_of(launchers.run_inline(job, on_event), run)
        signals = Signals()
        with signals.caught():
            if launch.rank_info and kind != "prepare":  # No rank may restart or fall back alone.
                launch.rank_info.shared_notes.post("job", job)
                outcome = launchers.run_as_rank(job, launch.rank_info, run, timeout, on_event, signals)
                if outcome.short_of_memory and not outcome.trying and run.plan():
                    change = Shrinker(run).shrink(outcome)
                    raise failure_of(outcome, run, f"All ranks end. The same command will go on {change}.")
                return _value_of(outcome, run)
            count = 1 if kind == "prepare" else launch.processes or options.processes
            return _with_restarts(job, count, run, timeout, on_event, signals)


def _with_restarts(
    job: dict[str, Any], count: int | None, run: RunFolder, timeout: float, sink: Sink, signals: Signals
) -> Any:
    """Starts `count` workers, or one for each GPU, again and again until they give a result or a final error."""
    avoid: list[str] = []  # The automatic choices that have failed.
    restarts: list[float] = []  # The times of those in the last hour.
    shrinker = Shrinker(run)
    while True:
        shrinks = [] if run.plan() else ["memory"] * shrinker.unplanned_shrinks
        # Only a worker can count the GPUs. If it finds several, it says so and ends.
        attempt = job | {"avoid": avoid + shrinks, "counts_gpus": count is None}
        outcome = launchers.run_local_ranks(attempt, count or 1, run, timeout, sink, signals)
        if outcome.kind == "result" and "gpus" in outcome.value:
            count = outcome.value["gpus"]
            continue
        if outcome.kind in ("result", "error", "stopped"):
            return _value_of(outcome, run)
        if signals.received:
            raise Stopped("Stopped.", signals.received[0])
        if outcome.trying and outcome.trying not in avoid:
            # What failed on a GPU says nothing about the CPU.
            avoid = ["device"] if outcome.trying == "device" else [*avoid, outcome.trying]
            action = _FALLBACKS[outcome.trying]
        elif outcome.short_of_memory and job["kind"] != "prepare":
            action = f"Restarting from the last checkpoint, if any, {shrinker.shrink(outcome)}."
        else:
            now = time.monotonic()
            restarts = [moment for moment in restarts if now - moment < 3600]
            restarts.append(now)
            if len(restarts) > _MOST_RESTARTS_AN_HOUR:
                raise failure_of(
                    outcome,
                    run if job["kind"] == "train" else None,
                    f"Giving up after {_MOST_RESTARTS_AN_HOUR} restarts.",
                )
            action = f"Restarting from the last checkpoint, if any ({len(restarts)} of {_MOST_RESTARTS_AN_HOUR})."
        stacks = f"\n{outcome.detail}\n" if outcome.kind == "stall" else " "
        sink({"kind": "notice", "text": f"{outcome.describe()}{stacks}{action}"})


def _value_of(outcome: Outcome, run: RunFolder) -> Any:
    """Returns the job's result, or raises its failure."""
    if outcome.kind == "result":
        return outcome.value
    raise failure_of(outcome, run)


def failure_of(outcome: Outcome, run: RunFolder | None, ending: str = "All ranks end.") -> LmkilnError:
    """Returns the error to show for an outcome that is no result. With `run`, it points to that run's log."""
    if outcome.kind == "error":
        error_class = InputError if outcome.value["status"] == InputError.status else LmkilnError
        return error_class(outcome.value["message"])
    if outcome.kind == "stopped":
        return Stopped("Stopped.", outcome.value)
    lines = [outcome.detail, f"{outcome.describe()} {ending}"]
    if outcome.kind == "stall":
        lines.append("If this work is only slow, raise --stall-timeout.")
    if outcome.short_of_memory and run and not run.plan():
        lines.append("To need less memory, give a smaller --micro-batch-tokens or a smaller model.")
    if outcome.trying:
        instead = {"device": "--device cpu", "precision": "--precision fp32", "compiler": "--no-compile"}
        lines.append(f"It was trying a {outcome.trying}. To do without, add {instead[outcome.trying]}.")
    if run:
        lines.append(f"The checkpoints are whole, and the workers' output is in {run.log}. See `lmkiln doctor`.")
    return LmkilnError("\n".join(filter(None, lines)))
