"""Forward and backward passes over this rank's rows of a global batch, in micro-batches that shrink when memory
runs out."""

import copy
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.distributed.fsdp import shard
from lmkiln.distributed.group import Group
from lmkiln.models.builder import Model
from lmkiln.models.compilation import stance
from lmkiln.models.forward.objective import FastObjective, Objective
from lmkiln.runs.checkpoints import frozen_hash
from lmkiln.runs.loss_scale import LossScale
from lmkiln.training.compilation import compile_checked
from lmkiln.training.cuda_graphs import Replayer
from lmkiln.training.micro_batches import MicroBatches, Part
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.traced_optimizer import TracedOptimizer
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter

T = TypeVar("T")


class Step(NamedTuple):
    """Of all ranks' rows together."""

    loss: float
    gradient_norm: float
    tokens: int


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
        self._ddp = self._with_ddp()
        kind = TracedOptimizer if device.traces else Optimizer
        self.optimizer = kind(self.model, plan.optimizer, plan.setup.precision, self.group)
        self.micro_batches = MicroBatches(objective, plan, device, self.group)
        self.loss_scale = LossScale() if self._setup.precision == "fp16" else None
        self.on_shrink: Callable[[], None] = lambda: None
        self.replayer: Replayer | None = None
        self._may_replay = self.group.size == 1
        self._in_lockstep = self._setup.is_sharded or self._ddp is not None  # The ranks talk in mid-pass.
        self._spare_row: Batch | None = None
        self._targets = 1
        self._is_in_use = False

    def _with_ddp(self) -> DistributedDataParallel | None:
        """DDP sums the gradients while the backward pass runs. On a CPU there is no idle core to do that."""
        if self.group.size == 1 or self._setup.is_sharded or not self.device.sums_during_backward:
            return None
        return DistributedDataParallel(
            self.objective,
            init_sync=False,  # Every rank builds the same weights.
            gradient_as_bucket_view=True,
            find_unused_parameters=not isinstance(self.objective, FastObjective),
        )

    def gradients(self, rows: Batch, step: int, meanwhile: Callable[[], None] = lambda: None) -> Step:
        """Leaves the gradients of the mean loss on the parameters. `rows` is this rank's share of the batch, and
        `meanwhile` is called while the device is still at work."""
        self._targets, tokens = self.group.numbers([rows.targets, rows.tokens]).sum(0).astype(int).tolist()
        total = self._retrying(lambda: self._gradients(rows, step))
        meanwhile()
        loss, norm = self._loss_and_norm(total)
        if scale := self.loss_scale:
            # After an overflow the same batch goes again, so no data is skipped.
            while math.isfinite(loss) and not math.isfinite(norm) and scale.lower():
                loss, norm = self._loss_and_norm(self._retrying(lambda: self._gradients(rows, step)))
            scale.count_good_step()
        self.device.tidy(step)
        return Step(loss, norm, tokens)

    def _loss_and_norm(self, total: Tensor) -> tuple[float, float]:
        group = self.group
        if group.size > 1 and not self._in_lockstep:
            parameters = list(self.optimizer.parameters.values())
            used = group.numbers([parameter.grad is not None for parameter in parameters]).sum(0)
            group.sum_gradients([parameter for parameter, users in zip(parameters, used, strict=True) if users])
        if self.loss_scale:
            self.optimizer.divide_gradients(self.loss_scale.value)
        both = torch.stack([total, self.optimizer.gradient_norm()])
        self.device.end_graph()
        losses, norms = group.numbers(both.tolist()).T  # The step's one wait for the device.
        return float(losses.sum()), float(np.linalg.norm(norms) if self._setup.is_sharded else norms[0])

    def _gradients(self, rows: Batch, step: int) -> Tensor:
        """Returns this rank's part of the mean loss."""
        if not self.objective.training or not self.model.training:
            self.objective.train()
        self._zero_gradients()
        # Dropout depends on the step alone, so there is no random state to save.
        self.device.seed((self._seed * 1_000_003 + step + (self.group.rank << 40)) % 2**63)
        parts = self._evened(self.micro_batches.for_training(rows))
        share, total = 1 / max(1, self._targets), torch.zeros((), device=self.device.torch)
        scale = self.loss_scale.value if self.loss_scale else 1
        scale *= self.group.size if self._in_lockstep else 1  # DDP and FSDP take the ranks' mean.
        with self.device.fast_math():
            for index, (part, real_rows) in enumerate(parts):
                if index:
                    self._reporter.progress()
                weight = share if real_rows else 0
                total += self._add_gradients(part, weight * scale, is_last=index == len(parts) - 1) * weight
                self.device.end_graph()
        return total

    def _zero_gradients(self) -> None:
        self.optimizer.zero_gradients()
        if self._may_replay and not self.replayer:
            parameters = list(self.optimizer.parameters.values())
            self._may_replay = Replayer.suits(self.objective, parameters, self.device)
            self.replayer = Replayer(self.objective, parameters, self.device) if self._may_replay else None
        if self.replayer:
            self.replayer.zero_gradients()

    def _add_gradients(self, part: Batch, weight: float, is_last: bool) -> Tensor:
        if self.replayer:
            return self.replayer.add_gradients(part, weight)
        with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
            loss: Tensor = (self._ddp or self.objective)(part)
            (loss * weight).backward()
        return loss.detach()

    def _evened(self, parts: list[Part]) -> list[Part]:
        """FSDP needs all ranks for every pass, and DDP for the last. One that lacks rows goes through the motions."""
        if not self._in_lockstep:
            return parts
        if not self._spare_row:  # This is in the dry step, when all ranks have rows.
            first = parts[0][0]
            self._spare_row = first.rows(slice(max(2, first.rows_together)))
        needed = int(self.group.numbers([len(parts)]).max()) if self._setup.is_sharded else 1
        return parts + [(self._spare_row, 0)] * (needed - len(parts))

    def compile(self, rows: Batch) -> None:
        """`rows` should be like those to come: kernels are tuned for their size."""
        self.replayer = None
        self.optimizer.zero_gradients()
        part, _ = self._evened(self.micro_batches.for_training(rows))[0]
        with self.device.fast_math():
            compile_checked(self.objective, part)

    def eval_step(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Each row is assessed once, by one rank."""
        with self._not_training():
            loss, outputs = self._retrying(lambda: self._eval_step(batch.share(self.group.rank, self.group.size)))
        if self.group.size == 1:
            return loss, np.concatenate(outputs)
        found = self.group.gather((loss, [row for part in outputs for row in part.tolist()]))
        return sum(each for each, _ in found), np.array([row for _, rows in found for row in rows])

    @torch.no_grad()
    def _eval_step(self, rows: Batch) -> tuple[float, list[np.ndarray]]:
        self.objective.eval()
        losses, outputs = [], []
        parts = self.micro_batches.for_evaluation(rows)
        for part, real_rows in self._evened(parts) if self._setup.is_sharded else parts:
            loss, output = self.objective.eval_step(part)
            self.device.end_graph()
            if real_rows:
                losses.append(loss.cpu())
                outputs.append(output.cpu().numpy()[: real_rows if part.labels.ndim == 1 else None])
            self._reporter.progress()
        return float(torch.stack(losses).sum()) if losses else 0.0, outputs

    @contextmanager
    def plain_model(self) -> Iterator[Model]:
        """The model, to call as any other. With sharded weights, all ranks must make the same calls."""
        with self._not_training():
            yield self._copy_on_the_cpu() if self.device.traces else self.model

    def _copy_on_the_cpu(self) -> Model:
        """Decoding has a new shape at every token."""
        copies: dict[int, Any] = {id(x): x.cpu() for x in self.model.buffers()}
        copies |= {id(x): torch.nn.Parameter(x.detach().cpu(), x.requires_grad) for x in self.model.parameters()}
        return copy.deepcopy(self.model, copies)

    @contextmanager
    def _not_training(self) -> Iterator[None]:
        """Nothing is compiled for validating or decoding."""
        with self._whole(), stance("force_eager", self.objective.is_compiled), self.device.fast_math():
            yield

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
        """If any rank runs out of memory, all try again. Smaller parts are recorded only once they have helped."""
        has_shrunk = False
        while True:
            results = []
            try:
                results.append(work())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._in_lockstep:  # The others are in mid-pass, so all must start again, with less.
                    raise
            if self._in_lockstep or self.group.numbers([len(results)]).all():
                if has_shrunk:
                    self.on_shrink()
                return results[0]
            has_shrunk = True
            # Only outside the handler are the failed pass's tensors free to go.
            self.optimizer.zero_gradients()
            self.replayer = None  # Its recordings hold memory.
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
        return change
