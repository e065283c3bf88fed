"""Finds what this process may use: cores, memory and a compiler. Containers' limits count. It imports no torch."""

import ctypes
import math
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_NO_MEMORY_LIMIT = 2**60  # Version 1 of control groups gives a number near 2**63 for "no limit".
# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _control_group_values(controller: str, *names: str, root: Path) -> Iterator[list[str]]:
    """Yields the words in the named files, for this process's control group and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with suppress(OSError):
                yield " ".join((mount / folder / name).read_text(encoding="ascii") for name in names).split()


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of physical cores, or fewer if the affinity or a container's quota allows fewer."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform != "darwin":
        with suppress(AttributeError, psutil.Error):
            limits.append(len(psutil.Process().cpu_affinity()))
    for quota, period in (
        *_control_group_values("cpu", "cpu.max", root=root),
        *_control_group_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", root=root),
    ):
        if quota.isdigit():
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def thread_count() -> int:
    """Returns the threads to compute with: OMP_NUM_THREADS, or else one for each usable core."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) > 0 else usable_cores()


def thread_share(processes: int) -> int:
    """Returns the threads for one of this many processes on the machine. Under srun, Slurm has shared them out."""
    given = os.environ.get("SLURM_CPUS_PER_TASK", "") if "SLURM_STEP_NUM_TASKS" in os.environ else ""
    return min(usable_cores(), int(given)) if given.isdigit() else max(1, usable_cores() // processes)


def child_environment(threads: int | None = None) -> dict[str, str]:
    """Returns the environment for a process that lmkiln starts. The user's own settings win."""
    count = str(threads or thread_count())
    defaults = {
        "OMP_NUM_THREADS": count,
        "RAYON_NUM_THREADS": count,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # With more, torch forks a pool of compilers.
        "PYTHONUTF8": "1",
    }
    # The child must find this same lmkiln, even one that a notebook put on its path by hand.
    package_parent = str(Path(__file__).parents[2])
    path = [os.environ.get("PYTHONPATH")]
    if not package_parent.endswith("-packages"):
        path.append(package_parent)
    return {**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}


def container_memory(root: Path = Path("/")) -> int | None:
    """Returns the container's memory limit in bytes, or None if there is none."""
    limits = [
        int(words[0])
        for name in ("memory.max", "memory.limit_in_bytes")
        for words in _control_group_values("memory", name, root=root)
        if words[0].isdigit() and int(words[0]) < _NO_MEMORY_LIMIT
    ]
    return min(limits, default=None)


def memory_limit() -> int:
    """Returns the most memory that this process could hold, whatever others are using now."""
    process = psutil.Process()
    limits = [psutil.virtual_memory().total, container_memory() or math.inf]
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, counted in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                limits.append(limit - counted + used.rss)
    return int(min(limits))


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, 512 << 20)  # An estimate of what a step on the CPU frees.
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The upper limit that mallopt(3) gives for 64 bits.


def return_freed_memory() -> None:
    """Has glibc give back what it has kept, before work that needs its memory in other sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def find_compiler() -> str | None:
    """Returns the path of a C++ compiler, if there is one."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
