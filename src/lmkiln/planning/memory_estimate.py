"""Estimates the memory that a plan needs on one rank. benchmarks/memory.py compares that with real peaks."""

from lmkiln.config.plan import Plan, Setup
from lmkiln.devices.device import DTYPES, Device
from lmkiln.models.forward.output_loss import chunk_size
from lmkiln.models.forward.projections import copy_bytes
from lmkiln.models.frozen import BYTES

_HEADROOM = 1.25  # For fragmentation. The benchmark judges it, with the other factors here.


def is_widened_on_use(setup: Setup) -> bool:
    """Tells whether the frozen matrices are held in less memory than fp32, and not as the matmuls want them."""
    return setup.frozen not in ("fp32", setup.precision)


def fixed_bytes(plan: Plan) -> int:
    """Returns what a rank needs for weights, gradients, optimizer state, working copies and any best model."""
    shape = plan.model
    copies = 2.5 if plan.optimizer.name == "muon" else 3
    copies += plan.validation.keep_best + plan.validation.averages
    in_layers = shape.parameters - shape.table_parameters
    in_frozen_layers = in_layers * shape.frozen_layers / (shape.layers + shape.decoder_layers)
    trained = shape.trained_parameters or shape.parameters - in_frozen_layers
    if shape.base_precision:
        held = _frozen_bytes(plan) + _kept_copies(plan) + 4 * (1 + copies) * trained
    else:
        working = 0.5 if plan.setup.device == "cpu" else 1  # A CPU's optimizer makes no copy of all weights at once.
        held = 4 * ((1 + working) * shape.parameters + copies * trained)
    if plan.setup.is_sharded:
        each = BYTES[plan.setup.frozen] if shape.base_precision else 4
        whole_at_once = 2 * each * (shape.parameters / shape.layers + shape.width * shape.vocab_size)
        held = held / plan.setup.processes + whole_at_once
    return round(held)


def _frozen_bytes(plan: Plan) -> float:
    shape = plan.model
    storage = plan.setup.frozen
    of_tables = shape.base_precision if storage == "nf4" and shape.base_precision else storage
    return (shape.parameters - shape.table_parameters) * BYTES[storage] + shape.table_parameters * BYTES[of_tables]


def _kept_copies(plan: Plan) -> float:
    """Returns the size of the frozen weights' lasting copies, in the form that the matmuls want."""
    shape = plan.model
    setup = plan.setup
    if setup.frozen == "nf4":
        return 0
    if shape.has_tuning_pass:
        return copy_bytes(shape.parameters, setup)
    size = DTYPES[setup.precision].itemsize
    return size * shape.parameters if size < BYTES[setup.frozen] else 0  # Autocast's, for the backward pass.


def guessed_bytes_per_token(plan: Plan, device: Device) -> float:
    """Returns what a forward pass keeps of each token for the backward pass, as far as the model's shape tells."""
    shape = plan.model
    attentions = shape.layers + 2 * shape.decoder_layers
    return 4 * attentions * (14 * shape.width + 5 * shape.mlp) / device.cores


def pass_bytes(plan: Plan, device: Device, per_token: float, tokens: int, is_recomputed: bool) -> int:
    """Returns the memory that one pass over so many tokens needs.

    Beside what is kept, there is either the output layer's work or one layer's backward pass.
    """
    shape = plan.model
    if device.keeps_attention_scores:  # Each token has one for every head and every position in its row.
        per_token += 4 * (shape.layers + 2 * shape.decoder_layers) * shape.heads * plan.block_length / device.cores
    kept = tokens * per_token
    in_layer = kept / shape.layers
    if is_recomputed:  # Only each layer's inputs are kept, and a layer's activations are made again for its turn.
        kept = tokens * 8 * shape.layers * shape.width
        in_layer *= 2
    in_output = 10 * min(tokens / device.cores, chunk_size(shape.vocab_size, device.torch)) * shape.vocab_size
    if is_widened_on_use(plan.setup):
        size = DTYPES[plan.setup.precision].itemsize
        in_layer += size * (shape.parameters - shape.table_parameters) / shape.layers
        copies = 2.5 if plan.setup.precision == "int16" else 1  # It adds three packed ones, of half the size.
        in_output += copies * size * shape.width * shape.vocab_size
    if device.is_cpu and is_recomputed:  # malloc keeps the layers' small blocks, and maps the output's large ones anew.
        return round(_HEADROOM * (kept + in_layer) + in_output)
    return round(_HEADROOM * kept + max(_HEADROOM * in_layer, in_output))


def least_bytes(plan: Plan, device: Device) -> int:
    """Returns what the plan needs with one row in a pass, and with activation checkpointing."""
    per_token = guessed_bytes_per_token(plan, device)
    return fixed_bytes(plan) + pass_bytes(plan, device, per_token, plan.block_length, is_recomputed=True)
