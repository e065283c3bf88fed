"""Fits a plan to the device's memory before training: the parallelism and the micro-batch.

The factors here are estimates that err towards more memory. A run that still runs out shrinks its micro-batch.
"""

import math

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, format_count
from lmkiln.devices.device import Device
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.output_loss import chunk_size
from lmkiln.models.forward.whole_batch import WholeBatchLoss
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine
from lmkiln.util.errors import InputError

_HEADROOM = 1.5  # For the backward pass's own tensors, and fragmentation.
_MEASURED_LENGTH = 64  # Short, so that measuring takes little memory itself.
_MOST_FOR_WEIGHTS = 0.7  # Of a device's memory. The rest is for activations.
_BATCH_BYTES_PER_TOKEN = 48  # Inputs, labels and starts as 64-bit integers, for this step and the next.
_ROOM_FOR_PADDING = (2, 1.25)  # So that a batch that is padded to one of a few shapes still takes one pass.
_ROOM_FOR_UNEVEN_SHARES = (1.5, 1)  # The same, for a rank whose rows are longer than the others'.


def fixed_bytes(plan: Plan) -> int:
    """Returns what a rank needs for weights, gradients, optimizer state, a working copy and any best model."""
    shape = plan.model
    copies = 2.5 if plan.optimizer.name == "muon" else 3
    copies += plan.validation.keep_best + plan.validation.averages
    values = 2 * shape.parameters + copies * (shape.trained_parameters or shape.parameters)
    if plan.setup.is_sharded:
        whole_at_once = 2 * (shape.parameters / shape.layers + shape.width * shape.vocab_size)
        values = values / plan.setup.processes + whole_at_once
    return round(4 * values)  # All are fp32.


def choose_parallelism(plan: Plan, device: Device, asked: str) -> str:
    """Sets the plan's parallelism, and returns the reason."""
    plan.setup.parallel = "fsdp" if asked == "fsdp" else "ddp"
    if asked != "auto":
        return "given"
    if fixed_bytes(plan) > _MOST_FOR_WEIGHTS * device.memory():
        plan.setup.parallel = "fsdp"
        return "the model is too large for one"
    return "the model fits in each"


def refuse_if_too_large(plan: Plan, device: Device, activations: int = 0) -> None:
    """Raises InputError if the model, or the ids of one batch, can't fit in memory."""
    batch_bytes = _BATCH_BYTES_PER_TOKEN * plan.batch_tokens / plan.setup.processes
    if batch_bytes > machine.memory_limit():
        raise InputError(
            f"A batch of {format_count(plan.batch_tokens)} tokens needs about {format_bytes(batch_bytes)} of memory "
            f"for its ids alone, and there is {format_bytes(machine.memory_limit())}.\nChoose a smaller --batch-tokens."
        )
    needed = fixed_bytes(plan) + activations
    if needed > device.memory():
        raise InputError(
            f"A model of {format_count(plan.model.parameters)} parameters needs about {format_bytes(needed)} of "
            f"memory to train, and {device.name} has {format_bytes(max(0, device.memory()))} for it.\n"
            "Choose a smaller --model.size" + (" or --data.length." if activations else ".")
        )


def fit_micro_batch(task: PreparedTask, objective: Objective, plan: Plan, device: Device, failures: int) -> str:
    """Sets the plan's micro-batch, and returns the reason. `failures` counts earlier workers that ran out of memory.

    Where memory is shared, running out can't be caught: the system kills the process. So this measures a small pass
    and scales up.
    """
    setup = plan.setup
    length = plan.block_length
    given = task.options.micro_batch_tokens
    per_token = _activation_bytes_per_token(task, objective, plan, device)

    def fits() -> bool:
        return fixed_bytes(plan) + _pass_bytes(plan, device, per_token) <= device.memory()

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
    while not fits():
        reason = f"what fits in {format_bytes(device.memory())}"
        if setup.shrink(length) is None:
            refuse_if_too_large(plan, device, _pass_bytes(plan, device, per_token))
    for _ in range(failures):
        setup.shrink(length)
        reason = "a larger one ran out of memory"
    return reason


def _pass_bytes(plan: Plan, device: Device, per_token: float) -> int:
    """Returns the memory that one pass over the plan's present micro-batch needs."""
    shape = plan.model
    tokens = plan.setup.micro_batch_tokens
    if plan.setup.recompute_activations:  # Only each layer's input is kept, and one layer's activations.
        per_token = 8 * shape.layers * shape.width + per_token / shape.layers
    logits = 10 * min(tokens / device.cores, chunk_size(shape.vocab_size, device.torch)) * shape.vocab_size
    return round(_HEADROOM * tokens * per_token + logits)


def _activation_bytes_per_token(task: PreparedTask, objective: Objective, plan: Plan, device: Device) -> float:
    """Returns what the forward pass keeps of each token for the backward pass."""
    shape = plan.model
    attentions = shape.layers + 2 * shape.decoder_layers
    if plan.setup.is_sharded or device.traces:  # These can't stop after half a pass, so this is an estimate.
        per_token = 4 * attentions * (14 * shape.width + 5 * shape.mlp) / device.cores
    else:  # The difference between two rows and one leaves out all that doesn't grow with the batch.
        length = min(plan.block_length, _MEASURED_LENGTH)
        objective.train()
        per_token = (_saved_bytes(task, objective, 2, length) - _saved_bytes(task, objective, 1, length)) / length
    if device.keeps_attention_scores:  # Each token has one for every head and every position in its row.
        per_token += 4 * attentions * shape.heads * plan.block_length / device.cores
    return per_token


def _saved_bytes(task: PreparedTask, objective: Objective, rows: int, length: int) -> int:
    """Runs a forward pass, and returns the size of all that autograd saves in it."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        objective(task.batches.dry_batch(rows, length))
    return sum(storage.nbytes() for storage in storages.values())
