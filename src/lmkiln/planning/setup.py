"""Starts a run's setup: chooses the device and the threads, and checks them.

precision.py and compiler.py then complete a new run's setup, and resumed_setup.py a resumed run's.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Setup
from lmkiln.config.units import parse_duration
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.devices.selection import choose_device, device_of_rank, unsupported_gpu_problem, why_on_the_cpu
from lmkiln.devices.xla import XlaDevice, missing_tpu_problem
from lmkiln.distributed.group import Group
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.forward.trial_model import TrialModel
from lmkiln.planning.device_check import Probe, WrongNumbers
from lmkiln.util import machine
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter

FAILED_CHECK = "the faster choice failed its check"


@dataclass(frozen=True)
class SetupDraft:
    """A setup that is being chosen, with the checked device and all that the remaining choices need."""

    options: TrainOptions
    avoid: Collection[str]  # The automatic choices that failed in an earlier worker: device, precision, compiler.
    reporter: Reporter
    device: Device
    probe: Probe
    setup: Setup
    reasons: dict[str, str] = field(default_factory=dict)

    def check(self, setup: Setup, what: str, is_automatic: bool) -> None:
        """Tries a setup. If an automatic one fails, the worker fails, and the supervisor starts it again without."""
        try:
            self.probe.check(self.device, setup)
        except (WrongNumbers, RuntimeError) as error:
            if is_automatic or is_out_of_memory(error):
                raise
            raise LmkilnError(f"{what} failed its check: {error}\nSee `lmkiln doctor`.") from error

    def do_without(self, choice: str, reason: str) -> None:
        """Records that this machine can't have the faster choice, so that resuming tries it again."""
        self.reasons[choice] = reason
        self.setup.provisional = sorted({*self.setup.provisional, choice})

    def riskiest_choice(self) -> str | None:
        """Returns the automatic choice to give up first if the real model's first step fails."""
        if self.setup.compiler == "kernels":
            return "compiler"
        if self.setup.precision != "fp32" and self.options.precision == "auto":
            return "precision"
        if self.setup.device != "cpu" and self.options.device == "auto":
            return "device"
        return None


def start_setup(
    options: TrainOptions,
    avoid: Collection[str],
    reporter: Reporter,
    trial: TrialModel,
    rank_info: RankInfo,
    recorded: Setup | None = None,
) -> SetupDraft:
    """Returns the checked device with the plainest setup: fp32, not compiled. `recorded` is a resumed run's."""
    asked = options.device
    name, reason = (asked, "given") if asked == "xla" else choose_device(asked, avoid)
    name = device_of_rank(name, asked, rank_info)
    if asked == "auto" and name == "cpu":
        _explain_the_cpu(avoid, recorded, reporter)
    setup = Setup(device=name, threads=_threads(options, recorded, rank_info, reporter), processes=rank_info.size)
    torch.set_num_threads(setup.threads)

    is_automatic = asked == "auto" and name != "cpu"
    reporter.phase(f"checking {name}", trying="device" if is_automatic else None)
    # The device comes before the probe: autograd counts the devices at its first backward pass.
    device = XlaDevice() if name == "xla" else Device(name, rank_info.local_size)
    draft = SetupDraft(options, avoid, reporter, device, Probe(trial), setup)
    if not recorded or recorded.device != name:
        draft.reasons["device"] = reason
    problem = missing_tpu_problem() if name == "xla" else unsupported_gpu_problem(name)
    if problem:
        reporter.notice(problem)
    draft.check(setup, f"--device {name}", is_automatic)
    return draft


def _explain_the_cpu(avoid: Collection[str], recorded: Setup | None, reporter: Reporter) -> None:
    if "device" in avoid:
        reporter.notice(
            "Falling back to the CPU, which is much slower. To get the GPU back, do what `lmkiln doctor` says, "
            "and resume."
        )
    elif problem := why_on_the_cpu(was_on_a_gpu=bool(recorded and recorded.device.startswith("cuda"))):
        reporter.notice(f"Training on the CPU. {problem}")


def _threads(options: TrainOptions, recorded: Setup | None, rank_info: RankInfo, reporter: Reporter) -> int:
    """Returns the recorded number where it matters: the order of sums, and so the last bits, can depend on it."""
    if not recorded or recorded.processes != rank_info.size or parse_duration(options.budget).is_time:
        return machine.thread_count()
    if recorded.threads > 4 * machine.usable_cores():
        reporter.notice(f"The run began with {recorded.threads} threads, too many here. Last bits may differ.")
        return machine.thread_count()
    return recorded.threads


def agree_across_ranks(setup: Setup, group: Group) -> None:
    """Reduces the setup to what every rank's machine can do."""
    setups = [Setup(**each) for each in group.gather(setup.model_dump())]
    setup.device = setups[0].device
    if any(each.precision != setup.precision for each in setups):
        setup.precision = "fp32"
    if any(each.compiler != setup.compiler for each in setups):
        setup.compiler = "eager"
    setup.micro_batch_tokens = min(each.micro_batch_tokens for each in setups)
    setup.recompute_activations = any(each.recompute_activations for each in setups)
