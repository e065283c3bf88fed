"""Fits the micro-batch to memory before training, from what a rehearsal of one row really keeps."""

import math

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, format_count
from lmkiln.devices.device import Device
from lmkiln.errors import InputError
from lmkiln.models.objective import Objective
from lmkiln.models.output_loss import chunk_size
from lmkiln.tasks.base import Task

_HEADROOM = 1.5  # For the backward pass's own tensors, and fragmentation.
_REHEARSED_LENGTH = 64


def fixed_bytes(plan: Plan) -> int:
    """Weights, gradients, optimizer state, a working copy and any best model, all in fp32."""
    copies = (2.5 if plan.optimizer.name == "muon" else 3) + plan.validation.keep_best + plan.validation.averages
    return round(4 * (2 * plan.model.parameters + copies * (plan.model.trained_parameters or plan.model.parameters)))


def refuse_if_too_large(plan: Plan, device: Device, activations: int = 0) -> None:
    needed = fixed_bytes(plan) + activations
    if needed > device.memory():
        raise InputError(
            f"A model of {format_count(plan.model.parameters)} parameters needs about {format_bytes(needed)} of "
            f"memory to train, and {device.name} has {format_bytes(max(0, device.memory()))} for it.\n"
            "Choose a smaller --model.size" + (" or --data.length." if activations else ".")
        )


def fit_micro_batch(task: Task, objective: Objective, plan: Plan, device: Device, given: int | None) -> str:
    """Sets the plan's micro-batch, and returns the reason. Where memory is shared, running out can't be
    caught: the system kills the process. So this measures small and scales up."""
    setup, length, shape = plan.setup, plan.block_length, plan.model
    per_token = _activation_bytes_per_token(task, objective, plan)

    def needed() -> int:
        tokens = setup.micro_batch_tokens
        kept = 8 * shape.layers * shape.width + per_token / shape.layers if setup.recompute_activations else per_token
        logits = 10 * min(tokens, chunk_size(shape.vocab_size, device.torch)) * shape.vocab_size
        return round(_HEADROOM * tokens * kept + logits)

    most_rows = max(1, (given or device.largest_micro_batch_tokens) // length)
    rows = math.ceil(plan.batch_tokens / length)
    setup.micro_batch_tokens = length * math.ceil(rows / math.ceil(rows / most_rows))
    reason = "given" if given else "the whole batch" if rows <= most_rows else "larger would be no faster"
    while fixed_bytes(plan) + needed() > device.memory():
        reason = f"what fits in {format_bytes(device.memory())}"
        if setup.shrink(length) is None:
            refuse_if_too_large(plan, device, needed())
    return reason


def _activation_bytes_per_token(task: Task, objective: Objective, plan: Plan) -> float:
    """The difference between two rows and one, which leaves out all that doesn't grow with the batch."""
    length = min(plan.block_length, _REHEARSED_LENGTH)

    def kept(rows: int) -> int:
        storages: dict[int, torch.UntypedStorage] = {}

        def note(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            objective(task.rehearsal_batch(rows, length))
        return sum(storage.nbytes() for storage in storages.values())

    objective.train()
    return (kept(2) - kept(1)) / length
