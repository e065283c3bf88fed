"""Chooses between eager mode, lmkiln's fused CPU kernels and torch.compile."""

from lmkiln.config.plan import Compiler, Workload
from lmkiln.devices.compilers import Obstacle, compile_obstacle, cpu_compiler_remedy
from lmkiln.devices.selection import capability_of
from lmkiln.models.kernels.build import BuildError
from lmkiln.planning.setup import FAILED_CHECK, SetupDraft
from lmkiln.util.errors import InputError

KERNELS_REPAY_AFTER_SECONDS = 12  # An estimate, from the few seconds that building them takes.


def choose_compiler(draft: SetupDraft, seconds: float, has_kernels: bool, fixed_shapes: bool = True) -> None:
    """Sets the compiler for a run of so many seconds. `has_kernels` says that its model has fused kernels."""
    setup = draft.setup
    device = draft.device
    if not setup.workload:
        flops = seconds * device.nominal_flops
        setup.workload = Workload(flops=flops, has_kernels=has_kernels, fixed_shapes=fixed_shapes)
    kernels_fit = has_kernels and device.is_cpu and setup.precision != "fp16"  # They hold fp32 or bf16.
    if draft.options.compile is not None:
        draft.reasons["compiler"] = "given"
        if draft.options.compile:
            use_compiler(draft, "torch.compile")
    elif device.traces:
        draft.reasons["compiler"] = "XLA compiles each step itself"
    elif kernels_fit and seconds >= KERNELS_REPAY_AFTER_SECONDS:
        draft.reasons["compiler"] = "fused CPU kernels, which build in seconds"
        use_compiler(draft, "kernels")
    elif setup.precision == "int16":
        draft.reasons["compiler"] = "torch.compile can't see through int16 products"
    elif device.is_cpu and not fixed_shapes:
        draft.reasons["compiler"] = "the batches' shapes vary"
    elif seconds >= device.compile_repays_after_seconds:
        draft.reasons["compiler"] = "the budget repays compiling"
        use_compiler(draft, "torch.compile")
    else:
        draft.reasons["compiler"] = "the run is too short to repay compiling"


def use_compiler(draft: SetupDraft, compiler: Compiler) -> None:
    """Sets this compiler if the machine can run it, and otherwise records why the run stays eager."""
    setup = draft.setup
    if "compiler" in draft.avoid:
        draft.do_without("compiler", FAILED_CHECK)
        return
    obstacle = compile_obstacle(setup.device, capability_of(setup.device))
    if obstacle and draft.options.compile:
        advice = f"{obstacle.remedy} Or leave out --compile." if obstacle.remedy else "Leave it out."
        raise InputError(f"--compile can't work here: {obstacle.reason}. {advice}")
    if not obstacle and compiler == "kernels":
        draft.reporter.phase("compiling kernels", opaque=True, trying="compiler")
        try:
            draft.check(setup.model_copy(update={"compiler": compiler}), "The kernels", is_automatic=True)
        except BuildError as error:
            obstacle = Obstacle(str(error), cpu_compiler_remedy())
    if not obstacle:
        setup.compiler = compiler  # torch.compile is checked on the real model, after its first step.
        return
    draft.do_without("compiler", obstacle.reason)
    if obstacle.remedy:  # Otherwise eager mode is this machine's best, and the plan gives the reason.
        draft.reporter.notice(f"Running in eager mode, which is slower: {obstacle.reason}. {obstacle.remedy}")
