"""Forward and backward passes over a global batch, in micro-batches that shrink when memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes
from lmkiln.data.rows import Batch
from lmkiln.devices.device import DTYPES, Device, is_out_of_memory
from lmkiln.errors import LmkilnError
from lmkiln.events import Reporter
from lmkiln.models.objective import Objective, assess
from lmkiln.training.optimizer import Optimizer

T = TypeVar("T")


class Stepper:
    def __init__(self, objective: Objective, plan: Plan, device: Device, seed: int, reporter: Reporter) -> None:
        self.objective, self.model, self.device = objective, objective.model, device
        self.optimizer = Optimizer(self.model, plan.optimizer, DTYPES[plan.setup.precision])
        self.on_shrink: Callable[[], None] = lambda: None
        self._setup, self._row_length, self._seed, self._reporter = (
            objective.setup,
            plan.block_length,
            seed,
            reporter,
        )

    def gradients(self, batch: Batch, step: int) -> tuple[float, float]:
        """Leaves the gradients of the mean loss on the parameters. Returns that loss and their norm."""
        return self._retrying(lambda: self._gradients(batch, step))

    def _gradients(self, batch: Batch, step: int) -> tuple[float, float]:
        if not self.objective.training or not self.model.training:
            self.objective.train()
        self.optimizer.zero_gradients()
        # Dropout depends on the step alone, so there is no random state to save.
        self.device.seed((self._seed * 1_000_003 + step) % 2**63)
        share, total = 1 / max(1, batch.targets), torch.zeros((), device=self.device.torch)
        for index, part in enumerate(batch.split(self._setup.micro_batch_tokens)):
            if index:
                self._reporter.progress()
            loss = self.objective(part) * share
            loss.backward()
            total += loss.detach()
        mean, norm = torch.stack([total, self.optimizer.gradient_norm()]).tolist()  # The step's one sync.
        return mean, norm

    def assess(self, batch: Batch) -> tuple[float, np.ndarray]:
        return self._retrying(lambda: assess(self.objective, self._reporter, batch))

    def _retrying(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Only outside the handler are the failed pass's tensors free to go.
            self.optimizer.zero_gradients()
            gc.collect()
            self.device.release_memory()
            change = self._setup.shrink(self._row_length)
            if change is None:
                raise LmkilnError(
                    f"Out of memory on {self.device.name}, even for one row at a time with activations recomputed "
                    f"({format_bytes(self.device.memory_in_use())} in use, of {format_bytes(self.device.memory())})."
                    "\nClose other programs and resume, or start again with a smaller --model.size or --data.length."
                )
            self._reporter.notice(f"Out of memory. Trying the same batch again {change}.")
            self.on_shrink()
