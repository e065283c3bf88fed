"""Fits a plan's micro-batch to the device's memory before training. A run that still runs out shrinks it further."""

import math

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, format_count
from lmkiln.devices.device import Device
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.whole_batch import WholeBatchLoss
from lmkiln.planning.memory_estimate import fixed_bytes, guessed_bytes_per_token, pass_bytes
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine
from lmkiln.util.errors import InputError

_MEASURED_LENGTH = 64  # Short, so that measuring takes little memory itself.
_BATCH_BYTES_PER_TOKEN = 48  # Inputs, labels and starts as 64-bit integers, for this step and the next.
_ROOM_FOR_PADDING = (2, 1.25)  # So that a batch that is padded to one of a few shapes still takes one pass.
_ROOM_FOR_UNEVEN_SHARES = (1.5, 1)  # The same, for a rank whose rows are longer than the others'.


def advice(plan: Plan) -> str:
    """Returns what the user can change so that the model needs less memory."""
    shape = plan.model
    if shape.initialisation != "base":
        return "Choose a smaller --model.size or --data.length."
    if not shape.base_precision:
        return "Train adapters with --lora.rank 16, or choose a smaller --base or --data.length."
    if plan.setup.frozen != "nf4":
        return "Start a run with --lora.bits 4, or choose a smaller --base or --data.length."
    return "Choose a smaller --base or --data.length."


def refuse_if_too_large(plan: Plan, device: Device, needed: int) -> None:
    """Raises InputError if the device lacks so many bytes, or the ids of one batch can't fit in memory."""
    batch_bytes = _BATCH_BYTES_PER_TOKEN * plan.batch_tokens / plan.setup.processes
    if batch_bytes > machine.memory_limit():
        raise InputError(
            f"A batch of {format_count(plan.batch_tokens)} tokens needs about {format_bytes(batch_bytes)} of memory "
            f"for its ids alone, and there is {format_bytes(machine.memory_limit())}.\nChoose a smaller --batch-tokens."
        )
    if needed > device.memory():
        raise InputError(
            f"A model of {format_count(plan.model.parameters)} parameters needs about {format_bytes(needed)} of "
            f"memory to train, and {device.name} has {format_bytes(max(0, device.memory()))} for it.\n" + advice(plan)
        )


def fit_micro_batch(task: PreparedTask, objective: Objective | None, plan: Plan, device: Device, failures: int) -> str:
    """Sets the plan's micro-batch, and returns the reason. `failures` counts earlier workers that ran out of memory.

    Where memory is shared, running out can't be caught: the system kills the process. So this measures a small pass
    and scales up. With no objective, it goes by the model's shape.
    """
    setup = plan.setup
    length = plan.block_length
    given = task.options.micro_batch_tokens
    per_token = _activation_bytes_per_token(task, objective, plan, device)

    def needed() -> int:
        tokens = setup.micro_batch_tokens
        return fixed_bytes(plan) + pass_bytes(plan, device, per_token, tokens, setup.recompute_activations)

    def fits() -> bool:
        return needed() <= device.memory()

    most_rows = max(1, (given or device.largest_micro_batch_tokens) // length)
    rows = math.ceil(plan.batch_tokens / length / setup.processes)
    rooms: tuple[float, ...] = ()
    if isinstance(objective, WholeBatchLoss) and not given:  # Each further micro-batch would go forward twice.
        rooms = _ROOM_FOR_UNEVEN_SHARES
        most_rows = math.ceil(max(rooms) * rows)
    elif device.wants_few_shapes and not device.traces and task.recipe.traits().row_lengths:
        rooms = _ROOM_FOR_PADDING
    passes = math.ceil(rows / most_rows)
    setup.micro_batch_tokens = length * math.ceil(rows / passes)
    for room in rooms:
        setup.micro_batch_tokens = length * min(math.ceil(room * rows), most_rows)
        if fits():
            break

    if given:
        reason = "given"
    elif rows <= most_rows:
        reason = "the whole batch"
    else:
        reason = "larger would be no faster"
    largest = setup.micro_batch_tokens
    while not fits():
        reason = f"what fits in {format_bytes(device.memory())}"
        was_recomputed = setup.recompute_activations
        if setup.shrink(length) is None:
            refuse_if_too_large(plan, device, needed())
        if setup.recompute_activations and not was_recomputed:  # That may have made room for many rows.
            setup.micro_batch_tokens = largest
    for _ in range(failures):
        setup.shrink(length)
        reason = "a larger one ran out of memory"
    setup.memory = needed()
    plan.reasons["memory"] = f"of {format_bytes(device.memory())} that each process may take"
    return reason


def _activation_bytes_per_token(task: PreparedTask, objective: Objective | None, plan: Plan, device: Device) -> float:
    """Returns what the forward pass keeps of each token for the backward pass."""
    if objective is None or plan.setup.is_sharded or device.traces:  # The last two can't stop after half a pass.
        return guessed_bytes_per_token(plan, device)
    # The difference between two rows and one leaves out all that doesn't grow with the batch.
    length = min(plan.block_length, _MEASURED_LENGTH)
    objective.train()
    return (_saved_bytes(task, objective, 2, length) - _saved_bytes(task, objective, 1, length)) / length


def _saved_bytes(task: PreparedTask, objective: Objective, rows: int, length: int) -> int:
    """Runs a forward pass, and returns the size of all that autograd saves in it."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        objective(task.batches.dry_batch(rows, length))
    return sum(storage.nbytes() for storage in storages.values())
