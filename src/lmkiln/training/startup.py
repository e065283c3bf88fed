"""Goes from prepared data to a trainer: checks the device, plans, builds, takes dry steps and loads any checkpoint."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, parse_duration
from lmkiln.data.batching.text_data import PreparedText
from lmkiln.devices.device import Device, is_out_of_memory, moved
from lmkiln.distributed.group import Group
from lmkiln.distributed.shared_streams import share_streams
from lmkiln.hub.names import locate
from lmkiln.models import frozen
from lmkiln.models.builder import Model
from lmkiln.models.text_part import is_multimodal
from lmkiln.models.token_sampler import TokenSampler
from lmkiln.planning import memory
from lmkiln.planning.memory_estimate import fixed_bytes
from lmkiln.planning.new_run import NewRunPlanner
from lmkiln.planning.resumed_setup import has_moved, restore_setup
from lmkiln.planning.setup import SetupDraft, agree_across_ranks, start_setup
from lmkiln.planning.shapes import model_save_seconds
from lmkiln.planning.storage import fit_weights
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.state import Leg, TrainState
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.budget import Budget
from lmkiln.training.checkpointer import Checkpointer
from lmkiln.training.clock import RunClock
from lmkiln.training.dry_steps import measure_speed, take_dry_steps
from lmkiln.training.evaluator import Evaluator
from lmkiln.training.final_model import FinalModel
from lmkiln.training.look_ahead import LookAhead
from lmkiln.training.loop import Trainer
from lmkiln.training.model_saver import ModelSaver
from lmkiln.training.rollback import Rollback
from lmkiln.training.step import Stepper
from lmkiln.training.timetable import Timetable
from lmkiln.training.validation import Validator
from lmkiln.training.writer import RunWriter
from lmkiln.util import machine
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_ONE_QUESTION_IN = 20


@dataclass(frozen=True)
class Startup:
    """Builds a run's `Trainer`. `avoid` holds what failed in earlier workers: device, precision, compiler, memory."""

    run: RunFolder
    task: PreparedTask
    avoid: Collection[str]
    reporter: Reporter
    stopwatch: AwakeClock
    group: Group
    should_stop: Callable[[], bool]

    def trainer(self) -> Trainer:
        """Returns the trainer of a new or a resumed run. The caller must close its writer."""
        recorded = self.run.plan()
        draft = self._start_device(recorded)
        plan, stepper = self._resumed_plan(recorded, draft) if recorded else self._new_plan(draft)
        plan.reasons |= draft.reasons
        evaluator = Evaluator(stepper, self.reporter)
        self.task.divide_work(evaluator.divided)
        validator = Validator(self.task, plan, evaluator, stepper.optimizer.parameters)

        self.reporter.phase("rehearsing", opaque=True, trying=draft.riskiest_choice())
        validation_seconds = take_dry_steps(self.task, plan, stepper, evaluator, self.stopwatch)
        validation_seconds += self._seconds_for_questions(evaluator)
        self._keep_frozen_states(plan, stepper)
        self._record_plan(plan)
        if not recorded:
            self.reporter.say(plan.describe())
            if self.task.options.base and is_multimodal(locate(self.task.options.base, "model")):
                self.reporter.notice("The base is multimodal, and only its text part is trained and saved.")
            self.task.batches.ledger(plan)  # Tells of any truncation now, and not only at the end.

        self.reporter.phase("starting", opaque=True)
        return self._assemble(plan, stepper, evaluator, validator, validation_seconds, draft.riskiest_choice())

    def _start_device(self, recorded: Plan | None) -> SetupDraft:
        """Checks this rank's device, and then meets the other ranks."""
        trial = self.task.recipe.trial_model()
        setup = recorded.setup if recorded else None
        draft = start_setup(self.task.options, self.avoid, self.reporter, trial, self.group.rank_info, setup)
        if setup:
            restore_setup(draft, setup)
        self.group.join(draft.device.torch, self.reporter)
        if isinstance(data := self.task.data, PreparedText):
            share_streams(data.streams, data.tokenizer, self.group)
        return draft

    def _resumed_plan(self, plan: Plan, draft: SetupDraft) -> tuple[Plan, Stepper]:
        """Gives the recorded plan this machine's setup, and builds its model."""
        if plan.setup.processes != self.group.size:
            self.reporter.say(f"The run was on {plan.setup.processes} processes, and goes on with {self.group.size}.")
        is_moved = has_moved(plan.setup, draft.setup)
        plan.setup = draft.setup
        agree_across_ranks(plan.setup, self.group)
        self.reporter.phase("building the model", opaque=True, trying=draft.riskiest_choice())
        if is_moved:
            return plan, self._fitted_stepper(plan, draft.device)
        return plan, self._stepper(plan, draft.device)

    def _new_plan(self, draft: SetupDraft) -> tuple[Plan, Stepper]:
        """Plans the run, and builds its model."""
        self.reporter.phase("planning", opaque=True)
        planner = NewRunPlanner(self.task, draft, self.group, self.stopwatch)
        plan = planner.nominal_plan()
        self.reporter.phase("building the model", opaque=True, trying=draft.riskiest_choice())
        if not parse_duration(self.task.options.budget).is_time:
            return plan, self._fitted_stepper(plan, draft.device)

        # A first guess picks a model to time, and that model's real speed picks the plan.
        guess = planner.guessed_plan()
        stepper = self._fitted_stepper(guess, draft.device, is_guess=True)
        plan = planner.measured_plan(measure_speed(self.task, guess, stepper))
        model = stepper.model if _is_same_model(plan, guess) and not plan.setup.is_sharded else None
        del stepper  # Its memory is needed for the next.
        return plan, self._fitted_stepper(plan, draft.device, model)

    def _fitted_stepper(
        self, plan: Plan, device: Device, model: Model | None = None, is_guess: bool = False
    ) -> Stepper:
        """Builds the stepper, and fits the plan's micro-batch to memory."""
        plan.setup.recompute_activations = False
        stepper = self._stepper(plan, device, model, is_guess)
        failures = list(self.avoid).count("memory")  # Once for each worker that ran out before it had a plan.
        plan.reasons["micro-batch"] = memory.fit_micro_batch(self.task, stepper.objective, plan, device, failures)
        agree_across_ranks(plan.setup, self.group)
        return stepper

    def _stepper(self, plan: Plan, device: Device, model: Model | None = None, is_guess: bool = False) -> Stepper:
        """Builds the model, unless one is given, and its stepper. A guessed plan is only timed, and never recorded."""
        task = self.task
        fit_weights(plan, device, task.options, self.reporter, is_new=not self.run.plan())
        setup = plan.setup
        setup.parallel, setup.frozen = self.group.broadcast((setup.parallel, setup.frozen))
        try:
            model = model or task.recipe.model(plan.model)
            task.recipe.freeze(model, plan)
            if plan.model.base_precision:
                frozen.hold(model, setup.frozen, device.torch)
                machine.return_freed_memory()
            if plan.setup.is_sharded:  # It reaches the device a layer at a time, as it is split.
                task.recipe.initialise_from_data(model, plan)
            else:
                model = moved(model, device.torch)
            objective = task.recipe.objective(model, plan)
            objective.teacher = task.teacher(plan)
            if plan.model.sampled_tokens and device.is_cpu:
                objective.sampler = TokenSampler(task.recipe.target_counts(plan), plan.model.sampled_tokens)
            build = partial(Stepper, objective, plan, device, task.options.seed, self.reporter, self.group)
            return build() if is_guess else build(task, on_shrink=partial(self._record_plan, plan))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"The model needs about {format_bytes(fixed_bytes(plan))} of memory, and {device.name} has "
                f"less than that free, of {format_bytes(device.memory())}.\n"
                f"Close other programs. {memory.advice(plan)}"
            ) from error

    def _seconds_for_questions(self, evaluator: Evaluator) -> float:
        """Returns how long a validation will spend on --questions, from a few of them."""
        if not (self.task.options.questions and parse_duration(self.task.options.budget).is_time):
            return 0.0
        started = self.stopwatch.now()
        with evaluator.plain_model() as model:
            self.task.question_metrics(model, _ONE_QUESTION_IN)
        return self.group.broadcast(_ONE_QUESTION_IN * (self.stopwatch.now() - started))

    def _keep_frozen_states(self, plan: Plan, stepper: Stepper) -> None:
        """Names the rows that will come again. With several ranks, a row comes to another rank the next time."""
        if not (plan.fine_tuning and plan.model.frozen_layers) or self.group.size > 1:
            return
        batches = self.task.batches
        length = batches.validation_length(plan, plan.block_length)
        validation = (batch for _, batch in batches.evaluation_batches(length, plan.validation.tokens))
        whole = chain(batches.first_batches(plan, plan.fine_tuning.kept_examples), validation)
        stepper.objective.keep_states_of(part for batch in whole for part in batch.split(plan.setup.micro_batch_tokens))

    def _record_plan(self, plan: Plan) -> None:
        if self.group.is_leader:
            self.run.write_plan(plan)

    def _assemble(
        self,
        plan: Plan,
        stepper: Stepper,
        evaluator: Evaluator,
        validator: Validator,
        validation_seconds: float,
        riskiest_choice: str | None,
    ) -> Trainer:
        """Loads the newest checkpoint or initialises the model, and builds the parts that share the run's state."""
        task = self.task
        reporter = self.reporter
        checkpointer = Checkpointer(self.run, task, stepper, validator, reporter)
        saver = ModelSaver(self.run, task, plan, evaluator, reporter)
        started = self.group.broadcast(self.stopwatch.now())
        saved = checkpointer.restore()
        saver.clean_up(is_resumed=saved is not None)
        checkpointer.check_room()
        save_seconds = 0.0  # A new run's first checkpoint measures it.
        if saved:
            save_seconds = 2 * (self.group.broadcast(self.stopwatch.now()) - started)
            self.stopwatch.set(self.stopwatch.now() + saved.seconds)
        state = saved or self._initial_state(plan, stepper, evaluator)
        state.loss_scale = stepper.load_loss_scale(state.loss_scale)

        clock = RunClock(state, self.stopwatch, self.group, self.should_stop)
        budget = Budget(state, plan, task)
        timetable = Timetable(
            task.options,
            plan.validation,
            state,
            budget,
            clock,
            validation_seconds,
            save_seconds,
            model_save_seconds(plan.model),
        )
        writer = RunWriter(self.run, state, budget, stepper.device, reporter, self.group.is_leader)
        return Trainer(
            task=task,
            plan=plan,
            state=state,
            is_resumed=saved is not None,
            riskiest_choice=riskiest_choice,
            clock=clock,
            budget=budget,
            timetable=timetable,
            batches=LookAhead(task, plan, self.group),
            stepper=stepper,
            evaluator=evaluator,
            validator=validator,
            rollback=Rollback(task, plan, state, evaluator, checkpointer, writer, reporter),
            checkpointer=checkpointer,
            writer=writer,
            saver=saver,
            final_model=FinalModel(task, plan, state, clock, timetable, evaluator, validator, saver, reporter),
            reporter=reporter,
        )

    def _initial_state(self, plan: Plan, stepper: Stepper, evaluator: Evaluator) -> TrainState:
        """Initialises a new run's model from its data, and returns the state before the first step."""
        if not plan.setup.is_sharded:  # A sharded model was initialised while it was whole.
            self.task.recipe.initialise_from_data(stepper.model, plan)
            if plan.head_examples and not self.task.options.dry_run:
                self._solve_head(plan, stepper, evaluator)
            self.group.broadcast_tensors(list(stepper.optimizer.parameters.values()))
            stepper.device.end_graph()
        return TrainState(leg=Leg(budget=self.task.options.budget), frozen=stepper.frozen)

    def _solve_head(self, plan: Plan, stepper: Stepper, evaluator: Evaluator) -> None:
        assert plan.fine_tuning
        deadline = plan.fine_tuning.head_seconds

        def has_time() -> bool:
            return deadline is None or self.group.broadcast(self.stopwatch.now()) < deadline

        self.reporter.phase("solving for the head", opaque=True)
        self.task.recipe.solve_head(stepper.objective, plan, evaluator.eval_step, has_time)
        self.reporter.phase("starting", opaque=True)


def _is_same_model(plan: Plan, guess: Plan) -> bool:
    """Tells whether the model that was built for the guess serves the plan. Its layers can be frozen anew."""
    if plan.fine_tuning and guess.fine_tuning and plan.fine_tuning.has_dropout > guess.fine_tuning.has_dropout:
        return False
    return plan.model == guess.model.model_copy(update={"frozen_layers": plan.model.frozen_layers})
