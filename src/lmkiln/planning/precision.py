"""Chooses the precision of a run's matmuls, and checks it."""

from lmkiln.config.plan import Precision
from lmkiln.devices.selection import precision_of_card
from lmkiln.models.kernels.build import BuildError
from lmkiln.planning.compiler import KERNELS_REPAY_AFTER_SECONDS
from lmkiln.planning.setup import FAILED_CHECK, SetupDraft
from lmkiln.util.errors import InputError
from lmkiln.util.own_code import is_own

# These three are estimates. The first two are the speed of a matmul in bf16 over its speed in fp32.
_BF16_WORTH_IT = 1.5  # Matmuls are only part of a step, and bf16 adds conversions.
_BF16_EMULATED = 0.3  # Below this, a resumed run is better off with other last bits.
_UNTIMED_BF16_FROM_SECONDS = 600
_CARD_REASONS = {
    "bf16": "this GPU has tensor cores for it",
    "fp16": "this GPU is fast in fp16, and has no bf16",
    "fp32": "this GPU has no tensor cores",
}


def choose_precision(draft: SetupDraft, seconds: float, may_time: bool = True) -> None:
    """Sets the precision for a run of so many seconds.

    Where the budget is not a time, `seconds` is nominal, and no timing may decide anything.
    """
    asked = draft.options.precision
    if asked == "int16" or _int16_repays(draft, seconds):
        _use_int16(draft)
        if draft.setup.precision == "int16":
            return
    precision: Precision = "fp32"
    if asked != "auto":
        precision = asked
        draft.reasons["precision"] = "given"
    elif "precision" in draft.avoid:
        draft.do_without("precision", FAILED_CHECK)
    elif native := precision_of_card(draft.setup.device):
        precision = native
        draft.reasons["precision"] = _CARD_REASONS[native]
        draft.setup.provisional = ["precision"]  # The same kind of card always gives the same answer.
    else:
        precision, draft.reasons["precision"] = _bf16_or_fp32(draft, seconds, may_time)
    if precision != "fp32":
        _use_half(draft, precision)


def keep_precision(draft: SetupDraft, precision: Precision) -> None:
    """Sets a resumed run's recorded precision, unless this machine can't work in it."""
    if precision == "fp32":
        return
    if "precision" in draft.avoid:
        draft.do_without("precision", FAILED_CHECK)
    elif precision == "int16":
        _use_int16(draft)
    elif precision == "bf16" and _bf16_gain(draft) < _BF16_EMULATED:
        draft.do_without("precision", "bf16 is slow on this machine")
    else:
        _use_half(draft, precision)


def _bf16_or_fp32(draft: SetupDraft, seconds: float, may_time: bool) -> tuple[Precision, str]:
    """Returns the better of the two, and the reason."""
    if may_time:
        gain = _bf16_gain(draft)
        reason = f"bf16 multiplies at {gain:.2g} times the speed of fp32 here"
        return ("bf16", reason) if gain >= _BF16_WORTH_IT else ("fp32", reason)
    if not draft.device.has_native_bf16():
        return "fp32", "this device has no matrix unit for bf16"
    if draft.device.is_cpu and seconds < _UNTIMED_BF16_FROM_SECONDS:
        return "fp32", "a short run gains little from bf16"
    return "bf16", "this device has a matrix unit for it"


def _bf16_gain(draft: SetupDraft) -> float:
    draft.reporter.phase("timing bf16", trying="precision")
    return draft.device.matmul_rate("bf16") / draft.device.matmul_rate("fp32")


def _int16_repays(draft: SetupDraft, seconds: float) -> bool:
    """Tells whether int16 should be chosen automatically."""
    options = draft.options
    if options.precision != "auto" or options.compile is not None or "precision" in draft.avoid:
        return False
    has_own_code = is_own(options.task) or is_own(options.model.arch)  # It may need more of autograd.
    return seconds >= KERNELS_REPAY_AFTER_SECONDS and draft.device.gains_from_int16() and not has_own_code


def _use_int16(draft: SetupDraft) -> None:
    is_automatic = draft.options.precision == "auto"
    draft.reporter.phase("checking int16", opaque=True, trying="precision" if is_automatic else None)
    obstacle = _int16_obstacle(draft, is_automatic)
    if not obstacle:
        draft.setup.precision = "int16"
        draft.reasons["precision"] = "this CPU multiplies it faster than fp32" if is_automatic else "given"
    elif is_automatic:
        draft.do_without("precision", f"int16 can't work here, because {obstacle}")
    else:
        raise InputError(f"--precision int16 can't work here: {obstacle}. Leave it out.")


def _int16_obstacle(draft: SetupDraft, is_automatic: bool) -> str | None:
    """Builds and checks the int16 kernels, and returns what prevents that, if anything does."""
    if is_automatic and "compiler" in draft.avoid:
        return "code from this machine's C++ compiler failed its check"
    if not draft.device.is_cpu or draft.options.compile:
        return "it is for CPUs, without --compile"
    try:
        draft.check(draft.setup.model_copy(update={"precision": "int16"}), "--precision int16", is_automatic)
    except BuildError as error:
        return str(error)
    return None


def _use_half(draft: SetupDraft, precision: Precision) -> None:
    is_automatic = draft.options.precision == "auto"
    draft.reporter.phase(f"checking {precision}", trying="precision" if is_automatic else None)
    draft.setup.precision = precision
    draft.check(draft.setup, f"--precision {precision}", is_automatic)
