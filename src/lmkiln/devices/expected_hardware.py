"""What a run will train on, found before torch is loaded, and perhaps on a login node that has no GPU."""

import importlib.util
import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

from lmkiln.config.hardware import Hardware, Kind, kind_of_card, parse_hardware
from lmkiln.config.options import TrainOptions
from lmkiln.distributed.ranks import launched_rank_info


def expected_hardware(options: TrainOptions) -> Hardware:
    if options.vocab_for:
        return parse_hardware(options.vocab_for)
    named: dict[str, Kind] = {"cpu": "cpu", "mps": "mps", "xla": "tpu"}
    if options.device in named:
        return Hardware(named[options.device])
    return _asked_of_slurm(options) if options.launcher == "slurm" else _on_this_machine(options)


def _asked_of_slurm(options: TrainOptions) -> Hardware:
    """From the options alone, so that the login node and the job agree."""
    slurm = options.slurm
    if not slurm.gpus and options.device == "auto":
        return Hardware("cpu")
    kind = kind_of_card(slurm.constraint or "") or kind_of_card(slurm.partition or "") or "large"
    return Hardware(kind, slurm.nodes * (options.processes or slurm.gpus or 1))


def _on_this_machine(options: TrainOptions) -> Hardware:
    rank_info = launched_rank_info()
    ranks = 1 if options.launcher == "inline" else rank_info.size if rank_info else options.processes
    cards = _visible_cards()
    if options.device == "auto" and not (cards and _torch_has_cuda()):
        has_apple_gpu = sys.platform == "darwin" and platform.machine() == "arm64" and (ranks or 1) == 1
        return Hardware("mps" if has_apple_gpu else "cpu")
    index = options.device.partition(":")[2]
    cards = cards[int(index) :][:1] if index else cards
    if not cards:  # `prepare --device cuda` on a login node.
        return Hardware("large", ranks or 1)
    return Hardware(kind_of_card(cards[0]) or "small", ranks or len(cards))


def _visible_cards() -> list[str]:
    """The names of the NVIDIA cards that CUDA would show."""
    try:
        query = ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    cards = [line.partition(", ") for line in answer.decode(errors="replace").splitlines() if line.strip()]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [name for name, _, _ in cards]
    visible: list[str] = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.startswith("MIG-"):  # A slice of a card, which has a part of its speed.
            return ["slice"] if cards else []
        found = [name for n, (name, _, uuid) in enumerate(cards) if entry == str(n) or uuid.startswith(entry or "?")]
        if not found:  # CUDA too stops at the first entry that names no card.
            break
        visible.append(found[0])
    return visible


def _torch_has_cuda() -> bool:
    """A CPU build leaves the cards unused. Its version file can be read without importing torch."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])
