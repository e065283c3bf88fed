"""Decides how the weights are held: whole or sharded, and those that are frozen in fp32, as they came, or in 4 bits."""

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes
from lmkiln.devices.device import Device
from lmkiln.planning.memory import refuse_if_too_large
from lmkiln.planning.memory_estimate import fixed_bytes, is_widened_on_use, least_bytes
from lmkiln.util.errors import InputError, require_extra
from lmkiln.util.events import Reporter

_MOST_FOR_WEIGHTS = 0.7  # Of a device's memory. The rest is for activations.
_MOST_FOR_WIDENING = 0.25  # Of it too. An estimate of what frozen weights may take for the sake of speed alone.


def fit_weights(plan: Plan, device: Device, options: TrainOptions, reporter: Reporter, is_new: bool) -> None:
    """Sets the plan's parallelism and its frozen weights' storage, or raises InputError if nothing fits.

    4 bits change the numbers, so a run that has begun never goes to them or leaves them.
    """
    setup = plan.setup
    if options.lora.bits == 4:
        _use_4_bits(plan, device, options, "given")
    elif setup.frozen != "nf4":
        _use_own_precision(plan, device, options.parallel)
        may_round = is_new and not options.lora.bits and not device.traces and options.parallel != "fsdp"
        if plan.model.base_precision and may_round and least_bytes(plan, device) > device.memory():
            needed = f"in {setup.frozen} the run needs {format_bytes(least_bytes(plan, device))}"
            _use_4_bits(plan, device, options, needed)
            refuse_if_too_large(plan, device, least_bytes(plan, device))
            if not options.plan_for:
                require_extra("bitsandbytes", "qlora", f"This model fits {device.name} only in 4 bits, which")
            reporter.notice(
                f"The base model's layers are rounded to 4 bits, which costs some quality and speed: {needed}, and "
                f"{device.name} has {format_bytes(device.memory())}."
            )
    elif setup.processes > 1:
        _use_4_bits(plan, device, options, plan.reasons["weights"])
    if setup.compiler == "torch.compile" and not options.compile and is_widened_on_use(setup):
        setup.compiler = "eager"
        plan.reasons["compiler"] = "compiled layers would keep wide copies of the frozen weights"
    refuse_if_too_large(plan, device, fixed_bytes(plan))


def _use_own_precision(plan: Plan, device: Device, parallel: str) -> None:
    """Keeps the frozen weights as they came, unless the matmuls want fp32 and there is memory to spare."""
    setup = plan.setup
    setup.frozen = plan.model.base_precision or "fp32"
    if setup.processes > 1:
        plan.reasons["processes"] = _choose_parallelism(plan, device, parallel)
    if not plan.model.base_precision:
        return
    plan.reasons["weights"] = "the base's own precision"
    is_ample = 4 * plan.model.parameters <= _MOST_FOR_WIDENING * device.memory()
    if setup.frozen != "fp32" and setup.precision in ("fp32", "int16") and is_ample and not setup.is_sharded:
        plan.reasons["weights"] = f"converted from {setup.frozen} once, as memory is ample"
        setup.frozen = "fp32"


def _choose_parallelism(plan: Plan, device: Device, asked: str) -> str:
    """Sets the plan's parallelism, and returns the reason."""
    plan.setup.parallel = "fsdp" if asked == "fsdp" else "ddp"
    if asked != "auto":
        return "given"
    # Adapters have little to sum, and sharding would send all the frozen weights for every pass.
    needed = least_bytes(plan, device) if plan.model.base_precision else fixed_bytes(plan) / _MOST_FOR_WEIGHTS
    if needed > device.memory():
        plan.setup.parallel = "fsdp"
        return "the model is too large for one"
    return "the model fits in each"


def _use_4_bits(plan: Plan, device: Device, options: TrainOptions, reason: str) -> None:
    if device.traces:
        raise InputError("bitsandbytes has no 4-bit weights for XLA. Give another --device.")
    if options.parallel == "fsdp" and plan.setup.processes > 1:
        raise InputError("Weights in 4 bits can't be sharded, so each rank holds them all. Leave out --parallel fsdp.")
    plan.setup.frozen = "nf4"
    plan.setup.parallel = "ddp"
    plan.reasons["weights"] = reason
    if plan.setup.processes > 1:
        plan.reasons["processes"] = "weights in 4 bits are not sharded"
