"""Describes how a worker ended."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Outcome:
    """The end of one worker, or of all the ranks of a run. A rank that can't be heard from is "lost"."""

    kind: Literal["result", "error", "stopped", "crash", "killed", "stall", "lost"]
    value: Any = None  # The result, the error event, or the signal's number.
    phase: str = ""
    trying: str | None = None  # The automatic choice to give up: "device", "precision" or "compiler".
    cause: str = ""
    detail: str = ""  # The end of the log, or the stacks.
    short_of_memory: bool = False
    was_waiting: bool = False  # It was waiting for other ranks, so the fault lies elsewhere.
    who: str = ""  # The rank, if there are several.

    def blames_the_tried_choice(self) -> bool:
        """Tells whether the device, precision or compiler that was being tried is to blame."""
        if self.short_of_memory:  # Only a compiler needs memory that the plainer choice would not.
            return self.phase.startswith("compiling")
        return self.kind != "killed"  # A SIGKILL comes from outside.

    def describe(self) -> str:
        """Returns a sentence on who failed, how, and in which phase."""
        if self.kind == "lost":
            return self.cause
        if self.kind == "stall":
            return f'{self.who or "The run"} stalled in the phase "{self.phase}": {self.cause}.'
        return f'{self.who or "The worker"} {self.cause} in the phase "{self.phase}".'
