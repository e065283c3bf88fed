"""What a run will train on, found before torch is loaded, and perhaps on a login node that has no GPU."""

import importlib.util
import os
import platform
import runpy
import sys
from pathlib import Path

from lmkiln.config.hardware import Hardware, Kind, kind_of_card, parse_cards, parse_hardware
from lmkiln.config.options import TrainOptions
from lmkiln.devices.nvidia_smi import query_cards
from lmkiln.distributed.ranks import launched_rank_info


def expected_hardware(options: TrainOptions) -> Hardware:
    """Returns the kind and number of devices that the run is likely to get."""
    if options.vocab_for:
        return parse_hardware(options.vocab_for)
    if options.plan_for:
        return parse_cards(options.plan_for).hardware
    named: dict[str, Kind] = {"cpu": "cpu", "mps": "mps", "xla": "tpu"}
    if options.device in named:
        return Hardware(named[options.device])
    if options.launcher == "slurm":
        return _asked_of_slurm(options)
    return _on_this_machine(options)


def _asked_of_slurm(options: TrainOptions) -> Hardware:
    """Reads the hardware from the options alone, so that the login node and the job agree."""
    slurm = options.slurm
    if not slurm.gpus and options.device == "auto":
        return Hardware("cpu")
    kind = kind_of_card(slurm.constraint or "") or kind_of_card(slurm.partition or "") or "large"
    return Hardware(kind, slurm.nodes * (options.processes or slurm.gpus or 1))


def _on_this_machine(options: TrainOptions) -> Hardware:
    rank_info = launched_rank_info()
    ranks = rank_info.size if rank_info else options.processes
    if options.launcher == "inline":
        ranks = 1
    cards = _visible_cards()
    if options.device == "auto" and not (cards and _torch_has_cuda()):
        has_apple_gpu = sys.platform == "darwin" and platform.machine() == "arm64" and (ranks or 1) == 1
        return Hardware("mps" if has_apple_gpu else "cpu")
    index = options.device.partition(":")[2]
    if index:
        cards = cards[int(index) : int(index) + 1]
    if not cards:  # `prepare --device cuda` on a login node.
        return Hardware("large", ranks or 1)
    return Hardware(kind_of_card(cards[0]) or "small", ranks or len(cards))


def _visible_cards() -> list[str]:
    """Returns the names of the NVIDIA cards that CUDA would show."""
    cards = query_cards("uuid", timeout=30)  # A long wait, because the prepared data depends on the answer.
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [name for name, _ in cards]
    visible: list[str] = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.startswith("MIG-"):  # A slice of a card, which has a part of its speed.
            return ["slice"] if cards else []
        found = [name for n, (name, uuid) in enumerate(cards) if entry == str(n) or uuid.startswith(entry or "?")]
        if not found:  # CUDA too stops at the first entry that names no card.
            break
        visible.append(found[0])
    return visible


def _torch_has_cuda() -> bool:
    """Tells whether torch is a CUDA build, from its version file. Importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return False
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return bool(version["cuda"])
