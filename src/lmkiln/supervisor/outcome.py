"""How a worker ended."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Outcome:
    kind: Literal["result", "error", "stopped", "crash", "killed", "stall", "lost"]
    value: Any = None  # The result, the error event, or the signal's number.
    phase: str = ""
    trying: str | None = None
    cause: str = ""
    detail: str = ""
    short_of_memory: bool = False
    was_waiting: bool = False  # For other ranks, so the fault lies elsewhere.
    who: str = ""

    def speaks_against_the_choice(self) -> bool:
        """Whether the device, precision or compiler that was being tried is to blame."""
        if self.short_of_memory:  # Only a compiler needs memory that the plainer choice would not.
            return self.phase.startswith("compiling")
        return self.kind != "killed"  # A SIGKILL comes from outside.

    def describe(self) -> str:
        if self.kind == "lost":
            return self.cause
        if self.kind == "stall":
            return f'{self.who or "The run"} stalled in the phase "{self.phase}": {self.cause}.'
        return f'{self.who or "The worker"} {self.cause} in the phase "{self.phase}".'
