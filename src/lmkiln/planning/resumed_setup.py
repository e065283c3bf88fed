"""Completes a resumed run's setup. Its recorded choices hold, unless it has moved or its last machine limited them."""

from lmkiln.config.plan import Setup, Workload
from lmkiln.config.units import parse_duration
from lmkiln.devices.selection import precision_of_card
from lmkiln.planning.compiler import choose_compiler, use_compiler
from lmkiln.planning.precision import choose_precision, keep_precision
from lmkiln.planning.setup import SetupDraft


def has_moved(recorded: Setup, setup: Setup) -> bool:
    """Tells whether the run is now on another kind of device."""
    return recorded.device.split(":")[0] != setup.device.split(":")[0]


def restore_setup(draft: SetupDraft, recorded: Setup) -> None:
    """Gives the draft each recorded choice that still holds, and makes the others again."""
    setup = draft.setup
    options = draft.options
    work = recorded.workload or _implied_workload(recorded)
    setup.workload = work
    setup.micro_batch_tokens = recorded.micro_batch_tokens
    setup.recompute_activations = recorded.recompute_activations
    setup.frozen = recorded.frozen
    setup.memory = recorded.memory
    budget = parse_duration(options.budget)
    seconds = budget.amount if budget.is_time else work.flops / draft.device.nominal_flops
    is_moved = has_moved(recorded, setup)
    if is_moved:
        draft.reporter.notice(f"The run was on {recorded.device} and goes on with {setup.device}.")

    follows_card = precision_of_card(setup.device) and recorded.precision != "fp32"
    if is_moved or follows_card or options.precision != "auto" or "precision" in recorded.provisional:
        choose_precision(draft, seconds, may_time=budget.is_time)
    else:
        keep_precision(draft, recorded.precision)
    has_new_precision = setup.precision != recorded.precision
    if has_new_precision:
        draft.reporter.notice(
            f"The run was in {recorded.precision} and goes on in {setup.precision}: {draft.reasons['precision']}."
        )

    if is_moved or has_new_precision or options.compile is not None or "compiler" in recorded.provisional:
        choose_compiler(draft, seconds, work.has_kernels, work.fixed_shapes)
    elif recorded.compiler != "eager":
        use_compiler(draft, recorded.compiler)


def _implied_workload(recorded: Setup) -> Workload:
    """Returns a workload for a plan that records none. A run that chose any fast path was long enough to repay it."""
    is_long = recorded.precision != "fp32" or recorded.compiler != "eager"
    return Workload(
        flops=1e18 if is_long else 0.0,
        has_kernels=recorded.compiler == "kernels",
        fixed_shapes=recorded.compiler == "torch.compile",
    )
