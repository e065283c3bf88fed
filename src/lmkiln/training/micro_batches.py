"""Cuts a rank's rows into the parts that go through the model at once, in the shapes that its device likes."""

import math
from typing import NamedTuple

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.few_shapes import FewShapes
from lmkiln.data.batching.fixed_shapes import FixedShapes
from lmkiln.devices.device import Device
from lmkiln.distributed.group import Group
from lmkiln.models.forward.objective import Objective
from lmkiln.tasks.prepared_task import PreparedTask

# These bound the time that sampling the first batches adds to starting.
_MOST_SAMPLED_STEPS = 128
_MOST_SAMPLED_TOKENS = 2**22
_FEWEST_SAMPLED_STEPS = 16


class MicroBatch(NamedTuple):
    batch: Batch
    real_rows: int  # The others are only padding.


class MicroBatches:
    """The shapes follow from the task's data and the plan, so a resumed run has the same.

    `in_lockstep` says that the ranks talk in mid-pass, as they do under DDP and FSDP.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        device: Device,
        group: Group,
        task: PreparedTask | None,
        in_lockstep: bool,
    ) -> None:
        self._plan = plan
        self._setup = objective.setup
        self._device = device
        self._group = group
        self._in_lockstep = in_lockstep
        self._pad_id = getattr(objective.model.config, "pad_token_id", None) or 0
        self._spare_rows: Batch | None = None
        self.lengths = [plan.block_length]  # Those that rows are padded to, where each shape must be compiled.
        self._few_shapes: FewShapes | None = None
        if task and device.traces:
            self.lengths = self._traced_lengths(task)
        elif task and device.wants_few_shapes:
            self._few_shapes = self._choose_few_shapes(task, objective.length_multiple)

    def _longest_row(self, task: PreparedTask) -> int:
        return min(self._plan.block_length, task.recipe.traits().longest_side or self._plan.block_length)

    def _traced_lengths(self, task: PreparedTask) -> list[int]:
        """Returns powers of two for examples, and each stage's length for packed text."""
        longest = self._longest_row(task)
        if task.recipe.traits().row_lengths:
            lengths = [2**exponent for exponent in range(4, longest.bit_length())]
        else:
            lengths = [stage.length for stage in self._plan.stages]
        return sorted({*lengths, longest})

    def _choose_few_shapes(self, task: PreparedTask, multiple: int) -> FewShapes | None:
        """Returns shapes that hold the run's first batches with little padding, or None if it needs none."""
        if not task.recipe.traits().row_lengths:
            return None
        sample = self._first_batches(task)
        if not sample:
            return None
        longest = self._longest_row(task)
        rounded = min(math.ceil(longest / multiple) * multiple, self._plan.model.context)
        return FewShapes(sample, max(longest, rounded), multiple, self._pad_id)

    def _first_batches(self, task: PreparedTask) -> list[Batch]:
        plan = self._plan
        group = self._group
        steps = min(_MOST_SAMPLED_STEPS, _MOST_SAMPLED_TOKENS * group.size // plan.batch_tokens)
        position = 0
        batches = []
        for _ in range(max(_FEWEST_SAMPLED_STEPS, steps)):
            blocks = task.batches.blocks_in_step(plan, position, plan.batch_tokens)
            batch = task.batches.batch_for_rank(plan, position, blocks, plan.stages[-1].length, group.rank, group.size)
            if len(batch.labels) and batch.can_be_padded:
                batches.append(batch)
            position += blocks
        return batches

    def for_training(self, rows: Batch) -> list[MicroBatch]:
        if self._few_shapes and len(rows.labels):
            padded = self._few_shapes.parts(rows, self._setup.micro_batch_tokens)
            parts = [MicroBatch(part, len(part.labels)) for part in padded]
        else:
            parts = self._split(rows)
        return self._evened(parts) if self._in_lockstep else parts

    def for_evaluation(self, rows: Batch) -> list[MicroBatch]:
        parts = self._split(rows)
        return self._evened(parts) if self._setup.is_sharded else parts

    def _split(self, rows: Batch) -> list[MicroBatch]:
        tokens = self._setup.micro_batch_tokens
        if self._device.traces and rows.can_be_padded:
            shapes = FixedShapes(self.lengths, tokens, self._device.cores, self._pad_id)
            return [MicroBatch(part, real_rows) for part, real_rows in shapes.parts(rows)]
        if not len(rows.labels):
            return []
        return [MicroBatch(part, len(part.labels)) for part in rows.split(tokens)]

    def _evened(self, parts: list[MicroBatch]) -> list[MicroBatch]:
        """Adds passes that count for nothing, because FSDP needs all ranks for every pass, and DDP for the last."""
        if not self._spare_rows:  # This is in the dry step, when all ranks have rows.
            first = parts[0].batch
            self._spare_rows = first.rows(slice(max(2, first.rows_together)))
        needed = int(self._group.numbers([len(parts)]).max()) if self._setup.is_sharded else 1
        return parts + [MicroBatch(self._spare_rows, 0)] * (needed - len(parts))
