"""The one training loop. It knows no task and no device by name.

Every rank runs it. They stay in step because each decision rests on rank 0's clock and on numbers that all share.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import parse_duration
from lmkiln.data.batching.batch import Batch
from lmkiln.distributed.fsdp import local
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.loss_scale import LossScale
from lmkiln.runs.state import FirstStep, Leg, TrainState
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training import guard
from lmkiln.training.budget import Budget, crossed, share_used
from lmkiln.training.device_check import WrongNumbers
from lmkiln.training.look_ahead import LookAhead
from lmkiln.training.step import Stepper
from lmkiln.training.validation import Validator, prefixed
from lmkiln.training.verdict import Judge
from lmkiln.training.writer import RunWriter
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import remove

_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 30
_CHECKPOINT_SHARE, _VALIDATION_SHARE, _SAMPLE_SHARE = 0.01, 0.1, 0.005
_VALIDATION_MARGIN = 1.3  # One validation can take this much longer than the one before.
_SAMPLE_MARKS = (0.1, 0.3, 0.6)
_FEW_STEPS = 10
Row = dict[str, Any]


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        options: TrainOptions,
        task: PreparedTask,
        plan: Plan,
        stepper: Stepper,
        reporter: Reporter,
        clock: AwakeClock,
    ) -> None:
        self.options, self.task, self.plan, self.stepper = options, task, plan, stepper
        self.reporter, self.clock, self.group = reporter, clock, stepper.group
        self._model_folder = run.model
        self.validator = Validator(task, plan, stepper)
        self.writer = RunWriter(run, task, plan, stepper, self.validator, reporter)
        self._batches = LookAhead(task, plan, stepper.group)
        self.state = TrainState(leg=Leg(budget=options.budget))
        self.trying: str | None = None  # The automatic choice to give up if the first step fails.
        self.should_stop: Callable[[], bool] = lambda: False
        self._save_seconds = self._validation_seconds = self._saved_at = self._sample_seconds = self._noted_at = 0.0
        self._has_validated = False  # Until then, `_validation_seconds` is a guess from the rehearsal.
        self._needs_compiling, self._is_stopping = plan.setup.compiler == "torch.compile", False

    def _now(self) -> float:
        """Rank 0's time. The same exchange tells everyone if anyone has been asked to stop."""
        told = self.group.numbers([self.clock.now(), self.should_stop()])
        self.state.seconds, self._is_stopping = float(told[0, 0]), bool(told[:, 1].any())
        return self.state.seconds

    def take_dry_steps(self, batches: list[Batch]) -> None:
        """Each step, the largest last, at a rate of zero, and an evaluation. `begin` rehearses the save."""
        stepper = self.stepper
        for batch in batches:
            loss, norm, _ = stepper.gradients(batch, 0)
            if stepper.loss_scale and not math.isfinite(loss):
                raise _overflow(self.options)
            if math.isfinite(norm):
                stepper.optimizer.step(0.0, 1, norm)
            if stepper.device.traces:
                stepper.eval_step(batch)
        for tensor in stepper.optimizer.state.values():
            local(tensor).zero_()
        stepper.device.end_graph()
        started = self._now()
        stepper.eval_step(batch)
        tokens = min(self.plan.validation.tokens, self.task.data.valid_tokens)
        self._validation_seconds = (self._now() - started) * 3 * self.plan.validation.cost * tokens / batch.size

    def begin(self) -> None:
        """Load the newest whole checkpoint, or write the first."""
        self.reporter.phase("starting", opaque=True)
        started = self._now()
        if saved := self.writer.restore():
            self._save_seconds, self.state = 2 * (self._now() - started), saved
            self.clock.set(self.clock.now() + saved.seconds)
            self.reporter.say(f"Resuming from step {saved.step:,}.")
            self.writer.note(saved, resumed=self.group.size)
        else:
            self.state.frozen = self.stepper.frozen
            if not self.plan.setup.is_sharded:  # That was primed while it was whole.
                self.task.recipe.initialise_from_data(self.stepper.model, self.plan)
                self.group.broadcast_tensors(list(self.stepper.optimizer.parameters.values()))
                self.stepper.device.end_graph()
        state, total = self.state, parse_duration(self.options.budget)
        if self.stepper.loss_scale:
            self.stepper.loss_scale = state.loss_scale = state.loss_scale or LossScale()
        if self.options.base and state.initial_metrics is None:
            state.initial_metrics = self._validate(self.plan.block_length)
            self.reporter.say(f"Validation loss before training: {state.initial_metrics['loss']:.4f}")
        self._update_usage()
        if total != parse_duration(state.leg.budget):
            self._extend()
        elif total.is_time and not state.step:
            state.leg.start = state.seconds
        self._budget = Budget(state, self.plan, self.task)
        self._saved_at = state.seconds
        if not saved and not self.options.dry_run:
            self.writer.note(state, ledger=self.task.batches.ledger(self.plan))
            self._checkpoint()

    def _extend(self) -> None:
        state = self.state
        if state.last_row:
            self._record(state.last_row)
        if self.validator.best and state.step:
            self._validate(self.plan.block_length)  # The finished model may remain the best.
        self.writer.note(state, earlier_budget=state.leg.budget, budget=self.options.budget)
        start = state.used(parse_duration(self.options.budget).unit)
        state.leg = Leg(budget=self.options.budget, start=start, start_factor=state.factor if state.step else None)
        state.progress, state.last_row, state.validations_since_best = 0.0, None, 0

    def train(self) -> bool:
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
            if self._is_stopping:
                self._checkpoint()
                self._save_unvalidated_model()
                return False
            sampled, saves = self._sample_if_due("valid_loss" in row), self._checkpoint_is_due(before)
            if saves:
                self._checkpoint()
            if self.trying or "valid_loss" in row or sampled or saves:
                self.trying = None
                self.reporter.phase("training", unsaved=True)
        if self._budget.total.is_time and state.step < _FEW_STEPS and self._is_spent():
            self.reporter.notice(
                f"The budget of {self.options.budget} left time for fewer than {_FEW_STEPS} steps, so the model has "
                "learnt little. Resume the run with a larger --budget."
            )
        if unused := self._budget.why_unused():
            self.reporter.notice(unused)
        return True

    def step(self) -> Row:
        state, budget, started = self.state, self._budget, self.state.seconds
        blocks, length = budget.next_shape()
        rows = self._rows(blocks, length)
        state.progress, state.factor = budget.progress(), budget.rate_factor(blocks)
        factor = state.factor * 0.5**state.guard.rollbacks
        build_next = partial(self._batches.prepare, state.position + blocks, self.plan.stages[state.stage])
        loss, norm, tokens = self.stepper.gradients(rows, state.step + 1, build_next)
        skipped = guard.judge(loss, norm, state.guard)
        if not skipped:
            state.updates += 1
            if state.updates == 1:
                state.first_step = FirstStep(position=state.position, blocks=blocks, length=length, loss=loss)
            state.loss, state.guard.last_good = loss, (state.position, blocks, length)
            self.stepper.optimizer.step(factor, state.updates, norm)
        elif state.guard.skipped <= 10:
            self.reporter.notice(f"Step {state.step + 1:,} was skipped: {skipped} update, with a loss of {loss:.4g}.")
        shape = {"position": state.position, "blocks": blocks, "length": length}
        state.step += 1
        state.position += blocks
        state.tokens += tokens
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

    def _rows(self, blocks: int, length: int) -> Batch:
        """This rank's share of the next step. If the data can't be read, the run saves before it gives up."""
        rows = self._batches.take(self.state.position, blocks, length)
        any_failed = self.group.numbers([isinstance(rows, LmkilnError)]).any()
        if any_failed and self.state.step and not self.state.guard.bad_in_a_row:
            self._checkpoint()
        if isinstance(rows, LmkilnError):
            raise rows
        return rows

    def finish(self) -> dict[str, Any]:
        """Save, then validate, then put the best model in place. Returns the task's metrics."""
        state, plan = self.state, self.plan
        self._checkpoint()
        # In case validation fails. An earlier model stays until its successor is known to be sound.
        is_saved = not self.group.broadcast(self._model_folder.exists()) and self._save_unvalidated_model()
        self.reporter.phase("final validation")
        started = self._now()
        metrics = self.validator.measure(plan.block_length)
        with_another = 2 * self._now() - started + self._save_seconds
        may_average = not self._budget.total.is_time or with_another < self._budget.total.amount
        if state.last_row:
            self._record(state.last_row | prefixed("valid", metrics))
            state.last_row = None
            self._checkpoint()
        judge = Judge(self.task, plan, self.stepper, state, metrics)
        metrics, kept_step = self.validator.choose(metrics, state, may_average)
        loss, is_last = metrics["loss"], kept_step == state.step
        if not math.isfinite(loss) or (is_last and state.guard.bad_in_a_row > 1 and guard.is_spike(loss, state.guard)):
            if is_saved and self.group.is_leader:
                remove(self._model_folder)
            raise guard.diverged(f"the final validation loss is {loss:.4g}, so these weights were not saved as a model")
        verdict = judge.verdict(metrics, kept_step)
        if verdict.notice:
            self.reporter.notice(verdict.notice)
        if is_tuned := self._tune():
            metrics = self.validator.measure(plan.block_length)
        self.writer.save_model(state, metrics, weights=is_tuned or not is_last or not is_saved)
        self._now()
        initial = prefixed("initial_valid", state.initial_metrics or {})
        ending = {
            "best_step": kept_step,
            "stopped_early": self.validator.is_out_of_patience(state),
            "diverged": verdict.diverged,
            "worse_than_start": verdict.worse_than_start,
        }
        return {**ending, **prefixed("valid", metrics), **initial}

    def _save_unvalidated_model(self) -> bool:
        """Saves the present weights as the run's model, unless they are ruined. Returns whether it did."""
        if not self.validator.gives_numbers():
            return False
        self.writer.save_model(self.state, {})
        return True

    def _tune(self) -> bool:
        if not self.plan.validation.tuning_share:
            return False
        self.reporter.phase("tuning")
        total, times = self._budget.total, [self._now()]

        def has_time(trials: int) -> bool:
            times.append(self._now())
            trial = max(later - earlier for earlier, later in pairwise(times[-3:]))
            return not total.is_time or times[-1] + (trials + 1) * trial + self._save_seconds < total.amount

        with self.stepper.plain_model() as model:
            return self.task.recipe.tune(model, self.plan, has_time)

    def sample(self) -> str:
        self.reporter.phase("writing a sample", opaque=True, unsaved=True)
        self.stepper.device.seed(self.options.seed)
        with self.stepper.plain_model() as model:
            text = self.task.sample(model)
        self.writer.note(self.state, sample=text)
        return text

    def _sample_if_due(self, validated: bool) -> bool:
        state = self.state
        at_mark = state.seconds > 3 and any(state.progress < mark <= self._budget.progress() for mark in _SAMPLE_MARKS)
        if (
            not (validated or at_mark)
            or self._sample_seconds > _SAMPLE_SHARE * state.seconds
            or state.guard.bad_in_a_row
        ):
            return False
        started = state.seconds
        self.sample()
        self._sample_seconds += self._now() - started
        return True

    def _update_usage(self) -> None:
        state, options = self.state, self.options
        self._now()
        amounts = (options.budget, options.evaluate_every, options.checkpoint_every, self.plan.schedule.warmup)
        if not self.task.data.is_stream or any("epoch" in str(amount).lower() for amount in amounts):
            state.epochs = state.position / self.task.batches.blocks_per_epoch(self.plan)

    def _is_spent(self) -> bool:
        validation, budget = self.plan.validation, self._budget
        # An average of weights needs a validation of its own. It exists only after an earlier one.
        is_cheap = self._validation_seconds <= _VALIDATION_SHARE / 2 * budget.total.amount
        validations = 2 if self.state.averaged and is_cheap else 1
        ending = self._seconds_to_end(validations)
        budget.reserve_seconds = ending + validation.tuning_share * (budget.total.amount - self.state.leg.start)
        return budget.is_spent()

    def _seconds_to_end(self, validations: int) -> float:
        """Returns how long this many validations and the last saves may take."""
        return validations * _VALIDATION_MARGIN * self._validation_seconds + 2 * self._save_seconds + 0.2

    def _record(self, row: Row) -> None:
        self.writer.record(row)
        state, total = self.state, parse_duration(self.options.budget)
        if not self._noted_at or state.seconds >= 1.02 * self._noted_at + 1:
            self._noted_at = state.seconds
            self.writer.note(state, memory=self.stepper.device.memory_in_use())
        fraction = share_used(state, self.plan, total)
        self.reporter.emit("step", **row, fraction=fraction, budget_seconds=total.amount if total.is_time else None)

    def _compile(self) -> None:
        self.reporter.phase("compiling", opaque=True, trying=None if self.options.compile else "compiler")
        self.stepper.compile(self._rows(*self._budget.next_shape()))
        self._needs_compiling = False
        self._now()
        if self._budget.total.is_time and self.state.step == 1:
            self.state.leg.start = self.state.seconds
        self.reporter.phase("training", unsaved=True)

    def _validation_is_due(self, before: TrainState) -> bool:
        if self.options.evaluate_every:
            return crossed(parse_duration(self.options.evaluate_every), before, self.state)
        times, total = self.plan.validation.times, self._budget.total
        with_the_rest = self.state.validation_seconds + (2 + self.plan.validation.averages) * self._validation_seconds
        if self.plan.validation.cost > 1 and not self._has_validated:
            # The cost of decoding can't be guessed well, and the time kept for the end rests on it. So it is measured.
            is_affordable = self.state.seconds + self._seconds_to_end(2) < total.amount
        else:
            is_affordable = with_the_rest <= _VALIDATION_SHARE * total.amount
        if total.is_time and not is_affordable:
            return False
        return int(self._budget.progress() * times) > int(self.state.progress * times)

    def _validate(self, length: int) -> dict[str, float]:
        self.reporter.phase("validating", unsaved=self.state.step > 0)
        started = self._now()
        metrics = self.validator.measure(length)
        self._validation_seconds = self._now() - started
        self._has_validated = True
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

    def _checkpoint(self) -> None:
        self.reporter.phase("saving", opaque=True, unsaved=self.state.step > 0)
        started = self._now()
        self.writer.checkpoint(self.state)
        self._saved_at = self._now()
        self._save_seconds = self._saved_at - started

    def _recover_from_bad_steps(self, row: Row) -> None:
        """Weights go back to a checkpoint; the step count and the data go on, past whatever did the harm."""
        state, record = self.state, self.state.guard
        record.bad_in_a_row = 0
        if row["skipped"] == "spike" and record.last_good:
            earlier = self.task.batches.batch(self.plan, *record.last_good)
            if not guard.is_spike(self.stepper.eval_step(earlier)[0] / max(1, earlier.targets), record):
                record.usual_loss = row["loss"]  # The model is sound: it is the text that has changed.
                return
        self.reporter.phase("rolling back", opaque=True)
        saved = self.writer.roll_back(not record.rollbacks) if record.rollbacks < guard.MOST_ROLLBACKS else None
        if saved is None:
            self._record(row)
            raise guard.diverged(
                f"updates were still {row['skipped']} at step {state.step:,}, after {record.rollbacks} rollbacks"
            )
        state.updates, record.usual_loss = saved.updates, saved.guard.usual_loss
        record.rollbacks += 1
        row["rolled_back_to"] = saved.step
        self.reporter.notice(
            f"{guard.BAD_STEPS_BEFORE_ROLLBACK} updates in a row were skipped. Rolled back from step {state.step:,} "
            f"to the weights of step {saved.step:,}, and halved the rates."
        )
        self.reporter.phase("training", unsaved=True)


def _overflow(options: TrainOptions) -> Exception:
    """Some models that were trained in bf16, such as T5, hold values that are too large for fp16."""
    if options.precision == "auto":
        return WrongNumbers("this model's values overflow fp16")
    return LmkilnError("This model's values overflow fp16. Use --precision bf16 or fp32.")
