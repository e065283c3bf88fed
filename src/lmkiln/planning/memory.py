"""Fits the micro-batch to memory before training, from what a rehearsal of one row really keeps."""

import math

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, format_count
from lmkiln.devices.device import Device
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.output_loss import chunk_size
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine
from lmkiln.util.errors import InputError

_HEADROOM = 1.5  # For the backward pass's own tensors, and fragmentation.
_REHEARSED_LENGTH = 64
_MOST_FOR_WEIGHTS = 0.7
_BATCH_BYTES_PER_TOKEN = 48  # Inputs, labels and starts as 64-bit integers, for this step and the next.
_ROOM_FOR_PADDING = (2, 1.25)  # So that a batch that is padded to one of a few shapes still takes one pass.


def fixed_bytes(plan: Plan) -> int:
    """Weights, gradients, optimizer state, a working copy and any best model, all in fp32."""
    copies = (2.5 if plan.optimizer.name == "muon" else 3) + plan.validation.keep_best + plan.validation.averages
    shape, shares = plan.model, plan.setup.processes if plan.setup.is_sharded else 1
    whole_at_once = 2 * (shape.parameters / shape.layers + shape.width * shape.vocab_size) if shares > 1 else 0
    return round(
        4 * ((2 * shape.parameters + copies * (shape.trained_parameters or shape.parameters)) / shares + whole_at_once)
    )


def choose_parallelism(plan: Plan, device: Device, asked: str) -> str:
    """Sets it, and returns the reason."""
    plan.setup.parallel = "ddp"
    is_tight = fixed_bytes(plan) > _MOST_FOR_WEIGHTS * device.memory()
    if asked == "fsdp" or (asked == "auto" and is_tight):
        plan.setup.parallel = "fsdp"
    return "given" if asked != "auto" else "the model is too large for one" if is_tight else "the model fits in each"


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


def fit_micro_batch(task: PreparedTask, objective: Objective, plan: Plan, device: Device, given: int | None) -> str:
    """Sets the plan's micro-batch, and returns the reason. Where memory is shared, running out can't be
    caught: the system kills the process. So this measures small and scales up."""
    setup, length, shape = plan.setup, plan.block_length, plan.model
    if setup.is_sharded or device.traces:  # These can't stop after half a pass, so this is an estimate.
        per_token = 4 * (shape.layers + 2 * shape.decoder_layers) * (14 * shape.width + 5 * shape.mlp) / device.cores
    else:
        per_token = _activation_bytes_per_token(task, objective, plan)
    if device.keeps_attention_scores:  # Each token has one for every head and every position in its row.
        per_token += 4 * (shape.layers + 2 * shape.decoder_layers) * shape.heads * length / device.cores

    def needed() -> int:
        tokens = setup.micro_batch_tokens
        kept = 8 * shape.layers * shape.width + per_token / shape.layers if setup.recompute_activations else per_token
        logits = 10 * min(tokens / device.cores, chunk_size(shape.vocab_size, device.torch)) * shape.vocab_size
        return round(_HEADROOM * tokens * kept + logits)

    most_rows = max(1, (given or device.largest_micro_batch_tokens) // length)
    rows = math.ceil(plan.batch_tokens / length / setup.processes)
    setup.micro_batch_tokens = length * math.ceil(rows / math.ceil(rows / most_rows))
    if device.wants_few_shapes and not device.traces and task.recipe.traits().row_lengths:
        for room in _ROOM_FOR_PADDING:
            setup.micro_batch_tokens = length * min(math.ceil(room * rows), most_rows)
            if fixed_bytes(plan) + needed() <= device.memory():
                break
    reason = "given" if given else "the whole batch" if rows <= most_rows else "larger would be no faster"
    while fixed_bytes(plan) + needed() > device.memory():
        reason = f"what fits in {format_bytes(device.memory())}"
        if setup.shrink(length) is None:
            refuse_if_too_large(plan, device, needed())
    return reason


def _activation_bytes_per_token(task: PreparedTask, objective: Objective, plan: Plan) -> float:
    """The difference between two rows and one, which leaves out all that doesn't grow with the batch."""
    length = min(plan.block_length, _REHEARSED_LENGTH)

    def kept(rows: int) -> int:
        storages: dict[int, torch.UntypedStorage] = {}

        def note(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            objective(task.batches.dry_batch(rows, length))
        return sum(storage.nbytes() for storage in storages.values())

    objective.train()
    return (kept(2) - kept(1)) / length
