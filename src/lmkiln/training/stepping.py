"""Forward and backward passes over this rank's rows of a global batch, in micro-batches that shrink when memory
runs out."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes
from lmkiln.data.fixed_shapes import FixedShapes
from lmkiln.data.rows import Batch
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.devices.group import Group
from lmkiln.errors import LmkilnError
from lmkiln.events import Reporter
from lmkiln.models.building import Model
from lmkiln.models.objective import Objective
from lmkiln.training.checkpoints import frozen_hash
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.sharding import shard
from lmkiln.training.traced_optimizer import TracedOptimizer

T = TypeVar("T")


class Stepper:
    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        device: Device,
        seed: int,
        reporter: Reporter,
        group: Group | None = None,
    ) -> None:
        self.objective, self.model, self.device, self.group = objective, objective.model, device, group or Group()
        self.frozen = frozen_hash(self.model)
        self._setup, self._plan, self._seed, self._reporter = objective.setup, plan, seed, reporter
        if self._setup.is_sharded:
            shard(objective, device.torch)
        kind = TracedOptimizer if device.traces else Optimizer
        self.optimizer = kind(self.model, plan.optimizer, plan.setup.precision, self.group)
        self.on_shrink: Callable[[], None] = lambda: None
        self.fixed_lengths = [plan.block_length]
        self._is_in_use = False

    def gradients(self, batch: Batch, step: int) -> tuple[float, float]:
        """Leaves the gradients of the mean loss on the parameters. Returns that loss and their norm."""
        total, group = self._retrying(lambda: self._gradients(batch, step)), self.group
        if group.size == 1:
            both = torch.stack([total, self.optimizer.gradient_norm()])
            self.device.end_graph()
            mean, norm = both.tolist()  # The step's one sync.
            return mean, norm
        if self._setup.is_sharded:
            mean, square = group.numbers([float(total), float(self.optimizer.gradient_norm()) ** 2]).sum(0).tolist()
            return mean, square**0.5
        parameters = list(self.optimizer.parameters.values())
        mean, *used = group.numbers([float(total), *(x.grad is not None for x in parameters)]).sum(0).tolist()
        group.sum_gradients([parameter for parameter, count in zip(parameters, used, strict=True) if count])
        return mean, group.numbers([float(self.optimizer.gradient_norm())])[0, 0].item()

    def _gradients(self, batch: Batch, step: int) -> Tensor:
        if not self.objective.training or not self.model.training:
            self.objective.train()
        self.optimizer.zero_gradients()
        # Dropout depends on the step alone, so there is no random state to save.
        self.device.seed((self._seed * 1_000_003 + step + (self.group.rank << 40)) % 2**63)
        share, total = 1 / max(1, batch.targets), torch.zeros((), device=self.device.torch)
        for index, (part, real_rows) in enumerate(self._parts(batch)):
            if index:
                self._reporter.progress()
            loss = self.objective(part) * (share if real_rows else 0)
            (loss * self.group.size if self._setup.is_sharded else loss).backward()  # FSDP takes the ranks' mean.
            total += loss.detach()
            self.device.end_graph()
        return total

    def _parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        """This rank's micro-batches, each with the number of its rows that count."""
        tokens, rows, group = self._setup.micro_batch_tokens, len(batch.labels), self.group
        if self.device.traces:
            pad_id = getattr(self.model.config, "pad_token_id", None) or 0
            return FixedShapes(self.fixed_lengths, tokens, self.device.cores, pad_id).parts(batch)
        mine = batch.rows(slice(group.rank * rows // group.size, (group.rank + 1) * rows // group.size))
        parts = [(part, len(part.labels)) for part in mine.split(tokens)]
        if (
            self._setup.is_sharded
        ):  # Every pass needs all ranks, so one that has run out of rows goes through the motions.
            most = len(batch.rows(slice(-(-rows // group.size))).split(tokens))
            parts += [(batch.rows(slice(1)), 0)] * (most - len(parts))
        return parts

    def assess(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Each row is assessed once, by one rank."""
        with self._whole():
            loss, outputs = self._retrying(lambda: self._assess(batch))
        if self.group.size == 1:
            return loss, np.concatenate(outputs)
        found = self.group.gather((loss, [row for part in outputs for row in part.tolist()]))
        return sum(each for each, _ in found), np.array([row for _, rows in found for row in rows])

    @torch.no_grad()
    def _assess(self, batch: Batch) -> tuple[float, list[np.ndarray]]:
        self.objective.eval()
        losses, outputs = [], []
        for part, real_rows in self._parts(batch):
            loss, output = self.objective.assess(part)
            self.device.end_graph()
            if real_rows:
                losses.append(loss.cpu())
                outputs.append(output.cpu().numpy()[: real_rows if part.labels.ndim == 1 else None])
            self._reporter.progress()
        return float(torch.stack(losses).sum()) if losses else 0.0, outputs

    @contextmanager
    def plain_model(self) -> Iterator[Model]:
        """The model, to call as any other. With sharded weights, all ranks must make the same calls."""
        with self._whole(), ExitStack() as stack:
            if self._setup.compiler == "torch.compile":
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield self._copy_on_the_cpu() if self.device.traces else self.model

    def _copy_on_the_cpu(self) -> Model:
        """Decoding has a new shape at every token."""
        copies: dict[int, Any] = {id(x): x.cpu() for x in self.model.buffers()}
        copies |= {id(x): torch.nn.Parameter(x.detach().cpu(), x.requires_grad) for x in self.model.parameters()}
        return copy.deepcopy(self.model, copies)

    @contextmanager
    def _whole(self) -> Iterator[None]:
        if self._is_in_use or not self._setup.is_sharded:
            yield
            return
        root: Any = self.objective
        self._is_in_use = True
        root.unshard()
        yield
        root.reshard()  # Or the next pass would use these weights, and miss any update.
        self._is_in_use = False

    def _retrying(self, work: Callable[[], T]) -> T:
        """If any rank runs out of memory, all try again."""
        while True:
            results = []
            try:
                results.append(work())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._setup.is_sharded:  # The others are in mid-pass, so all must start again, with less.
                    self._shrink()
                    raise
            if self.group.numbers([len(results)]).all():
                return results[0]
            # Only outside the handler are the failed pass's tensors free to go.
            self.optimizer.zero_gradients()
            gc.collect()
            self.device.release_memory()
            self._reporter.notice(f"Out of memory. Trying the same batch again {self._shrink()}.")

    def _shrink(self) -> str:
        change = self._setup.shrink(self._plan.block_length)
        if change is None:
            raise LmkilnError(
                f"Out of memory on {self.device.name}, even for one row at a time with activations recomputed "
                f"({format_bytes(self.device.memory_in_use())} in use, of {format_bytes(self.device.memory())})."
                "\nClose other programs and resume, or start again with a smaller --model.size or --data.length."
            )
        self.on_shrink()
        return change
