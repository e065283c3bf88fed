"""The one training loop. It knows no task and no device by name.

Every rank runs it. They stay in step because each decision rests on rank 0's clock and on numbers that all share.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.runs.state import FirstStep, TrainState
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training import guard
from lmkiln.training.budget import Budget
from lmkiln.training.checkpointer import Checkpointer
from lmkiln.training.clock import RunClock
from lmkiln.training.evaluator import Evaluator
from lmkiln.training.final_model import FinalModel
from lmkiln.training.look_ahead import LookAhead
from lmkiln.training.model_saver import ModelSaver
from lmkiln.training.rollback import Rollback
from lmkiln.training.step import Stepper
from lmkiln.training.timetable import Timetable
from lmkiln.training.validation import Validator, prefixed
from lmkiln.training.writer import Row, RunWriter
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter

_MOST_NOTICES_OF_SKIPPING = 10
_MOST_STEPS_PASSED_OVER = 8


@dataclass(kw_only=True)
class Trainer:
    """Runs `begin`, `train` and `finish`, in that order. startup.py builds its parts, which share one `state`."""

    task: PreparedTask
    plan: Plan
    state: TrainState
    is_resumed: bool
    riskiest_choice: str | None  # The automatic choice to give up if the first step fails.
    clock: RunClock
    budget: Budget
    timetable: Timetable
    batches: LookAhead
    stepper: Stepper
    evaluator: Evaluator
    validator: Validator
    rollback: Rollback
    checkpointer: Checkpointer
    writer: RunWriter
    saver: ModelSaver
    final_model: FinalModel
    reporter: Reporter

    def begin(self) -> None:
        """Validates a base model, takes up a changed budget, and writes a new run's first checkpoint."""
        state = self.state
        if self.is_resumed:
            self.reporter.say(f"Resuming from step {state.step:,}.")
            self.writer.note(resumed=self.stepper.group.size)
        if self.task.options.base and state.initial_metrics is None:
            state.initial_metrics = self._validate(self.plan.block_length)
            self.reporter.say(f"Validation loss before training: {state.initial_metrics['loss']:.4f}")
            if not self.task.options.dry_run:
                self.final_model.keep_initial_outputs()
        if not state.step:  # It may take long, so it comes before the schedule starts and is in the first checkpoint.
            self._before_step()
        if not self.is_resumed:
            self.task.recipe.before_first_step(self.stepper.model, self.plan)
        self.clock.read()
        self.budget.count_epochs()
        if self.budget.has_changed():
            self._extend()
        elif not state.step:
            self.budget.start_schedule_now()
        self.timetable.restart_checkpoint_interval()
        if not self.is_resumed and not self.task.options.dry_run:
            self.writer.note(ledger=self.task.batches.ledger(self.plan))
            self._checkpoint()

    def train(self) -> bool:
        """Steps until the budget is spent. Returns False if asked to stop before that, with everything saved."""
        state = self.state
        needs_compiling = self.plan.setup.compiler == "torch.compile"
        is_first_step = True
        self.reporter.phase("training", trying=self.riskiest_choice, unsaved=True)
        while not (state.last_row or self._is_spent() or self.validator.is_out_of_patience(state)):
            if needs_compiling and state.step:  # After step 1, so that a run that can't work fails fast.
                self._compile()
                needs_compiling = False

            before = state.model_copy()
            row = self.step()
            if state.guard.bad_in_a_row >= guard.BAD_STEPS_BEFORE_ROLLBACK:
                self.rollback.recover(row)
            if self.timetable.milestone_is_due(before):
                self.saver.save_milestone(state)
                self.reporter.phase("training", unsaved=True)
            if self._is_spent():
                state.last_row = row  # It is recorded with the final validation.
                break

            validates = self.timetable.validation_is_due(before)
            if validates:
                row |= prefixed("valid", self._validate(row["length"]))
                if self.validator.is_out_of_patience(state):
                    self.reporter.say(f"Stopping early: no better model in {state.validations_since_best} validations.")
                    state.last_row = row
                    break
            self.writer.record(row)

            if self.clock.is_stopping:
                self._checkpoint()
                self.final_model.save_unvalidated()
                return False
            samples = self.timetable.sample_is_due(validates)
            if samples:
                with self.timetable.timing_sample():
                    self.sample()
            saves = self.timetable.checkpoint_is_due(before)
            if saves:
                self._checkpoint()

            # The phase has changed, or the riskiest choice has proved itself and is to blame for nothing later.
            if validates or samples or saves or (is_first_step and self.riskiest_choice):
                self.reporter.phase("training", unsaved=True)
            is_first_step = False

        for notice in self.budget.closing_notices():
            self.reporter.notice(notice)
        return True

    def step(self) -> Row:
        """Trains on the next batch, unless its update is unsafe, and returns the step's row of metrics.jsonl."""
        state = self.state
        started = state.seconds
        position = state.position
        blocks, length = self.budget.next_shape()
        rows = self._rows(blocks, length)
        self._before_step()
        schedule_factor = self.budget.rate_factor(blocks)
        state.progress = self.budget.progress()
        state.factor = schedule_factor
        factor = schedule_factor * 0.5**state.guard.rollbacks

        build_next = partial(self.batches.prepare, position + blocks, self.plan.stages[state.stage])
        loss, norm, tokens = self.stepper.gradients(rows, state.step + 1, build_next)
        skipped = guard.why_skip(loss, norm, state.guard)
        if not skipped:
            state.updates += 1
            if state.updates == 1:
                state.first_step = FirstStep(position=position, blocks=blocks, length=length, loss=loss)
            state.loss = loss
            state.guard.last_good = (position, blocks, length)
            self.stepper.optimizer.step(factor, state.updates, norm)
        elif state.guard.skipped <= _MOST_NOTICES_OF_SKIPPING:
            self.reporter.notice(f"Step {state.step + 1:,} was skipped: {skipped} update, with a loss of {loss:.4g}.")

        state.step += 1
        state.position += blocks
        state.tokens += tokens
        self.budget.time_step(self.clock.read() - started)
        self.budget.count_epochs()
        row: Row = {
            "step": state.step,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 3),
            "loss": loss,
            "lr": factor * self.plan.optimizer.matrix_lr,
            "grad_norm": norm,
            "position": position,
            "blocks": blocks,
            "length": length,
        }
        if skipped:
            row["skipped"] = skipped
        return row

    def finish(self) -> dict[str, Any]:
        """Saves, then validates, then puts the best model in place. Returns the summary's results."""
        state = self.state
        self._checkpoint()
        # In case validation fails. A head is calibrated afterwards, and its model is too large to write twice.
        is_saved = not self.plan.fine_tuning and self.final_model.save_unless_one_exists()
        self.reporter.phase("final validation")
        started = self.clock.read()
        metrics = self.validator.measure(self.plan.block_length)
        after_another = 2 * self.clock.read() - started + self.timetable.save_seconds
        may_average = not self.budget.total.is_time or after_another < self.budget.total.amount
        if state.last_row:
            self.writer.record(state.last_row | prefixed("valid", metrics))
            state.last_row = None
            self._checkpoint()
        return self.final_model.choose_and_save(metrics, may_average, is_saved)

    def sample(self) -> str:
        """Returns text that shows what the model can do, and keeps it for the report."""
        self.reporter.phase("writing a sample", opaque=True, unsaved=True)
        self.stepper.device.seed(self.task.options.seed)
        with self.evaluator.plain_model() as model:
            text = self.task.sample(model)
        self.writer.note(sample=text)
        return text

    def _extend(self) -> None:
        """Closes the leg of the earlier budget, and starts one for the new budget."""
        state = self.state
        if state.last_row:
            self.writer.record(state.last_row)
        if self.validator.best and state.step:
            self._validate(self.plan.block_length)  # The finished model may remain the best.
        self.writer.note(earlier_budget=state.leg.budget, budget=self.task.options.budget)
        self.budget.start_new_leg()

    def _before_step(self) -> None:
        def should_stop() -> bool:
            self.clock.read()
            return self.clock.is_stopping

        evaluator = self.evaluator
        self.task.batches.before_step(evaluator.model, self.plan, self.state.position, evaluator.eval_step, should_stop)

    def _is_spent(self) -> bool:
        self.budget.reserve(self.timetable.reserved_seconds() + self.final_model.review_seconds())
        if self.budget.total.is_time:
            self._pass_over_long_examples()
            self.budget.next_step_size = self.task.batches.step_size(self.plan, self.state.position)
        return self.budget.is_spent()

    def _pass_over_long_examples(self) -> None:
        """An example that is too long for the time left would overrun the budget, or end the run early."""
        batches = self.task.batches
        if not self.budget.has_time_for(1):
            return
        position = self.state.position
        for _ in range(_MOST_STEPS_PASSED_OVER):
            if self.budget.has_time_for(batches.step_size(self.plan, position)):
                self.state.position = position
                return
            position += batches.blocks_in_step(self.plan, position, self.plan.batch_tokens)

    def _rows(self, blocks: int, length: int) -> Batch:
        """Returns this rank's share of the next step. If the data can't be read, the run saves before it gives up."""
        rows = self.batches.take(self.state.position, blocks, length)
        any_failed = self.stepper.group.numbers([isinstance(rows, LmkilnError)]).any()
        if any_failed and self.state.step and not self.state.guard.bad_in_a_row:
            self._checkpoint()
        if isinstance(rows, LmkilnError):
            raise rows
        return rows

    def _compile(self) -> None:
        self.reporter.phase("compiling", opaque=True, trying=None if self.task.options.compile else "compiler")
        self.stepper.compile(self._rows(*self.budget.next_shape()))
        self.clock.read()
        if self.state.step == 1:
            self.budget.start_schedule_now()
        self.reporter.phase("training", unsaved=True)

    def _validate(self, length: int) -> Metrics:
        self.reporter.phase("validating", unsaved=self.state.step > 0)
        with self.timetable.timing_validation():
            metrics = self.validator.measure(length)
        self.validator.track(metrics, self.state)
        return metrics

    def _checkpoint(self) -> None:
        self.reporter.phase("saving", opaque=True, unsaved=self.state.step > 0)
        with self.timetable.timing_checkpoint():
            self.writer.sync()
            self.checkpointer.save(self.state)
