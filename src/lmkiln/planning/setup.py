"""Chooses device, precision and compiler, and tries each before trusting it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Compiler, Precision, Setup, Workload
from lmkiln.config.units import parse_duration
from lmkiln.devices.compilers import Obstacle, compile_obstacle, cpu_compiler_remedy
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.devices.selection import (
    capability_of,
    choose_device,
    device_of_rank,
    precision_of_card,
    unsupported_gpu_problem,
    why_on_the_cpu,
)
from lmkiln.devices.xla import XlaDevice, missing_tpu_problem
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.forward.trial_model import TrialModel
from lmkiln.models.kernels.build import BuildError
from lmkiln.training.device_check import Probe, WrongNumbers
from lmkiln.util import machine
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.own_code import is_own

_KERNELS_REPAY_AFTER_SECONDS = 12
_BF16_WORTH_IT = 1.5  # Matrix products are only part of a step, and bf16 adds conversions.
_BF16_EMULATED = 0.3
_UNTIMED_BF16_FROM_SECONDS = 600
_FAILED = "the faster choice failed its check"
_CARD_REASONS = {
    "bf16": "this GPU has tensor cores for it",
    "fp16": "this GPU is fast in fp16, and has no bf16",
    "fp32": "this GPU has no tensor cores",
}


def _implied_workload(recorded: Setup) -> Workload:
    """For a plan that records none. A run that chose any fast path was long enough to repay it."""
    is_long = recorded.precision != "fp32" or recorded.compiler != "eager"
    return Workload(
        flops=1e18 if is_long else 0.0,
        has_kernels=recorded.compiler == "kernels",
        fixed_shapes=recorded.compiler == "torch.compile",
    )


@dataclass
class SetupChooser:
    """`avoid` holds the automatic choices that failed in an earlier worker: device, precision, compiler."""

    options: TrainOptions
    avoid: Collection[str]
    reporter: Reporter
    trial: TrialModel
    rank_info: RankInfo = field(default_factory=RankInfo)
    reasons: dict[str, str] = field(default_factory=dict)
    has_moved: bool = False  # Whether a resumed run is now on another kind of device.

    def start(self, recorded: Setup | None) -> tuple[Device, Setup]:
        """The checked device with the recorded setup, or for a new run with the plainest."""
        asked = self.options.device
        name, reason = (asked, "given") if asked == "xla" else choose_device(asked, self.avoid)
        name = device_of_rank(name, asked, self.rank_info)
        if asked == "auto" and name == "cpu":
            self._explain_the_cpu(recorded)
        setup = Setup(device=name, threads=self._threads(recorded), processes=self.rank_info.size)
        torch.set_num_threads(setup.threads)
        if not recorded or recorded.device != name:
            self.reasons["device"] = reason
        self.reporter.phase(f"checking {name}", trying="device" if asked == "auto" and name != "cpu" else None)
        # The device comes first: autograd counts the devices at its first backward pass.
        self.device = XlaDevice() if name == "xla" else Device(name, self.rank_info.local_size)
        self._probe = Probe(self.trial)
        if problem := missing_tpu_problem() if name == "xla" else unsupported_gpu_problem(name):
            self.reporter.notice(problem)
        self._check(setup, f"--device {name}", asked == "auto" and name != "cpu")
        if recorded:
            self._restore(setup, recorded)
        return self.device, setup

    def _explain_the_cpu(self, recorded: Setup | None) -> None:
        if "device" in self.avoid:
            self.reporter.notice(
                "Falling back to the CPU, which is much slower. To get the GPU back, do what `lmkiln doctor` says, "
                "and resume."
            )
        elif problem := why_on_the_cpu(was_on_a_gpu=bool(recorded and recorded.device.startswith("cuda"))):
            self.reporter.notice(f"Training on the CPU. {problem}")

    def _threads(self, recorded: Setup | None) -> int:
        # The order of sums, and so the last bits, can depend on the number of threads.
        if not recorded or recorded.processes != self.rank_info.size or parse_duration(self.options.budget).is_time:
            return machine.thread_count()
        if recorded.threads > 4 * machine.usable_cores():
            self.reporter.notice(f"The run began with {recorded.threads} threads, too many here. Last bits may differ.")
            return machine.thread_count()
        return recorded.threads

    def _restore(self, setup: Setup, recorded: Setup) -> None:
        """The recorded choices hold, unless the kind of device has changed or the last machine limited them."""
        setup.micro_batch_tokens = recorded.micro_batch_tokens
        setup.recompute_activations = recorded.recompute_activations
        work = setup.workload = recorded.workload or _implied_workload(recorded)
        budget = parse_duration(self.options.budget)
        seconds = budget.amount if budget.is_time else work.flops / self.device.nominal_flops
        self.has_moved = recorded.device.split(":")[0] != setup.device.split(":")[0]
        if self.has_moved:
            self.reporter.notice(f"The run was on {recorded.device} and goes on with {setup.device}.")

        follows_card = precision_of_card(setup.device) and recorded.precision != "fp32"
        is_given = self.options.precision != "auto"
        if self.has_moved or follows_card or is_given or "precision" in recorded.provisional:
            self.choose_precision(setup, seconds, may_time=budget.is_time)
        else:
            self._keep_precision(setup, recorded.precision)
        has_new_precision = setup.precision != recorded.precision
        if has_new_precision:
            self.reporter.notice(
                f"The run was in {recorded.precision} and goes on in {setup.precision}: {self.reasons['precision']}."
            )

        is_given = self.options.compile is not None
        if self.has_moved or has_new_precision or is_given or "compiler" in recorded.provisional:
            self.choose_compiler(setup, seconds, work.has_kernels, work.fixed_shapes)
        elif recorded.compiler != "eager":
            self._use_compiler(setup, recorded.compiler)

    def _keep_precision(self, setup: Setup, precision: Precision) -> None:
        if precision == "fp32":
            return
        if "precision" in self.avoid:
            self._do_without(setup, "precision", _FAILED)
        elif precision == "int16":
            self._use_int16(setup)
        elif precision == "bf16" and self._bf16_gain() < _BF16_EMULATED:
            self._do_without(setup, "precision", "bf16 is slow on this machine")
        else:
            self._use_half(setup, precision)

    def _do_without(self, setup: Setup, choice: str, reason: str) -> None:
        self.reasons[choice] = reason
        setup.provisional = sorted({*setup.provisional, choice})

    def _bf16_gain(self) -> float:
        self.reporter.phase("timing bf16", trying="precision")
        return self.device.matmul_rate("bf16") / self.device.matmul_rate("fp32")

    def choose_precision(self, setup: Setup, seconds: float, may_time: bool = True) -> None:
        """Where the budget is not a time, `seconds` is nominal, and no timing may decide anything."""
        asked = self.options.precision
        if asked == "int16" or self._int16_repays(seconds):
            self._use_int16(setup)
            if setup.precision == "int16":
                return
        precision: Precision = "fp32"
        if asked != "auto":
            precision, self.reasons["precision"] = asked, "given"
        elif "precision" in self.avoid:
            self._do_without(setup, "precision", _FAILED)
        elif native := precision_of_card(setup.device):
            precision, self.reasons["precision"] = native, _CARD_REASONS[native]
            setup.provisional = ["precision"]  # The same kind of card always gives the same answer.
        else:
            is_worth_it, self.reasons["precision"] = self._bf16_is_worth_it(seconds, may_time)
            precision = "bf16" if is_worth_it else "fp32"
        if precision != "fp32":
            self._use_half(setup, precision)

    def _bf16_is_worth_it(self, seconds: float, may_time: bool) -> tuple[bool, str]:
        if may_time:
            gain = self._bf16_gain()
            return gain >= _BF16_WORTH_IT, f"bf16 multiplies at {gain:.2g} times the speed of fp32 here"
        if not self.device.has_native_bf16():
            return False, "this device has no matrix unit for bf16"
        if self.device.is_cpu and seconds < _UNTIMED_BF16_FROM_SECONDS:
            return False, "a short run gains little from bf16"
        return True, "this device has a matrix unit for it"

    def _int16_repays(self, seconds: float) -> bool:
        options = self.options
        if options.precision != "auto" or options.compile is not None or "precision" in self.avoid:
            return False
        has_own_code = is_own(options.task) or is_own(options.model.arch)  # It may need more of autograd.
        return seconds >= _KERNELS_REPAY_AFTER_SECONDS and self.device.gains_from_int16() and not has_own_code

    def _use_int16(self, setup: Setup) -> None:
        automatic, obstacle = self.options.precision == "auto", None
        self.reporter.phase("checking int16", opaque=True, trying="precision" if automatic else None)
        if automatic and "compiler" in self.avoid:
            obstacle = "code from this machine's C++ compiler failed its check"
        elif not self.device.is_cpu or self.options.compile:
            obstacle = "it is for CPUs, without --compile"
        else:
            try:
                self._check(setup.model_copy(update={"precision": "int16"}), "--precision int16", automatic)
            except BuildError as error:
                obstacle = str(error)
        if not obstacle:
            setup.precision = "int16"
            self.reasons["precision"] = "this CPU multiplies it faster than fp32" if automatic else "given"
        elif not automatic:
            raise InputError(f"--precision int16 can't work here: {obstacle}. Leave it out.")
        else:
            self._do_without(setup, "precision", f"int16 can't work here, because {obstacle}")

    def _use_half(self, setup: Setup, precision: Precision) -> None:
        automatic = self.options.precision == "auto"
        self.reporter.phase(f"checking {precision}", trying="precision" if automatic else None)
        setup.precision = precision
        self._check(setup, f"--precision {precision}", automatic)

    def choose_compiler(self, setup: Setup, seconds: float, has_kernels: bool, fixed_shapes: bool = True) -> None:
        flops = seconds * self.device.nominal_flops
        setup.workload = setup.workload or Workload(flops=flops, has_kernels=has_kernels, fixed_shapes=fixed_shapes)
        kernels_fit = has_kernels and self.device.is_cpu and setup.precision != "fp16"  # They hold fp32 or bf16.
        if self.options.compile is not None:
            self.reasons["compiler"] = "given"
            if self.options.compile:
                self._use_compiler(setup, "torch.compile")
        elif self.device.traces:
            self.reasons["compiler"] = "XLA compiles each step itself"
        elif kernels_fit and seconds >= _KERNELS_REPAY_AFTER_SECONDS:
            self.reasons["compiler"] = "fused CPU kernels, which build in seconds"
            self._use_compiler(setup, "kernels")
        elif setup.precision == "int16":
            self.reasons["compiler"] = "torch.compile can't see through int16 products"
        elif self.device.is_cpu and not fixed_shapes:
            self.reasons["compiler"] = "the batches' shapes vary"
        elif seconds >= self.device.compile_repays_after_seconds:
            self.reasons["compiler"] = "the budget repays compiling"
            self._use_compiler(setup, "torch.compile")
        else:
            self.reasons["compiler"] = "the budget is too short to repay compiling"

    def _use_compiler(self, setup: Setup, compiler: Compiler) -> None:
        if "compiler" in self.avoid:
            self._do_without(setup, "compiler", _FAILED)
            return
        obstacle = compile_obstacle(setup.device, capability_of(setup.device))
        if obstacle and self.options.compile:
            advice = f"{obstacle.remedy} Or leave out --compile." if obstacle.remedy else "Leave it out."
            raise InputError(f"--compile can't work here: {obstacle.reason}. {advice}")
        if not obstacle and compiler == "kernels":
            self.reporter.phase("compiling kernels", opaque=True, trying="compiler")
            try:
                self._check(setup.model_copy(update={"compiler": compiler}), "The kernels", automatic=True)
            except BuildError as error:
                obstacle = Obstacle(str(error), cpu_compiler_remedy())
        if not obstacle:
            setup.compiler = compiler  # torch.compile is checked on the real model, after its first step.
            return
        self._do_without(setup, "compiler", obstacle.reason)
        if obstacle.remedy:  # Otherwise eager mode is this machine's best, and the plan gives the reason.
            self.reporter.notice(f"Running in eager mode, which is slower: {obstacle.reason}. {obstacle.remedy}")

    def _check(self, setup: Setup, what: str, automatic: bool) -> None:
        try:
            self._probe.check(self.device, setup)
        except (WrongNumbers, RuntimeError) as error:
            if automatic or is_out_of_memory(error):
                raise
            raise LmkilnError(f"{what} failed its check: {error}\nSee `lmkiln doctor`.") from error

    def riskiest(self, setup: Setup) -> str | None:
        """The automatic choice to give up first if the real model's first step fails."""
        options = self.options
        candidates = {
            "compiler": setup.compiler == "kernels",
            "precision": setup.precision != "fp32" and options.precision == "auto",
            "device": setup.device != "cpu" and options.device == "auto",
        }
        return next((name for name, automatic in candidates.items() if automatic), None)
