"""Builds this rank's rows of the next batch while the device works on the present one."""

from lmkiln.config.plan import Plan, Stage
from lmkiln.data.batching.batch import Batch
from lmkiln.distributed.group import Group
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util.errors import LmkilnError


class LookAhead:
    """Holds at most one batch that was built ahead. It uses no thread."""

    def __init__(self, task: PreparedTask, plan: Plan, group: Group) -> None:
        self._batches = task.batches
        self._plan = plan
        self._group = group
        self._ready: dict[tuple[int, int, int], Batch] = {}
        self._failure: LmkilnError | None = None

    def prepare(self, position: int, stage: Stage) -> None:
        """Builds the likely next batch. If the stage changes, or fewer blocks are left, only the work is wasted."""
        try:
            blocks = max(1, self._batches.blocks_in_step(self._plan, position, stage.tokens))
            self._ready = {(position, blocks, stage.length): self._build(position, blocks, stage.length)}
        except LmkilnError as error:  # The present step is sound, and may be the last.
            self._failure = error

    def take(self, position: int, blocks: int, length: int) -> Batch | LmkilnError:
        """Returns the rows, or the error from reading them. The other ranks must hear of it before it is raised."""
        if self._failure:
            return self._failure
        try:
            return self._ready.pop((position, blocks, length), None) or self._build(position, blocks, length)
        except LmkilnError as error:
            return error

    def _build(self, position: int, blocks: int, length: int) -> Batch:
        return self._batches.batch_for_rank(self._plan, position, blocks, length, self._group.rank, self._group.size)
