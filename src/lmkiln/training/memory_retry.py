"""Runs a batch again in smaller micro-batches when memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.distributed.group import Group
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter

T = TypeVar("T")


class _AnotherRankRanOut(Exception):
    """Ends this rank's try."""


@dataclass(frozen=True)
class MemoryRetry:
    """If any rank runs out of memory, all shrink the plan's micro-batch and try again."""

    plan: Plan
    device: Device
    group: Group
    reporter: Reporter
    in_lockstep: bool  # Whether the ranks talk in mid-pass.
    on_shrink: Callable[[], None]  # Called only once smaller micro-batches have helped.

    def run(self, work: Callable[[], T], free_memory: Callable[[], None]) -> T:
        """Returns the result of `work`. Between tries, `free_memory` drops what the caller can do without."""
        if self.in_lockstep:  # The others would be in mid-pass, so the supervisor must start all again, with less.
            return work()
        has_shrunk = False
        while True:
            results = []
            has_been_told = False
            try:
                results.append(work())
            except _AnotherRankRanOut:
                has_been_told = True
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if not has_been_told and self.group.numbers([len(results)]).all():
                if has_shrunk:
                    self.on_shrink()
                return results[0]
            # Only outside the handler are the failed pass's tensors free to go.
            free_memory()
            gc.collect()
            self.device.release_memory()
            self._shrink()
            has_shrunk = True

    def meet(self) -> None:
        """Waits for all ranks in the middle of `work`, before they talk. One that has run out answers from `run`."""
        if not self.in_lockstep and not self.group.numbers([1]).all():
            raise _AnotherRankRanOut

    def _shrink(self) -> None:
        device = self.device
        change = self.plan.setup.shrink(self.plan.block_length)
        if change is None:
            raise LmkilnError(
                f"Out of memory on {device.name}, even for one row at a time with activations recomputed "
                f"({format_bytes(device.memory_in_use())} in use, of {format_bytes(device.memory())})."
                "\nClose other programs and resume, or start again with a smaller --model.size or --data.length."
            )
        self.reporter.notice(f"Out of memory. Trying the same batch again {change}.")
