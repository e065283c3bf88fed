"""Builds this rank's rows of the next batch while the device works on the present one."""

from lmkiln.config.plan import Plan, Stage
from lmkiln.data.batching.batch import Batch
from lmkiln.distributed.group import Group
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util.errors import LmkilnError


class LookAhead:
    def __init__(self, task: PreparedTask, plan: Plan, group: Group) -> None:
        self._task, self._plan, self._group = task, plan, group
        self._ready: dict[tuple[int, int, int], Batch] = {}
        self._failure: LmkilnError | None = None

    def prepare(self, position: int, stage: Stage) -> None:
        """A guess: the stage may change, or the budget leave fewer blocks. A wrong one only wastes the work."""
        try:
            wanted = (
                position,
                max(1, self._task.batches.blocks_in_step(self._plan, position, stage.tokens)),
                stage.length,
            )
            self._ready = {wanted: self._build(*wanted)}
        except LmkilnError as error:  # The present step is sound, and may be the last.
            self._failure = error

    def take(self, position: int, blocks: int, length: int) -> Batch | LmkilnError:
        """Or what kept the data from being read. The other ranks must hear of that before it is raised."""
        if self._failure:
            return self._failure
        try:
            return self._ready.pop((position, blocks, length), None) or self._build(position, blocks, length)
        except LmkilnError as error:
            return error

    def _build(self, position: int, blocks: int, length: int) -> Batch:
        return self._task.batches.batch_for_rank(
            self._plan, position, blocks, length, self._group.rank, self._group.size
        )
