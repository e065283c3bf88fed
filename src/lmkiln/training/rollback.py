"""Recovers a run whose updates keep being skipped."""

from dataclasses import dataclass

from lmkiln.config.plan import Plan
from lmkiln.runs.state import TrainState
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training import guard
from lmkiln.training.checkpointer import Checkpointer
from lmkiln.training.evaluator import Evaluator
from lmkiln.training.writer import Row, RunWriter
from lmkiln.util.events import Reporter

_MOST_ROLLBACKS = 2  # The first goes to the newest checkpoint, and the second to the oldest.


@dataclass(frozen=True)
class Rollback:
    """Takes the weights back to a checkpoint. The step count and the data go on, past whatever did the harm."""

    task: PreparedTask
    plan: Plan
    state: TrainState
    evaluator: Evaluator
    checkpointer: Checkpointer
    writer: RunWriter
    reporter: Reporter

    def recover(self, row: Row) -> None:
        """Rolls back, and notes that in the last step's row. Raises if there is nothing left to try."""
        state = self.state
        state.guard.bad_in_a_row = 0
        if row["skipped"] == "spike" and self._is_model_sound():
            state.guard.usual_loss = row["loss"]  # It is the text that has changed.
            return
        self.reporter.phase("rolling back", opaque=True)
        rollbacks = state.guard.rollbacks
        saved = self.checkpointer.roll_back(newest=not rollbacks) if rollbacks < _MOST_ROLLBACKS else None
        if saved is None:
            self.writer.record(row)
            raise guard.diverged(
                f"updates were still {row['skipped']} at step {state.step:,}, after {rollbacks} rollbacks"
            )
        state.updates = saved.updates
        state.guard.usual_loss = saved.guard.usual_loss
        state.guard.rollbacks += 1
        row["rolled_back_to"] = saved.step
        self.reporter.notice(
            f"{guard.BAD_STEPS_BEFORE_ROLLBACK} updates in a row were skipped. Rolled back from step {state.step:,} "
            f"to the weights of step {saved.step:,}, and halved the rates."
        )
        self.reporter.phase("training", unsaved=True)

    def _is_model_sound(self) -> bool:
        """Tells whether the last good batch still has a usual loss."""
        if not self.state.guard.last_good:
            return False
        batch = self.task.batches.batch(self.plan, *self.state.guard.last_good)
        return not guard.is_spike(self.evaluator.mean_loss(batch), self.state.guard)
