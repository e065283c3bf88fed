"""Which device to use, and what to tell a user whose GPU can't be used."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection

import torch

from lmkiln.config.plan import Precision
from lmkiln.distributed.ranks import RankInfo
from lmkiln.util.errors import InputError, LmkilnError

_BUILDS = "https://pytorch.org/get-started/locally/"
INSTALL_ADVICE = f"Install the torch build for your GPU and driver from {_BUILDS}"
_CLUSTER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")
_ALLOCATED_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NO_GPUS = ("", "-1", "NoDevFiles")  # The last is Slurm's, for a job that asked for none.


def available_devices() -> list[str]:
    """Best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def choose_device(asked: str, avoid: Collection[str] = ()) -> tuple[str, str]:
    """The device and the reason. One that was asked for by name is never swapped."""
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
    return LmkilnError(
        f"{problem}\nOn a cluster or with several GPUs, going on with the CPU would only waste the allocation, "
        "so the run stops. To train on the CPU all the same, give --device cpu."
    )


def why_on_the_cpu(was_on_a_gpu: bool) -> str | None:
    """For a run that found no usable GPU: the problem, if there should be one. On a cluster that is an error."""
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
    """An NVIDIA GPU's. AMD's are called cuda too, but their numbers mean something else."""
    return torch.cuda.get_device_capability(device) if device.startswith("cuda") and not torch.version.hip else None


def precision_of_card(device: str) -> Precision | None:
    """What an NVIDIA GPU's tensor cores multiply best. None for any other device."""
    if not (capability := capability_of(device)):
        return None
    major, _ = capability
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_of_rank(name: str, asked: str, rank_info: RankInfo) -> str:
    if rank_info.size == 1 or name == "cpu":
        return name
    if name.startswith("cuda") and ":" not in asked:
        # Slurm can show each task only its own GPU.
        if 1 < gpu_count() < rank_info.local_size or (
            gpu_count() == 1 < rank_info.local_size and "SLURM_PROCID" not in os.environ
        ):
            raise InputError(
                f"{rank_info.local_size} processes need a GPU each, and this machine has {gpu_count()}. Start fewer."
            )
        return f"cuda:{rank_info.local_rank % gpu_count()}"
    if asked == "auto":
        return "cpu"
    why = "One process uses all of its cores." if name == "xla" else "For a GPU each, give --device cuda."
    raise InputError(f"--device {asked} can't be shared by {rank_info.size} processes. {why}")


def _gpus_of_the_driver() -> list[str]:
    """Each as "name, driver version"."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.decode(errors="replace").strip().splitlines()


def unused_gpu_problem() -> str | None:
    """Why torch can't use an NVIDIA GPU that the driver sees, with the remedy."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    if not (gpus := _gpus_of_the_driver()):
        return None
    name, _, driver = gpus[0].strip().partition(", ")
    if torch.version.cuda is None:
        return f"This machine has a GPU ({name}), but torch {torch.__version__} is a CPU build. {INSTALL_ADVICE}"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and can't start it with driver "
        f"{driver} on the {name}. Update the driver, or: {INSTALL_ADVICE}"
    )


def unsupported_gpu_problem(device: str) -> str | None:
    """Whether this torch build has no code that the GPU can run, with the remedy."""
    if not (capability := capability_of(device)):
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
