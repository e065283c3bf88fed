"""Runs a job to its end through as many workers as it takes: falling back, restarting, or giving up."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lmkiln.config.units import parse_duration
from lmkiln.errors import InputError, LmkilnError, Stopped
from lmkiln.events import Event
from lmkiln.run_folder import RunFolder
from lmkiln.runtime.watching import Outcome, Signals, watch

MOST_RESTARTS_AN_HOUR = 3
_FALLBACKS = {
    "device": "Falling back to the CPU, which is much slower. To get the GPU back, update torch and the driver",
    "precision": "Falling back to fp32, which is slower. To get bf16 back, update torch",
    "compiler": "Falling back to eager mode, which is slower. To get the compiled path back, check the C++ compiler",
}


def supervise(kind: str, run: RunFolder, sink: Callable[[Event], None]) -> Any:
    timeout = parse_duration(run.options().stall_timeout).amount
    signals, avoid = Signals(), list[str]()
    restarts: list[float] = []

    def tell(event: Event) -> None:
        if event["kind"] == "notice":
            with suppress(OSError), run.notices.open("ab") as file:
                file.write(json.dumps({"time": round(time.time()), "text": event["text"]}).encode() + b"\n")
        sink(event)

    with signals.caught():
        while True:
            outcome = watch({"kind": kind, "run": str(run.path), "avoid": avoid}, run.log, timeout, tell, signals)
            if outcome.kind == "result":
                return outcome.value
            if outcome.kind == "error":
                raise (InputError if outcome.value["status"] == 2 else LmkilnError)(outcome.value["message"])
            if outcome.kind == "stopped" or signals.received:
                raise Stopped("Stopped.", outcome.value or signals.received[0])
            avoid = [choice for choice in avoid if choice != "memory"]
            # A SIGKILL comes from outside, and says nothing against the choice that was being tried.
            if outcome.trying and outcome.trying not in avoid and outcome.kind != "killed":
                avoid.append(outcome.trying)
                action = f"{_FALLBACKS[outcome.trying]}, see `lmkiln doctor`, and start a new run."
            else:
                restarts = [
                    *(moment for moment in restarts if time.monotonic() - moment < 3600),
                    time.monotonic(),
                ]
                if len(restarts) > MOST_RESTARTS_AN_HOUR:
                    raise LmkilnError(_giving_up(outcome, run, kind))
                avoid += ["memory"] * outcome.short_of_memory
                action = f"Restarting from the last checkpoint, if any ({len(restarts)} of {MOST_RESTARTS_AN_HOUR})."
            stacks = f"\n{outcome.detail}\n" if outcome.kind == "stall" else " "
            tell({"kind": "notice", "text": f"{outcome.describe()}{stacks}{action}"})


def _giving_up(outcome: Outcome, run: RunFolder, kind: str) -> str:
    lines = [outcome.detail, f"{outcome.describe()} Giving up after {MOST_RESTARTS_AN_HOUR} restarts."]
    if outcome.kind == "stall":
        lines.append("If this work is only slow, raise --stall-timeout.")
    if kind == "train":
        lines.append(f"The checkpoints are whole, and the worker's output is in {run.log}. See `lmkiln doctor`.")
    return "\n".join(filter(None, lines))
