"""Writes a run's logs. Every rank has a writer, and only rank 0's touches the folder."""

import json
from contextlib import suppress
from typing import Any

from lmkiln.devices.device import Device
from lmkiln.runs.checkpoints import explain_writing
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.metrics_log import MetricsLog
from lmkiln.runs.state import TrainState
from lmkiln.training.budget import Budget
from lmkiln.util.events import Reporter

Row = dict[str, Any]  # One step's line of metrics.jsonl.


class RunWriter:
    """Continues metrics.jsonl from where `state` last saw it, and adds to the history that the report shows."""

    def __init__(
        self, run: RunFolder, state: TrainState, budget: Budget, device: Device, reporter: Reporter, is_leader: bool
    ) -> None:
        self._run = run
        self._state = state
        self._budget = budget
        self._device = device
        self._reporter = reporter
        self._is_leader = is_leader
        self._log = MetricsLog(run.metrics, state.metrics_bytes) if is_leader else None
        self._memory_noted_at = 0.0

    def record(self, row: Row) -> None:
        """Logs a step, and shows it to the user."""
        if self._log:
            with explain_writing(self._run.path):
                self._log.write(row)
        seconds = self._state.seconds
        # The intervals grow, so that a long run's history stays small.
        if not self._memory_noted_at or seconds >= 1.02 * self._memory_noted_at + 1:
            self._memory_noted_at = seconds
            self.note(memory=self._device.memory_in_use())
        total = self._budget.total
        budget_seconds = total.amount if total.is_time else None
        self._reporter.emit("step", **row, fraction=self._budget.share_used(), budget_seconds=budget_seconds)

    def note(self, **facts: Any) -> None:
        """Adds facts to the history. They depend on timing, so they stay out of the metrics."""
        if not self._is_leader:
            return
        entry = {"step": self._state.step, "seconds": round(self._state.seconds, 3), **facts}
        with suppress(OSError), self._run.history.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def sync(self) -> None:
        """Makes the metrics durable before a checkpoint, and records in the state how far they reach."""
        if self._log:
            with explain_writing(self._run.checkpoints):
                self._state.metrics_bytes = self._log.sync()

    def close(self) -> None:
        if self._log:
            self._log.close()
