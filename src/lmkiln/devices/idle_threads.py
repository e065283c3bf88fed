"""OpenMP's idle threads spin while the run has its cores to itself, and sleep while other programs want them.

Neither suits both cases. A spinning thread holds a core that a displaced one needs, and a sleeping one is slow to wake,
most of all in a virtual machine on a busy host. libgomp reads its spin count only once, but it all but stops spinning
while it has more threads than there are CPUs. So a spare, idle team of threads is the switch.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_SECONDS_BETWEEN_LOOKS = 0.25
# The cores' worth of time that others take, beyond the spare cores. They are estimates, set apart so that the switch
# doesn't flicker. benchmarks/step.py measures the result.
_CROWDED_FROM = 0.35
_CLEAR_FROM = 0.2
_MOST_CPUS_FOR_A_FEW_THREADS = 32  # The team has a thread for each, and a container may limit threads.


@contextmanager
def spinning_only_when_alone(threads: int) -> Iterator[None]:
    """Watches the machine's load while the block runs, where libgomp is in use. Torch must be loaded."""
    is_possible = sys.platform == "linux" and threads > 1 and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    cpus = psutil.Process().cpu_affinity() if is_possible else []
    done = threading.Event()
    if threads <= len(cpus) <= max(_MOST_CPUS_FOR_A_FEW_THREADS, 2 * threads):
        threading.Thread(target=_watch, args=(cpus, threads, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(cpus: list[int], threads: int, done: threading.Event) -> None:
    """Holds a spare team of threads whenever the CPUs are crowded."""
    clear = threading.Event()
    clear.set()
    for load in _others_loads(cpus, done):
        taken = load - (len(cpus) - threads)
        if taken < _CLEAR_FROM:
            clear.set()
        elif taken > _CROWDED_FROM and clear.is_set():
            clear = threading.Event()
            threading.Thread(target=_hold_team, args=(len(cpus), clear), daemon=True).start()
    clear.set()


def _others_loads(cpus: list[int], done: threading.Event) -> Iterator[float]:
    """Yields how many of these CPUs other processes have kept busy since the last look."""

    def look() -> tuple[float, float]:
        """Returns the time, and the CPU seconds that other processes have used."""
        times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus]
        busy = sum(each.user + each.nice + each.system for each in times)
        return time.monotonic(), busy - time.process_time()

    last_time, last_used = look()
    while not done.wait(_SECONDS_BETWEEN_LOOKS):
        now, used = look()
        yield (used - last_used) / (now - last_time)
        last_time = now
        last_used = used


def _hold_team(size: int, until: threading.Event) -> None:
    """Makes an idle OpenMP team, and keeps it until the event. A team lives as long as the thread that made it."""
    openmp = ctypes.CDLL(None)
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, size, 0)
    until.wait()
