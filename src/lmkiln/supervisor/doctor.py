"""Tries everything that a run depends on, and gives each failure with its remedy."""

import importlib.metadata
import platform
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from lmkiln.config.units import format_bytes
from lmkiln.devices.compilers import cpu_compiler_remedy
from lmkiln.supervisor.outcome import Outcome
from lmkiln.supervisor.watchdog import Signals, watch
from lmkiln.util import machine
from lmkiln.util.errors import Stopped
from lmkiln.util.events import Event, Sink
from lmkiln.util.files import cache_folder, folder_size

_PACKAGES = ("lmkiln", "torch", "transformers", "tokenizers", "safetensors", "numpy")
_TIMEOUT_SECONDS = 60
# The doctor warns below these. They are estimates of what a small run needs.
_LOW_DISK = 2 * 10**9
_LOW_MEMORY = 10**9
_REINSTALL = "Reinstall torch for this machine, from https://pytorch.org/get-started/locally/"


def _check(name: str, status: str, detail: str, remedy: str | None = None, **facts: Any) -> dict[str, Any]:
    """Returns one row of the result. Its status is "ok", "warning" or "failed"."""
    return {
        "name": name,
        "status": status,
        "detail": detail,
        "remedy": remedy if status != "ok" else None,
        **facts,
    }


def diagnose(sink: Sink) -> dict[str, Any]:
    """Runs every check. Those that need torch run in workers, so that a crash or a hang is only a finding."""
    signals = Signals()
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as scratch,
        signals.caught(),
    ):

        def show_phases(event: Event) -> None:
            if event["kind"] == "phase":
                sink(event)

        def trial(**job: Any) -> Outcome:
            log = Path(scratch) / f"{job.get('rank', 0)}.log"
            outcome = watch(job, log, _TIMEOUT_SECONDS, show_phases, signals)
            if outcome.kind == "stopped":
                raise Stopped("Stopped.", outcome.value)
            return outcome

        checks = [*_devices(trial), _compiler(), _cores(), _memory(), _disk(), _cache()]
        with ThreadPoolExecutor(2) as pool:
            meeting = str(Path(scratch) / "meeting")
            outcomes = list(pool.map(lambda rank: trial(kind="collective", rank=rank, meeting=meeting), (0, 1)))
        checks.append(_collective(outcomes))
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    ok = all(check["status"] != "failed" for check in checks)
    return {"ok": ok, "platform": platform.platform(), "versions": versions, "checks": checks}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _failure(outcome: Outcome) -> str:
    return str(outcome.value["message"]) if outcome.kind == "error" else outcome.describe()


def _devices(trial: Callable[..., Outcome]) -> list[dict[str, Any]]:
    """Lists the devices, and tries a training step on each."""
    listed = trial(kind="devices")
    if listed.kind != "result":
        return [_check("devices", "failed", _failure(listed), _REINSTALL)]
    names = listed.value["devices"]
    problems = listed.value["problems"]
    checks = [_check("devices", "failed" if problems else "ok", ", ".join(names), " ".join(problems), **listed.value)]
    for name in names:
        outcome = trial(kind="step", device=name)
        if outcome.kind != "result":
            checks.append(_check(name, "failed", _failure(outcome), _device_remedy(outcome, problems)))
            continue
        facts = outcome.value
        detail = (
            f"{facts['hardware']}: {facts['tokens_per_second']:,} tokens/s on a 2 x 128 model "
            f"({facts['precision']}, {facts['compiler']})"
        )
        slow = name == "cpu" and facts["compiler"] == "eager"
        remedy = f"The fused kernels are off: {facts['compiler_reason']}."
        checks.append(_check(name, "warning" if slow else "ok", detail, remedy, **facts))
    return checks


def _device_remedy(outcome: Outcome, problems: list[str]) -> str:
    if outcome.short_of_memory:
        return "Close the programs that hold its memory."
    if outcome.trying == "compiler":
        return "Train with --no-compile."
    if outcome.trying == "precision":
        return "Train with --precision fp32."
    return " ".join(problems) or _REINSTALL


def _compiler() -> dict[str, Any]:
    path = machine.find_compiler()
    remedy = f"Training works without one, more slowly. {cpu_compiler_remedy() or ''}".strip()
    return _check("compiler", "ok" if path else "warning", path or "no C++ compiler was found", remedy, path=path)


def _cores() -> dict[str, Any]:
    usable = machine.usable_cores()
    threads = machine.thread_count()
    detail = f"{usable} usable of {psutil.cpu_count()}; training uses {threads} threads"
    remedy = "OMP_NUM_THREADS asks for more threads than there are cores. Unset it."
    return _check("cores", "warning" if threads > usable else "ok", detail, remedy, usable=usable, threads=threads)


def _memory() -> dict[str, Any]:
    limit = machine.memory_limit()
    container = machine.container_memory()
    free = min(limit, psutil.virtual_memory().available)
    whose = " (the container)" if container == limit else ""
    detail = f"limit {format_bytes(limit)}{whose}, {format_bytes(free)} free"
    remedy = "Even a small run needs about 1 GB. Close other programs, or raise the container's limit."
    return _check("memory", "warning" if free < _LOW_MEMORY else "ok", detail, remedy, limit=limit, container=container)


def _disk() -> dict[str, Any]:
    free = shutil.disk_usage(Path.cwd()).free
    remedy = "Free some space, or give --out on another disk."
    return _check("disk", "warning" if free < _LOW_DISK else "ok", f"{format_bytes(free)} free here", remedy, free=free)


def _cache() -> dict[str, Any]:
    folder = cache_folder()
    remedy = "Set LMKILN_CACHE to a writable folder with room, or run `lmkiln cache clear`."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _check("cache", "failed", f"can't write to {folder}: {error.strerror}", remedy)
    free = shutil.disk_usage(folder).free
    detail = f"{folder} holds {format_bytes(folder_size(folder))}, with {format_bytes(free)} free"
    return _check("cache", "warning" if free < _LOW_DISK else "ok", detail, remedy, path=str(folder), free=free)


def _collective(outcomes: list[Outcome]) -> dict[str, Any]:
    if failed := next((outcome for outcome in outcomes if outcome.kind != "result"), None):
        remedy = (
            "Training in one process is not affected. On GPUs try NCCL_P2P_DISABLE=1; otherwise allow loopback "
            "connections, or name an interface in GLOO_SOCKET_IFNAME."
        )
        return _check("collective", "failed", _failure(failed), remedy)
    return _check("collective", "ok", f"two processes added correctly over {outcomes[0].value['backend']}")
