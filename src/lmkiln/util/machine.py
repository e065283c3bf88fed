"""What this process may use: cores, memory and a compiler. Containers' limits count. No torch here."""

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


def _control_group_values(controller: str, *names: str, root: Path) -> Iterator[list[str]]:
    """The named files' words, for this process's control group and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, relative = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with suppress(OSError):
                yield " ".join((mount / folder / name).read_text(encoding="ascii") for name in names).split()


def usable_cores(root: Path = Path("/")) -> int:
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
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) > 0 else usable_cores()


def thread_share(processes: int) -> int:
    """For one of this many processes on the machine."""
    given = os.environ.get("SLURM_CPUS_PER_TASK", "") if "SLURM_STEP_NUM_TASKS" in os.environ else ""
    return min(usable_cores(), int(given)) if given.isdigit() else max(1, usable_cores() // processes)


def child_environment(threads: int | None = None) -> dict[str, str]:
    count = str(threads or thread_count())
    defaults = {
        "OMP_NUM_THREADS": count,
        "RAYON_NUM_THREADS": count,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # With more, torch forks a pool of compilers.
        "PYTHONUTF8": "1",
    }
    # The child must find this same lmkiln, even one that a notebook put on its path by hand.
    package_parent = str(Path(__file__).parents[2])
    path = [os.environ.get("PYTHONPATH"), None if package_parent.endswith("-packages") else package_parent]
    return {**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}


def container_memory(root: Path = Path("/")) -> int | None:
    limits = [
        int(words[0])
        for name in ("memory.max", "memory.limit_in_bytes")
        for words in _control_group_values("memory", name, root=root)
        if words[0].isdigit() and int(words[0]) < 2**60
    ]
    return min(limits, default=None)


def memory_limit() -> int:
    """The most memory that this process could hold, whatever others are using now."""
    process = psutil.Process()
    limits = [psutil.virtual_memory().total, container_memory() or math.inf]
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, counted in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - counted + used.rss)
    return int(min(limits))


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        library = ctypes.CDLL(None)
        library.mallopt(trim_threshold, 512 << 20)
        library.mallopt(mmap_threshold, 32 << 20)


def find_compiler() -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
