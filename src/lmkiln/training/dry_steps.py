"""Passes over stand-in batches before training, which change no weight. They meet failures early, and give timings."""

import math
import time

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import parse_duration
from lmkiln.data.batching.batch import Batch
from lmkiln.distributed.fsdp import local
from lmkiln.planning.device_check import WrongNumbers
from lmkiln.planning.shapes import flops_per_token
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.evaluator import Evaluator
from lmkiln.training.step import Stepper
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import LmkilnError

_MOST_TIMED_PASSES = 6
_MOST_SECONDS_OF_TIMING = 0.6
_MOST_SHARE_OF_TOKENS = 0.005  # Of all that a time budget buys, in one dry step.
_FEWEST_TOKENS = 128


def measure_speed(task: PreparedTask, plan: Plan, stepper: Stepper) -> float:
    """Returns the FLOP/s of the quickest of some passes. The first ones are slowed by memory that is new to them."""
    budget_seconds = parse_duration(task.options.budget).amount
    length = min(plan.stages[0].length, math.ceil(plan.tokens_per_block))
    batch = _micro_batch(task, plan, stepper, length)
    # An accelerator's first passes go to loading kernels, and to recording or compiling.
    fewest = 1 if stepper.device.is_cpu else 3
    times: list[float] = []
    while len(times) < _MOST_TIMED_PASSES:
        started = time.perf_counter()
        stepper.gradients(batch, 0)
        times.append(stepper.group.broadcast(time.perf_counter() - started))
        is_too_slow_to_repeat = min(times) > budget_seconds / 20
        has_enough = len(times) >= 2 and sum(times) >= min(_MOST_SECONDS_OF_TIMING, budget_seconds / 100)
        if len(times) >= fewest and (is_too_slow_to_repeat or has_enough):
            break
    flops = stepper.group.size * batch.size * flops_per_token(plan.model, min(length, batch.row_size))
    return flops / min(times)


def take_dry_steps(task: PreparedTask, plan: Plan, stepper: Stepper, evaluator: Evaluator, clock: AwakeClock) -> float:
    """Takes a step of each shape at a rate of zero, the largest last, and evaluates it.

    Returns a guess of how many seconds a validation will take.
    """
    for length in stepper.micro_batches.lengths:
        batch = _micro_batch(task, plan, stepper, length)
        loss, norm, _ = stepper.gradients(batch, 0)
        if stepper.loss_scale and not math.isfinite(loss):
            raise _overflow(task.options)
        if math.isfinite(norm):
            stepper.optimizer.step(0.0, 1, norm)
        if stepper.device.traces:
            evaluator.eval_step(batch)
    for tensor in stepper.optimizer.state.values():
        local(tensor).zero_()
    stepper.device.end_graph()

    started = stepper.group.broadcast(clock.now())
    evaluator.eval_step(batch)
    seconds = stepper.group.broadcast(clock.now()) - started
    tokens = min(plan.validation.tokens, task.data.valid_tokens)
    # The plan's cost is a share of a training pass, which takes three times as long as this forward pass.
    return seconds * 3 * plan.validation.cost * tokens / batch.size


def _micro_batch(task: PreparedTask, plan: Plan, stepper: Stepper, length: int) -> Batch:
    """Returns a stand-in for this rank's largest micro-batch with rows of this length.

    A trained model on a CPU may take seconds for that, so under a short time budget it gets a smaller one. Little is
    lost: the micro-batch is fitted to a CPU's memory by measuring, since running out there can't be caught.
    """
    tokens = min(plan.batch_tokens / stepper.group.size, plan.setup.micro_batch_tokens)
    if task.options.base and stepper.device.is_cpu and parse_duration(task.options.budget).is_time:
        most = max(_FEWEST_TOKENS, round(_MOST_SHARE_OF_TOKENS * plan.expected_tokens))
        if tokens > most:
            return task.batches.dry_batch(max(1, most // length), min(length, most))
    return task.batches.dry_batch(math.ceil(tokens / length), length)


def _overflow(options: TrainOptions) -> Exception:
    """Returns the error for a model whose values are too large for fp16, as T5's are from its training in bf16."""
    if options.precision == "auto":
        return WrongNumbers("this model's values overflow fp16")
    return LmkilnError("This model's values overflow fp16. Use --precision bf16 or fp32.")
