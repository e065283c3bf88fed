"""Which device to use, and what to tell a user whose GPU can't be used."""

import os
import re
from collections.abc import Collection

import torch

from lmkiln.config.plan import Precision
from lmkiln.devices.nvidia_smi import query_cards
from lmkiln.distributed.ranks import RankInfo
from lmkiln.util.errors import InputError, LmkilnError

_BUILDS = "https://pytorch.org/get-started/locally/"
INSTALL_ADVICE = f"Install the torch build for your GPU and driver from {_BUILDS}"
_CLUSTER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")
_ALLOCATED_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NO_GPUS = ("", "-1", "NoDevFiles")  # The last is Slurm's, for a job that asked for none.


def available_devices() -> list[str]:
    """Returns the names of the devices that torch can use, best first."""
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if torch.backends.mps.is_available():
        names.append("mps")
    return [*names, "cpu"]


def choose_device(asked: str, avoid: Collection[str] = ()) -> tuple[str, str]:
    """Returns the device and the reason. One that was asked for by name is never swapped."""
    present = available_devices()
    if asked != "auto":
        name = "cuda:0" if asked == "cuda" else asked
        if name not in present:
            advice = unused_gpu_problem() or "Leave --device out to use the best one."
            raise InputError(f"--device {asked} is not available. This machine has: {', '.join(present)}.\n{advice}")
        return name, "given"
    if "device" not in avoid:
        return present[0], "no GPU is usable" if present == ["cpu"] else "the best device present"
    if len(present) > 2 or is_cluster_job():
        raise wasted_allocation("The GPU failed its check. See `lmkiln doctor`.")
    return "cpu", "the GPU failed its check"


def is_cluster_job() -> bool:
    return any(name in os.environ for name in _CLUSTER_VARIABLES)


def wasted_allocation(problem: str) -> LmkilnError:
    """Returns the error for a run that must not fall back to the CPU."""
    return LmkilnError(
        f"{problem}\nOn a cluster or with several GPUs, going on with the CPU would only waste the allocation, "
        "so the run stops. To train on the CPU all the same, give --device cpu."
    )


def why_on_the_cpu(was_on_a_gpu: bool) -> str | None:
    """Returns why a run found no usable GPU, if it should have. On a cluster, that is raised as an error."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    problem = unused_gpu_problem()
    if problem and (is_cluster_job() or len(_gpus_of_the_driver()) > 1):
        raise wasted_allocation(problem)
    # With a broken driver, nvidia-smi fails too.
    if is_cluster_job() and (was_on_a_gpu or any(os.environ.get(name) for name in _ALLOCATED_GPU_VARIABLES)):
        raise wasted_allocation("This job should have a GPU, and torch can't start one. See `lmkiln doctor`.")
    return problem


def capability_of(device: str) -> tuple[int, int] | None:
    """Returns an NVIDIA GPU's compute capability. AMD's are called cuda too, but their numbers mean something else."""
    if not device.startswith("cuda") or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


def precision_of_card(device: str) -> Precision | None:
    """Returns what an NVIDIA GPU's tensor cores multiply best, or None for any other device."""
    capability = capability_of(device)
    if not capability:
        return None
    major, _ = capability
    if major >= 8:
        return "bf16"
    return "fp16" if major == 7 else "fp32"


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_of_rank(name: str, asked: str, rank_info: RankInfo) -> str:
    """Returns this rank's own device, given the one that a single process would take."""
    if rank_info.size == 1 or name == "cpu":
        return name
    if name.startswith("cuda") and ":" not in asked:
        gpus = gpu_count()
        sees_only_its_own = gpus == 1 and "SLURM_PROCID" in os.environ  # Slurm can show each task one GPU.
        if 0 < gpus < rank_info.local_size and not sees_only_its_own:
            raise InputError(
                f"{rank_info.local_size} processes need a GPU each, and this machine has {gpus}. Start fewer."
            )
        return f"cuda:{rank_info.local_rank % gpus}"
    if asked == "auto":
        return "cpu"
    why = "One process uses all of its cores." if name == "xla" else "For a GPU each, give --device cuda."
    raise InputError(f"--device {asked} can't be shared by {rank_info.size} processes. {why}")


def _gpus_of_the_driver() -> list[tuple[str, str]]:
    """Returns each GPU's name and the driver's version."""
    return query_cards("driver_version", timeout=10)


def unused_gpu_problem() -> str | None:
    """Returns why torch can't use an NVIDIA GPU that the driver sees, with the remedy."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    gpus = _gpus_of_the_driver()
    if not gpus:
        return None
    name, driver = gpus[0]
    if torch.version.cuda is None:
        return f"This machine has a GPU ({name}), but torch {torch.__version__} is a CPU build. {INSTALL_ADVICE}"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and can't start it with driver "
        f"{driver} on the {name}. Update the driver, or: {INSTALL_ADVICE}"
    )


def unsupported_gpu_problem(device: str) -> str | None:
    """Returns the problem and its remedy, if this torch build has no code that the GPU can run."""
    capability = capability_of(device)
    if not capability:
        return None
    # "sm_86" runs on 8.6 and later cards of that generation. "compute_86" is compiled for any later card.
    names = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in names]
    older = [(kind, target) for kind, target in built if target <= capability]
    if not built or any(kind == "compute" or target[0] == capability[0] for kind, target in older):
        return None
    remedy = "Install a build for a newer CUDA" if older else "Install a build for an older CUDA, such as 12.6,"
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} "
        f"(compute capability {capability[0]}.{capability[1]}). {remedy} from {_BUILDS}"
    )
