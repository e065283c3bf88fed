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
from lmkiln.util.events import Event
from lmkiln.util.files import cache_folder, folder_size

_PACKAGES = ("lmkiln", "torch", "transformers", "tokenizers", "safetensors", "numpy")
_TIMEOUT_SECONDS = 60
_LOW_DISK = 2 * 10**9
_REINSTALL = "Reinstall torch for this machine, from https://pytorch.org/get-started/locally/"


def _check(name: str, status: str, detail: str, remedy: str | None = None, **facts: Any) -> dict[str, Any]:
    return {
        "name": name,
        "status": status,
        "detail": detail,
        "remedy": remedy if status != "ok" else None,
        **facts,
    }


def diagnose(sink: Callable[[Event], None]) -> dict[str, Any]:
    signals = Signals()
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as scratch,
        signals.caught(),
    ):

        def trial(**job: Any) -> Outcome:
            log = Path(scratch) / f"{job.get('rank', 0)}.log"
            outcome = watch(job, log, _TIMEOUT_SECONDS, lambda e: sink(e) if e["kind"] == "phase" else None, signals)
            if outcome.kind == "stopped":
                raise Stopped("Stopped.", outcome.value)
            return outcome

        checks = [*_devices(trial), _compiler(), _cores(), _memory(), _disk(), _cache()]
        with ThreadPoolExecutor(2) as pool:
            meeting = str(Path(scratch) / "meeting")
            checks.append(
                _collective(list(pool.map(lambda r: trial(kind="collective", rank=r, meeting=meeting), (0, 1))))
            )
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
    listed = trial(kind="devices")
    if listed.kind != "result":
        return [_check("devices", "failed", _failure(listed), _REINSTALL)]
    names, problems = listed.value["devices"], listed.value["problems"]
    checks = [_check("devices", "failed" if problems else "ok", ", ".join(names), " ".join(problems), **listed.value)]
    for name in names:
        outcome = trial(kind="step", device=name)
        if outcome.kind != "result":
            escape = {"compiler": "--no-compile", "precision": "--precision fp32"}.get(outcome.trying or "")
            remedy = f"Train with {escape}." if escape else " ".join(problems) or _REINSTALL
            remedy = "Close the programs that hold its memory." if outcome.short_of_memory else remedy
            checks.append(_check(name, "failed", _failure(outcome), remedy))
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


def _compiler() -> dict[str, Any]:
    path = machine.find_compiler()
    remedy = f"Training works without one, more slowly. {cpu_compiler_remedy() or ''}".strip()
    return _check("compiler", "ok" if path else "warning", path or "no C++ compiler was found", remedy, path=path)


def _cores() -> dict[str, Any]:
    usable, threads = machine.usable_cores(), machine.thread_count()
    detail = f"{usable} usable of {psutil.cpu_count()}; training uses {threads} threads"
    remedy = "OMP_NUM_THREADS asks for more threads than there are cores. Unset it."
    return _check("cores", "warning" if threads > usable else "ok", detail, remedy, usable=usable, threads=threads)


def _memory() -> dict[str, Any]:
    limit, container, free = (
        machine.memory_limit(),
        machine.container_memory(),
        psutil.virtual_memory().available,
    )
    detail = f"limit {format_bytes(limit)}{' (the container)' if container == limit else ''}"
    remedy = "Even a small run needs about 1 GB. Close other programs, or raise the container's limit."
    status = "warning" if min(limit, free) < 10**9 else "ok"
    return _check(
        "memory",
        status,
        f"{detail}, {format_bytes(min(limit, free))} free",
        remedy,
        limit=limit,
        container=container,
    )


def _disk() -> dict[str, Any]:
    free = shutil.disk_usage(Path.cwd()).free
    remedy = "Free some space, or give --out on another disk."
    return _check("disk", "warning" if free < _LOW_DISK else "ok", f"{format_bytes(free)} free here", remedy, free=free)


def _cache() -> dict[str, Any]:
    folder, remedy = (
        cache_folder(),
        "Set LMKILN_CACHE to a writable folder with room, or run `lmkiln cache clear`.",
    )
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
