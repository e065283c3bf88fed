"""Cuts a rank's rows into the parts that go through the model at once, in the shapes that its device likes."""

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.few_shapes import FewShapes
from lmkiln.data.batching.fixed_shapes import FixedShapes
from lmkiln.devices.device import Device
from lmkiln.distributed.group import Group
from lmkiln.models.forward.objective import Objective
from lmkiln.tasks.prepared_task import PreparedTask

Part = tuple[Batch, int]  # With the number of its rows that count.
_SAMPLED_STEPS, _SAMPLED_TOKENS = 128, 2**22


class MicroBatches:
    def __init__(self, objective: Objective, plan: Plan, device: Device, group: Group) -> None:
        self._plan, self._setup, self._device, self._group = plan, objective.setup, device, group
        self._pad_id = getattr(objective.model.config, "pad_token_id", None) or 0
        self._multiple = objective.length_multiple
        self.lengths = [plan.block_length]  # Those that rows are padded to, where each shape must be compiled.
        self._few: FewShapes | None = None

    def fit(self, task: PreparedTask) -> None:
        """Chooses the shapes. They follow from the data and the plan, so a resumed run has the same."""
        plan, traits = self._plan, task.recipe.traits()
        longest = min(plan.block_length, traits.longest_side or plan.block_length)
        if self._device.traces:
            powers = [2**n for n in range(4, longest.bit_length())]
            self.lengths = sorted({*(powers if traits.row_lengths else [x.length for x in plan.stages]), longest})
        elif self._device.wants_few_shapes and traits.row_lengths and (sample := self._first_batches(task)):
            longest = max(longest, min(-(-longest // self._multiple) * self._multiple, plan.model.context))
            self._few = FewShapes(sample, longest, self._multiple, self._pad_id)

    def _first_batches(self, task: PreparedTask) -> list[Batch]:
        plan, group, position, batches = self._plan, self._group, 0, []
        for _ in range(max(16, min(_SAMPLED_STEPS, _SAMPLED_TOKENS * group.size // plan.batch_tokens))):
            blocks = task.batches.blocks_in_step(plan, position, plan.batch_tokens)
            batches.append(
                task.batches.batch_for_rank(plan, position, blocks, plan.stages[-1].length, group.rank, group.size)
            )
            position += blocks
        return [batch for batch in batches if len(batch.labels) and batch.can_be_padded]

    def for_training(self, rows: Batch) -> list[Part]:
        if self._few and len(rows.labels):
            return [(part, len(part.labels)) for part in self._few.parts(rows, self._setup.micro_batch_tokens)]
        return self.for_evaluation(rows)

    def for_evaluation(self, rows: Batch) -> list[Part]:
        tokens = self._setup.micro_batch_tokens
        if self._device.traces and rows.can_be_padded:
            return FixedShapes(self.lengths, tokens, self._device.cores, self._pad_id).parts(rows)
        return [(part, len(part.labels)) for part in rows.split(tokens)] if len(rows.labels) else []
