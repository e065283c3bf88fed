"""Computes a step's gradients: forward and backward passes over this rank's rows of a global batch."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device
from lmkiln.distributed.fsdp import shard
from lmkiln.distributed.group import Group
from lmkiln.models.forward.objective import FastObjective, Objective
from lmkiln.models.forward.whole_batch import WholeBatchLoss
from lmkiln.runs.checkpoints import frozen_hash
from lmkiln.runs.loss_scale import LossScale
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.compilation import compile_checked
from lmkiln.training.cuda_graphs import Replayer
from lmkiln.training.gradient_cache import GradientCache
from lmkiln.training.memory_retry import MemoryRetry
from lmkiln.training.micro_batches import MicroBatches
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.traced_optimizer import TracedOptimizer
from lmkiln.util.events import Reporter


class Step(NamedTuple):
    """A step's figures, for all ranks' rows together."""

    loss: float
    gradient_norm: float
    tokens: int


class Stepper:
    """Holds the model, ready for training on its device and ranks, with its optimizer.

    With a `task`, micro-batches are padded to the few shapes that suit its data, on a device that wants that.
    `on_shrink` is called once smaller micro-batches have got a batch through after running out of memory.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        device: Device,
        seed: int,
        reporter: Reporter,
        group: Group | None = None,
        task: PreparedTask | None = None,
        on_shrink: Callable[[], None] = lambda: None,
    ) -> None:
        self.objective = objective
        self.model = objective.model
        self.device = device
        self.group = group or Group()
        self.frozen = frozen_hash(self.model)
        if objective.teacher:  # A run can't go on with another.
            self.frozen = f"{self.frozen} {frozen_hash(objective.teacher.objective.model)}"
        self._setup = objective.setup
        self._seed = seed
        self._reporter = reporter

        if self._setup.is_sharded:
            shard(objective, device.torch)
        self._ddp = self._with_ddp()
        self._in_lockstep = self._setup.is_sharded or self._ddp is not None  # The ranks talk in mid-pass.

        optimizer_class = TracedOptimizer if device.traces else Optimizer
        self.optimizer = optimizer_class(self.model, plan.optimizer, plan.setup.precision, self.group)
        self.loss_scale = LossScale() if self._setup.precision == "fp16" else None
        self.micro_batches = MicroBatches(objective, plan, device, self.group, task, self._in_lockstep)
        self.retry = MemoryRetry(plan, device, self.group, reporter, self._in_lockstep, on_shrink)
        self.replayer: Replayer | None = None  # Made at the first step, and dropped whenever its graphs are outdated.
        self._may_replay = self.group.size == 1
        self._targets = 1  # In the present step, on all ranks.

    def _with_ddp(self) -> DistributedDataParallel | None:
        """Returns DDP, which sums the gradients while the backward pass runs. A CPU has no idle core to do that."""
        if self.group.size == 1 or self._setup.is_sharded or not self.device.sums_during_backward:
            return None
        return DistributedDataParallel(
            self.objective,
            init_sync=False,  # Every rank builds the same weights.
            gradient_as_bucket_view=True,
            find_unused_parameters=not isinstance(self.objective, FastObjective),
        )

    def load_loss_scale(self, saved: LossScale | None) -> LossScale | None:
        """In fp16, goes on with a checkpoint's loss scale or a new one. Returns the one for later checkpoints."""
        if not self.loss_scale:
            return saved
        self.loss_scale = saved or LossScale()
        return self.loss_scale

    def gradients(self, rows: Batch, step: int, meanwhile: Callable[[], None] = lambda: None) -> Step:
        """Leaves the gradients of the mean loss on the parameters.

        `rows` is this rank's share of the batch, and `meanwhile` is called while the device is still at work.
        """
        self._targets, tokens = self.group.numbers([rows.targets, rows.tokens]).sum(0).astype(int).tolist()
        passes = partial(self._gradients, rows, step)
        own_loss = self.retry.run(passes, self.free_memory)
        meanwhile()
        loss, norm = self._reduce(own_loss)
        if self.loss_scale:
            # After an overflow the same batch goes again, so no data is skipped.
            while math.isfinite(loss) and not math.isfinite(norm) and self.loss_scale.lower():
                loss, norm = self._reduce(self.retry.run(passes, self.free_memory))
            self.loss_scale.count_good_step()
        self.device.tidy(step)
        return Step(loss, norm, tokens)

    def _gradients(self, rows: Batch, step: int) -> Tensor:
        """Accumulates the gradients of each micro-batch, and returns this rank's part of the mean loss."""
        if not self.objective.training or not self.model.training:
            self.objective.train()
        self._zero_gradients()
        # Dropout depends on the step alone, so there is no random state to save.
        shared_seed = (self._seed * 1_000_003 + step) % 2**63
        seed = (shared_seed + (self.group.rank << 40)) % 2**63
        self.device.seed(seed)
        if sampler := self.objective.sampler:  # All ranks draw alike, so their number doesn't change the result.
            self.objective.sample = sampler.draw(shared_seed)
        parts = self.micro_batches.for_training(rows)
        share = 1 / max(1, self._targets)
        scale = self.loss_scale.value if self.loss_scale else 1
        if self._in_lockstep:  # DDP and FSDP take the ranks' mean, where the sum is wanted.
            scale *= self.group.size
        total = torch.zeros((), device=self.device.torch)
        with self.device.fast_math():
            if isinstance(self.objective, WholeBatchLoss):
                cache = GradientCache(self.objective, self._ddp, self.device, self.group, self.retry, self._reporter)
                return cache.add_gradients(rows, parts, seed, share * scale) * share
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
            if self._may_replay:
                self.replayer = Replayer(self.objective, parameters, self.device)
        if self.replayer:
            self.replayer.zero_gradients()

    def _add_gradients(self, part: Batch, weight: float, is_last: bool) -> Tensor:
        """Adds the gradients of one micro-batch's summed loss times `weight`, and returns that loss."""
        if self.replayer:
            return self.replayer.add_gradients(part, weight)
        syncing = self._ddp.no_sync() if self._ddp and not is_last else nullcontext()
        with syncing:
            loss: Tensor = (self._ddp or self.objective)(part)
            (loss * weight).backward()
        return loss.detach()

    def _reduce(self, own_loss: Tensor) -> tuple[float, float]:
        """Sums the ranks' gradients, undoes any loss scale, and returns the mean loss and the gradients' norm."""
        group = self.group
        if group.size > 1 and not self._in_lockstep:
            parameters = list(self.optimizer.parameters.values())
            used = group.numbers([parameter.grad is not None for parameter in parameters]).sum(0)
            group.sum_gradients([parameter for parameter, users in zip(parameters, used, strict=True) if users])
        if self.loss_scale:
            self.optimizer.divide_gradients(self.loss_scale.value)
        both = torch.stack([own_loss, self.optimizer.gradient_norm()])
        self.device.end_graph()
        losses, norms = group.numbers(both.tolist()).T  # The step's one wait for the device.
        norm = np.linalg.norm(norms) if self._setup.is_sharded else norms[0]
        return float(losses.sum()), float(norm)

    def free_memory(self) -> None:
        """Drops the gradients, and any CUDA graphs."""
        self.optimizer.zero_gradients()
        self.replayer = None

    def compile(self, rows: Batch) -> None:
        """Compiles the layers. `rows` should be like those to come, because kernels are tuned for their size."""
        self.free_memory()
        part = self.micro_batches.for_training(rows)[0].batch
        with self.device.fast_math():
            compile_checked(self.objective, part)
