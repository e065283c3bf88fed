"""From prepared data to a trainer that is ready to step: check, plan, build, rehearse, and load any checkpoint."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan, Setup
from lmkiln.config.units import format_bytes, parse_duration
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device, is_out_of_memory, moved
from lmkiln.distributed.group import Group
from lmkiln.models.builder import Model
from lmkiln.planning import memory
from lmkiln.planning.planner import Planner, flops_per_token
from lmkiln.runs.folder import RunFolder
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.loop import Trainer
from lmkiln.training.setup import SetupChooser
from lmkiln.training.step import Stepper
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_FIRST_GUESS_OF_EFFICIENCY = {"fp32": 0.5, "int16": 0.6, "bf16": 0.25, "fp16": 0.25}  # Of a matrix product's speed.
_TIME_IN_PASSES = 0.8  # The rest of a time budget goes to the optimizer, validation and saving.


@dataclass
class Startup:
    run: RunFolder
    options: TrainOptions
    task: PreparedTask
    avoid: Collection[str]
    reporter: Reporter
    clock: AwakeClock
    group: Group

    def trainer(self) -> Trainer:
        chooser = SetupChooser(
            self.options, self.avoid, self.reporter, self.task.recipe.trial_model(), self.group.rank_info
        )
        plan = recorded = self.run.plan()
        device, setup = chooser.start(plan.setup if plan else None)
        self.group.join(device.torch, self.reporter)
        if plan:
            if plan.setup.processes != setup.processes:
                self.reporter.say(
                    f"The run was on {plan.setup.processes} processes, and goes on with {setup.processes}."
                )
            plan.setup = setup
            self._agree(setup)
            self.reporter.phase("building the model", opaque=True, trying=chooser.riskiest(setup))
            stepper = self._fitted_stepper(plan, device) if chooser.has_moved else self._stepper(plan, device)
        else:
            plan, stepper = self._new_plan(chooser, device, setup)
        plan.reasons |= chooser.reasons

        def record_plan() -> None:
            self.run.write_plan(plan)

        if self.group.is_leader:
            stepper.on_shrink = record_plan
        trainer = Trainer(self.run, self.options, self.task, plan, stepper, self.reporter, self.clock)
        trainer.trying = chooser.riskiest(setup)
        self.reporter.phase("rehearsing", opaque=True, trying=trainer.trying)
        stepper.micro_batches.fit(self.task)
        trainer.take_dry_steps([self._micro_batch(plan, length) for length in stepper.micro_batches.lengths])
        if self.group.is_leader:
            record_plan()
        if not recorded:
            self.reporter.say(plan.describe())
            self.task.batches.ledger(plan)  # Tells of any truncation now, and not only at the end.
        return trainer

    def _agree(self, setup: Setup) -> None:
        """On what every rank's machine can do."""
        setups = [Setup(**each) for each in self.group.gather(setup.model_dump())]
        setup.device = setups[0].device
        setup.precision = setup.precision if all(x.precision == setup.precision for x in setups) else "fp32"
        setup.compiler = setup.compiler if all(x.compiler == setup.compiler for x in setups) else "eager"
        setup.micro_batch_tokens = min(each.micro_batch_tokens for each in setups)
        setup.recompute_activations = any(each.recompute_activations for each in setups)

    def _micro_batch(self, plan: Plan, length: int) -> Batch:
        """For this rank."""
        rows = math.ceil(min(plan.batch_tokens / self.group.size, plan.setup.micro_batch_tokens) / length)
        return self.task.batches.dry_batch(rows, length)

    def _new_plan(self, chooser: SetupChooser, device: Device, setup: Setup) -> tuple[Plan, Stepper]:
        options, task, budget = self.options, self.task, parse_duration(self.options.budget)
        self.reporter.phase("planning", opaque=True)
        base = task.recipe.base_shape() if options.base else None
        planner = Planner(
            options,
            task.data.tokens,
            task.data.tokenizer.size,
            task.recipe.resolve_shape,
            base,
            device.efficient_batch_tokens * self.group.size,
            task.recipe.traits(),
            task.data.valid_tokens,
        )
        planner.reasons["vocabulary"] = task.data.basis.vocabulary_reason
        plan = planner.plan(setup, budget.amount * device.nominal_flops if budget.is_time else None)
        nominal = plan.expected_tokens * flops_per_token(plan.model, plan.block_length) / device.nominal_flops
        seconds = budget.amount if budget.is_time else nominal
        has_kernels = task.recipe.has_fused_kernels(plan.model)
        chooser.choose_precision(setup, seconds, may_time=budget.is_time)
        chooser.choose_compiler(setup, seconds, has_kernels, not planner.traits.row_lengths)

        self._agree(setup)
        self.reporter.phase("building the model", opaque=True, trying=chooser.riskiest(setup))
        if not budget.is_time:
            return plan, self._fitted_stepper(plan, device)

        # Passes are timed before they are compiled, so what that will cost and gain comes from a table.
        will_compile = setup.compiler == "torch.compile"
        gain, lost = (device.compile_gain, device.compile_seconds) if will_compile else (1.0, 0.0)

        def plan_at(speed: float) -> Plan:
            share, left = _TIME_IN_PASSES - planner.traits.tuning_share, max(budget.amount - self.clock.now(), 0.1)
            return planner.plan(setup, self.group.broadcast(speed * gain * share * max(left - lost, left / 4)))

        # A first guess picks a model to time, and that model's real speed picks the plan.
        peak = device.matmul_rate(setup.precision) * self.group.size * device.cores
        guess = plan_at(peak * _FIRST_GUESS_OF_EFFICIENCY[setup.precision])
        stepper = self._fitted_stepper(guess, device)
        speed = self._measure(stepper, guess, budget.amount)
        plan = plan_at(speed)
        plan.reasons["tokens"] += f", at a measured {speed / 1e9:,.0f} GFLOP/s"
        model = stepper.model if plan.model == guess.model and not setup.is_sharded else None
        del stepper
        return plan, self._fitted_stepper(plan, device, model)

    def _measure(self, stepper: Stepper, plan: Plan, budget_seconds: float) -> float:
        """FLOP/s in the quickest of some real passes: the first ones are slowed by memory that is new to them."""
        length = min(plan.stages[0].length, math.ceil(plan.tokens_per_block))
        batch = self._micro_batch(plan, length)
        times: list[float] = []
        # An accelerator's first passes go to loading kernels, and to recording or compiling.
        fewest = 1 if stepper.device.is_cpu else 3
        while len(times) < max(2, fewest) or (len(times) < 6 and sum(times) < min(0.6, budget_seconds / 100)):
            started = time.perf_counter()
            stepper.gradients(batch, 0)
            times.append(self.group.broadcast(time.perf_counter() - started))
            if min(times) > budget_seconds / 20 and len(times) >= fewest:
                break
        flops = self.group.size * batch.size * flops_per_token(plan.model, length)
        return flops / min(times)

    def _fitted_stepper(self, plan: Plan, device: Device, model: Model | None = None) -> Stepper:
        plan.setup.recompute_activations = False
        stepper = self._stepper(plan, device, model)
        given = self.options.micro_batch_tokens
        plan.reasons["micro-batch"] = memory.fit_micro_batch(self.task, stepper.objective, plan, device, given)
        for _ in range(list(self.avoid).count("memory")):  # Once for each worker that ran out before it had a plan.
            plan.setup.shrink(plan.block_length)
            plan.reasons["micro-batch"] = "a larger one ran out of memory"
        self._agree(plan.setup)
        return stepper

    def _stepper(self, plan: Plan, device: Device, model: Model | None = None) -> Stepper:
        if self.group.size > 1:
            reason = memory.choose_parallelism(plan, device, self.options.parallel)
            plan.setup.parallel, plan.reasons["processes"] = self.group.broadcast((plan.setup.parallel, reason))
        memory.refuse_if_too_large(plan, device)
        try:
            model = model or self.task.recipe.model(plan.model)
            if plan.setup.is_sharded:  # It reaches the device a layer at a time, as it is split.
                self.task.recipe.initialise_from_data(model, plan)
            objective = self.task.recipe.objective(model if plan.setup.is_sharded else moved(model, device.torch), plan)
            return Stepper(objective, plan, device, self.options.seed, self.reporter, self.group)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"The model needs about {format_bytes(memory.fixed_bytes(plan))} of memory, and {device.name} has "
                f"less than that free, of {format_bytes(device.memory())}.\n"
                "Close other programs, or choose a smaller --model.size."
            ) from error
