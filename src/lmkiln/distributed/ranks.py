"""A process's place among the ranks of a run, and the folder in which they leave notes for each other."""

import json
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.util.errors import InputError
from lmkiln.util.files import write_note


@dataclass(frozen=True)
class Board:
    """Notes in a folder that every rank sees. They work before a process group exists, and after it has broken."""

    folder: Path

    def post(self, name: str, value: Any) -> None:
        with suppress(OSError):  # A note that can't be left looks like silence, which has its own deadline.
            write_note(self.folder / name, value)

    def read(self, name: str) -> Any:
        with suppress(OSError, ValueError):
            os.scandir(self.folder).close()  # Or NFS may remember for a minute that there was no such file.
            return json.loads((self.folder / name).read_bytes())
        return None


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    leader_host: str = "127.0.0.1"  # As rank 0 tells it to the others.
    notes: str = ""

    @property
    def board(self) -> Board:
        return Board(Path(self.notes))


def launched_rank_info(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """The seat that torchrun or srun gave this process, if they started several."""
    get = environment.get
    try:
        if get("RANK") and get("WORLD_SIZE"):
            rank, size, local_rank = int(environment["RANK"]), int(environment["WORLD_SIZE"]), int(get("LOCAL_RANK", 0))
            local_size, host = int(get("LOCAL_WORLD_SIZE", 1)), get("MASTER_ADDR")
        elif get("SLURM_STEP_NUM_TASKS"):  # A batch script has SLURM_NTASKS too, but is one process.
            rank, size = int(environment["SLURM_PROCID"]), int(environment["SLURM_STEP_NUM_TASKS"])
            counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", get("SLURM_STEP_TASKS_PER_NODE", "1"))
            on_each_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
            local_rank, local_size, host = int(get("SLURM_LOCALID", 0)), on_each_node[int(get("SLURM_NODEID", 0))], None
        else:
            return None
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} of {size}")
    except (ValueError, KeyError, IndexError) as error:
        raise InputError(f"The launcher's variables make no sense ({error}). Unset RANK and WORLD_SIZE.") from None
    host = "127.0.0.1" if local_size == size else host or socket.gethostname()
    return RankInfo(rank, size, local_rank, local_size, host) if size > 1 else None
