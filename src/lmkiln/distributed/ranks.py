"""A process's place among the ranks of a run, and the folder in which they leave notes for each other."""

import json
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkiln.util.errors import InputError
from lmkiln.util.files import write_note


@dataclass(frozen=True)
class SharedNotes:
    """Notes in a folder that every rank sees. They work before a process group exists, and after it has broken."""

    folder: Path

    def post(self, name: str, value: Any) -> None:
        with suppress(OSError):  # A note that can't be left looks like silence, which has its own deadline.
            write_note(self.folder / name, value)

    def read(self, name: str) -> Any:
        """Returns a note's value, or None if it has not been posted."""
        with suppress(OSError, ValueError):
            os.scandir(self.folder).close()  # Or NFS may remember for a minute that there was no such file.
            return json.loads((self.folder / name).read_bytes())
        return None


@dataclass(frozen=True)
class RankInfo:
    """A process's rank and the number of ranks, in the whole run and on its own machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    leader_host: str = "127.0.0.1"  # As rank 0 tells it to the others.
    notes: str = ""  # The folder of the shared notes.

    @property
    def shared_notes(self) -> SharedNotes:
        return SharedNotes(Path(self.notes))


def launched_rank_info(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Returns the place that torchrun or srun gave this process, if they started several."""
    try:
        if environment.get("RANK") and environment.get("WORLD_SIZE"):
            info = _from_torchrun(environment)
        elif environment.get("SLURM_STEP_NUM_TASKS"):  # A batch script has SLURM_NTASKS too, but is one process.
            info = _from_srun(environment)
        else:
            return None
        if not 0 <= info.rank < info.size:
            raise ValueError(f"there is no rank {info.rank} of {info.size}")
    except (ValueError, KeyError, IndexError) as error:
        raise InputError(f"The launcher's variables make no sense ({error}). Unset RANK and WORLD_SIZE.") from None
    if info.size == 1:
        return None
    if info.local_size == info.size:
        return replace(info, leader_host="127.0.0.1")
    return info


def _from_torchrun(environment: Mapping[str, str]) -> RankInfo:
    return RankInfo(
        rank=int(environment["RANK"]),
        size=int(environment["WORLD_SIZE"]),
        local_rank=int(environment.get("LOCAL_RANK", 0)),
        local_size=int(environment.get("LOCAL_WORLD_SIZE", 1)),
        leader_host=environment.get("MASTER_ADDR", "").strip("[]") or socket.gethostname(),
    )


def _from_srun(environment: Mapping[str, str]) -> RankInfo:
    # Slurm writes "2(x3),1" for three nodes with two tasks each, and a fourth with one.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    on_each_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    return RankInfo(
        rank=int(environment["SLURM_PROCID"]),
        size=int(environment["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(environment.get("SLURM_LOCALID", 0)),
        local_size=on_each_node[int(environment.get("SLURM_NODEID", 0))],
        leader_host=socket.gethostname(),
    )
