"""The one training loop. It knows no task and no device by name."""

import math
from collections.abc import Callable
from typing import Any

from lmkiln.clock import AwakeClock
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import parse_duration
from lmkiln.data.rows import Batch
from lmkiln.events import Reporter
from lmkiln.files import remove_leftovers, write_text
from lmkiln.models.saving import save_model
from lmkiln.run_folder import RunFolder
from lmkiln.tasks.base import Task
from lmkiln.training import guard
from lmkiln.training.budget import Budget, crossed
from lmkiln.training.checking import compile_checked
from lmkiln.training.checkpoints import Checkpoints, Groups, explain_writing, frozen_hash, refuse_other_base
from lmkiln.training.metrics_log import MetricsLog
from lmkiln.training.model_card import model_card
from lmkiln.training.state import Leg, TrainState
from lmkiln.training.stepping import Stepper
from lmkiln.training.validation import Validator, prefixed

_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 30
_CHECKPOINT_SHARE, _VALIDATION_SHARE = 0.01, 0.1
Row = dict[str, Any]


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        options: TrainOptions,
        task: Task,
        plan: Plan,
        stepper: Stepper,
        reporter: Reporter,
        clock: AwakeClock,
    ) -> None:
        self.run, self.options, self.task, self.plan, self.stepper = run, options, task, plan, stepper
        self.reporter, self.clock = reporter, clock
        self.checkpoints = Checkpoints(run.checkpoints, reporter)
        self.weights = stepper.optimizer.parameters
        self.validator = Validator(task, plan, stepper)
        self.state = TrainState(leg=Leg(budget=options.budget))
        self.trying: str | None = None  # The automatic choice to give up if the first step fails.
        self._save_seconds = self._validation_seconds = self._saved_at = 0.0
        self._needs_compiling = plan.setup.compiler == "torch.compile"

    def rehearse(self, largest: Batch) -> None:
        """The largest step, at a rate of zero, and an evaluation. `begin` rehearses the save."""
        stepper = self.stepper
        _, norm = stepper.gradients(largest, 0)
        if math.isfinite(norm):
            stepper.optimizer.step(0.0, 1, norm)
        for tensor in stepper.optimizer.state.values():
            tensor.zero_()
        started = self.clock.now()
        stepper.assess(largest)
        tokens = min(self.plan.validation.tokens, self.task.data.valid_tokens)
        self._validation_seconds = (self.clock.now() - started) * 3 * self.plan.validation.cost * tokens / largest.size

    def begin(self) -> None:
        """Load the newest whole checkpoint, or write the first."""
        self.reporter.phase("starting", opaque=True)
        remove_leftovers(self.run.path)
        started = self.clock.now()
        if checkpoint := self.checkpoints.recover():
            refuse_other_base(checkpoint.state, self.stepper.model)
            checkpoint.load_into(self._tensors())
            self.state, self._save_seconds = checkpoint.state, 2 * (self.clock.now() - started)
            self.clock.set(self.clock.now() + self.state.seconds)
            self.reporter.say(f"Resuming from step {self.state.step:,}.")
        else:
            self.state.frozen = frozen_hash(self.stepper.model)
            self.task.prime(self.stepper.model, self.plan)
        state, total = self.state, parse_duration(self.options.budget)
        self._log = MetricsLog(self.run.metrics, state.metrics_bytes)
        sizes = {name: sum(x.nbytes for x in group.values()) for name, group in self._tensors().items()}
        self.checkpoints.check_room(sum(sizes.values()), sizes["model"], self.options.keep_checkpoints)
        if self.options.base and state.initial_metrics is None:
            state.initial_metrics = self._validate(self.plan.block_length)
            self.reporter.say(f"Validation loss before training: {state.initial_metrics['loss']:.4f}")
        self._update_usage()
        if total != parse_duration(state.leg.budget):
            self._extend()
        elif total.is_time and not state.step:
            state.leg.start = state.seconds
        self._budget = Budget(state, self.plan, self.task)
        self._saved_at = self.clock.now()
        if not checkpoint and not self.options.dry_run:
            self._checkpoint()

    def _extend(self) -> None:
        state = self.state
        if state.last_row:
            self._record(state.last_row)
        if self.validator.best and state.step:
            self._validate(self.plan.block_length)  # The finished model may remain the best.
        start = state.used(parse_duration(self.options.budget).unit)
        state.leg = Leg(budget=self.options.budget, start=start, start_factor=state.factor if state.step else None)
        state.progress, state.last_row, state.validations_since_best = 0.0, None, 0

    def train(self, should_stop: Callable[[], bool]) -> bool:
        """Step until the budget is spent. False if asked to stop before that, with everything saved."""
        state = self.state
        self.reporter.phase("training", trying=self.trying, unsaved=True)
        while not (state.last_row or self._is_spent() or self.validator.is_out_of_patience(state)):
            if self._needs_compiling and state.step:  # After step 1, so that a run that can't work fails fast.
                self._compile()
            before = state.model_copy()
            row = self.step()
            if state.guard.bad_in_a_row >= guard.BAD_STEPS_BEFORE_ROLLBACK:
                self._recover_from_bad_steps(row)
            if self._is_spent():
                state.last_row = row
                break
            if self._validation_is_due(before):
                row |= prefixed("valid", self._validate(row["length"]))
                if self.validator.is_out_of_patience(state):
                    self.reporter.say(f"Stopping early: no better model in {state.validations_since_best} validations.")
                    state.last_row = row
                    break
            self._record(row)
            if should_stop():
                self._checkpoint()
                self._save_model({})
                return False
            if self._checkpoint_is_due(before):
                self._checkpoint()
            if self.trying or "valid_loss" in row or self._saved_at > state.seconds:
                self.trying = None
                self.reporter.phase("training", unsaved=True)
        return True

    def step(self) -> Row:
        state, budget, started = self.state, self._budget, self.clock.now()
        blocks, length = budget.next_shape()
        state.progress, state.factor = budget.progress(), budget.rate_factor(blocks)
        factor = state.factor * 0.5**state.guard.rollbacks
        batch = self.task.batch(self.plan, state.position, blocks, length)
        loss, norm = self.stepper.gradients(batch, state.step + 1)
        skipped = guard.judge(loss, norm, state.guard)
        if not skipped:
            state.updates += 1
            state.loss, state.guard.last_good = loss, (state.position, blocks, length)
            self.stepper.optimizer.step(factor, state.updates, norm)
        elif state.guard.skipped <= 10:
            self.reporter.notice(f"Step {state.step + 1:,} was skipped: {skipped} update, with a loss of {loss:.4g}.")
        shape = {"position": state.position, "blocks": blocks, "length": length}
        state.step += 1
        state.position += blocks
        state.tokens += batch.tokens
        self._update_usage()
        seconds = state.seconds - started
        budget.step_seconds = 0.7 * budget.step_seconds + 0.3 * seconds if budget.step_seconds else seconds
        return {
            "step": state.step,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 3),
            "loss": loss,
            "lr": factor * self.plan.optimizer.matrix_lr,
            "grad_norm": norm,
            **shape,
            **({"skipped": skipped} if skipped else {}),
        }

    def finish(self) -> dict[str, Any]:
        """Save, then validate, then put the best model in place. Returns the task's metrics."""
        state, plan = self.state, self.plan
        self._checkpoint()
        self._save_model({})
        self.reporter.phase("final validation")
        metrics = self.validator.measure(plan.block_length)
        if state.last_row:
            self._record(state.last_row | prefixed("valid", metrics))
            state.last_row = None
            self._checkpoint()
        metrics, kept_step = self.validator.choose(metrics, state)
        loss, is_last = metrics["loss"], kept_step == state.step
        if not math.isfinite(loss) or (is_last and state.guard.bad_in_a_row > 1 and guard.is_spike(loss, state.guard)):
            raise guard.diverged(f"the final validation loss is {loss:.4g}")
        self._save_model(metrics, weights=not is_last)
        state.seconds = self.clock.now()
        initial = prefixed("initial_valid", state.initial_metrics or {})
        ending = {"best_step": kept_step, "stopped_early": self.validator.is_out_of_patience(state)}
        return {**ending, **prefixed("valid", metrics), **initial}

    def _update_usage(self) -> None:
        state, options = self.state, self.options
        state.seconds = self.clock.now()
        amounts = (
            options.budget,
            options.evaluate_every,
            options.checkpoint_every,
            self.plan.schedule.warmup,
        )
        if not self.task.data.is_stream or any("epoch" in str(amount).lower() for amount in amounts):
            state.epochs = state.position / self.task.blocks_per_epoch(self.plan)

    def _is_spent(self) -> bool:
        self.state.seconds = self.clock.now()
        self._budget.reserve_seconds = (
            2 * self._save_seconds + (1.1 + self.plan.validation.averages) * self._validation_seconds + 0.1
        )
        return self._budget.is_spent()

    def _record(self, row: Row) -> None:
        with explain_writing(self.run.path):
            self._log.write(row)
        total = parse_duration(self.options.budget)
        fraction = min(1.0, self.state.used(total.unit) / total.amount)
        self.reporter.emit("step", **row, fraction=fraction, budget_seconds=total.amount if total.is_time else None)

    def _compile(self) -> None:
        plan, objective = self.plan, self.stepper.objective
        self.reporter.phase("compiling", opaque=True, trying=None if self.options.compile else "compiler")
        length = plan.stages[self.state.stage].length
        rows = max(1, min(plan.batch_tokens, plan.setup.micro_batch_tokens) // length)
        compile_checked(objective, self.task.rehearsal_batch(rows, length))
        self._needs_compiling, self.state.seconds = False, self.clock.now()
        if self._budget.total.is_time and self.state.step == 1:
            self.state.leg.start = self.state.seconds
        self.reporter.phase("training", unsaved=True)

    def _validation_is_due(self, before: TrainState) -> bool:
        if self.options.evaluate_every:
            return crossed(parse_duration(self.options.evaluate_every), before, self.state)
        times, total = self.plan.validation.times, self._budget.total
        with_the_rest = self.state.validation_seconds + (2 + self.plan.validation.averages) * self._validation_seconds
        if total.is_time and with_the_rest > _VALIDATION_SHARE * total.amount:
            return False
        return int(self._budget.progress() * times) > int(self.state.progress * times)

    def _validate(self, length: int) -> dict[str, float]:
        self.reporter.phase("validating", unsaved=self.state.step > 0)
        started = self.clock.now()
        metrics = self.validator.measure(length)
        self._validation_seconds = self.clock.now() - started
        self.state.validation_seconds += self._validation_seconds
        self.validator.note(metrics, self.state)
        return metrics

    def _checkpoint_is_due(self, before: TrainState) -> bool:
        if self.state.guard.bad_in_a_row:
            return False  # The weights may be damaged, and saving them would push out a good checkpoint.
        if self.options.checkpoint_every:
            return crossed(parse_duration(self.options.checkpoint_every), before, self.state)
        interval = max(_LEAST_SECONDS_BETWEEN_CHECKPOINTS, self._save_seconds / _CHECKPOINT_SHARE)
        return self.state.seconds - self._saved_at >= interval

    def _tensors(self) -> Groups:
        groups: Groups = {
            "model": self.weights,
            "optimizer": self.stepper.optimizer.state,
            "best": self.validator.best,
            "average": self.validator.average,
        }
        return {name: group for name, group in groups.items() if group}

    def _checkpoint(self) -> None:
        self.reporter.phase("saving", opaque=True, unsaved=self.state.step > 0)
        started = self.clock.now()
        with explain_writing(self.run.checkpoints):
            self.state.metrics_bytes = self._log.sync()
            self.checkpoints.save(self.state, self._tensors(), self.options.keep_checkpoints)
        self._saved_at = self.clock.now()
        self._save_seconds = self._saved_at - started

    def _save_model(self, metrics: dict[str, float], weights: bool = True) -> None:
        card = model_card(self.task, self.plan, self.state, metrics)
        with explain_writing(self.run.model):
            if weights:
                self.reporter.phase("saving", opaque=True, unsaved=True)
                save_model(self.stepper.model, self.task.data.tokenizer, card, self.run.model)
            else:
                write_text(self.run.model / "README.md", card)

    def _recover_from_bad_steps(self, row: Row) -> None:
        """Weights go back to a checkpoint; the step count and the data go on, past whatever did the harm."""
        state, record = self.state, self.state.guard
        record.bad_in_a_row = 0
        if row["skipped"] == "spike" and record.last_good:
            earlier = self.task.batch(self.plan, *record.last_good)
            if not guard.is_spike(self.stepper.assess(earlier)[0] / max(1, earlier.targets), record):
                record.usual_loss = row["loss"]  # The model is sound: it is the text that has changed.
                return
        self.reporter.phase("rolling back", opaque=True)
        checkpoints = self.checkpoints.whole(newest_first=not record.rollbacks)
        checkpoint = next((found for found in checkpoints if not found.state.guard.bad_in_a_row), None)
        if checkpoint is None or record.rollbacks == guard.MOST_ROLLBACKS:
            self._record(row)
            raise guard.diverged(
                f"updates were still {row['skipped']} at step {state.step:,}, after {record.rollbacks} rollbacks"
            )
        checkpoint.load_into({name: group for name, group in self._tensors().items() if name in ("model", "optimizer")})
        state.updates, record.usual_loss = checkpoint.state.updates, checkpoint.state.guard.usual_loss
        record.rollbacks += 1
        row["rolled_back_to"] = checkpoint.state.step
        self.reporter.notice(
            f"{guard.BAD_STEPS_BEFORE_ROLLBACK} updates in a row were skipped. Rolled back from step {state.step:,} "
            f"to the weights of step {checkpoint.state.step:,}, and halved the rates."
        )
        self.reporter.phase("training", unsaved=True)
