"""Sends metrics to TensorBoard and Weights & Biases.

Each tracker is a process of its own that follows metrics.jsonl, so that no failure or hang of theirs reaches training.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.runs.folder import RunFolder
from lmkiln.util import machine
from lmkiln.util.events import Reporter, Sink
from lmkiln.util.files import remove, write_text

_SECONDS_TO_FINISH = 20  # A tracker that hangs must not keep the command from ending.
_NOT_CHARTED = ("step", "position", "blocks", "rolled_back_to")
Rows = Iterator[tuple[int, dict[str, float]]]


@contextmanager
def tracking(run: RunFolder, names: Sequence[str], sink: Sink) -> Iterator[None]:
    """Runs the named trackers for as long as the block lasts."""

    def report_failure(name: str, process: subprocess.Popen[bytes]) -> None:
        if process.wait():
            Reporter(sink).notice(f"Tracking with {name} has failed, which doesn't affect the run. See {log(name)}.")

    def log(name: str) -> Path:
        return run.path / f"{name}.log"

    running = []
    for name in dict.fromkeys(names):
        with log(name).open("ab") as output:
            command = [sys.executable, "-P", "-m", "lmkiln.supervisor.trackers", name, str(run.path)]
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=machine.child_environment(1),
                start_new_session=True,
            )
        watcher = threading.Thread(target=report_failure, args=(name, process), daemon=True)
        watcher.start()
        running.append((process, watcher))
    try:
        yield
    finally:
        for process, watcher in running:
            assert process.stdin
            process.stdin.close()
            watcher.join(_SECONDS_TO_FINISH)
            process.kill()
            watcher.join()


def _follow(file: Path) -> Rows:
    """Yields each step's numbers once, as they are written, until standard input closes."""
    ended = threading.Event()

    def wait_for_the_end() -> None:
        sys.stdin.read()
        ended.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    offset = 0
    last_step = 0
    is_last_look = False
    while not is_last_look:
        is_last_look = ended.wait(1)
        with suppress(FileNotFoundError), file.open("rb") as lines:
            if offset > file.stat().st_size:  # A restart has cut the file back to its checkpoint.
                offset = 0
            lines.seek(offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                row: dict[str, Any] = json.loads(line) if line.startswith(b"{") else {"step": 0}
                if row["step"] > last_step:
                    last_step = row["step"]
                    yield last_step, _charted(row)


def _charted(row: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float) and name not in _NOT_CHARTED}


def _tensorboard(run: RunFolder, rows: Rows) -> None:
    from tensorboard.compat.proto import event_pb2
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    remove(run.path / "tensorboard")  # All the steps are written again, so that a resumed run has one curve.
    writer = EventFileWriter(str(run.path / "tensorboard"), filename_suffix=".lmkiln")  # That shows the file as ours.
    for step, values in rows:
        for name, value in values.items():
            writer.add_event(event_pb2.Event(wall_time=time.time(), step=step, summary=scalar_pb(name, value)))
    writer.close()


def _wandb(run: RunFolder, rows: Rows) -> None:
    import wandb

    identity = run.path / "wandb-id"  # With the same id, a resumed run has one curve.
    if not identity.exists():
        write_text(identity, uuid.uuid4().hex)
    options = run.options()
    settings = options.model_dump(include={"budget", "seed", "batch_tokens", "model", "optimizer", "schedule"})
    tracker = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "lmkiln"),
        name=os.environ.get("WANDB_NAME", run.path.absolute().name),
        id=identity.read_text(encoding="ascii"),
        resume="allow",
        dir=run.path,
        config=settings,
    )
    first = tracker.step
    for step, values in rows:
        if step >= first:
            tracker.log(values, step=step)
    tracker.finish()


if __name__ == "__main__":
    folder = RunFolder(Path(sys.argv[2]))
    track = {"tensorboard": _tensorboard, "wandb": _wandb}[sys.argv[1]]
    steps = _follow(folder.metrics)
    if first_step := next(steps, None):  # A start that is refused leaves nothing of a tracker's.
        track(folder, itertools.chain([first_step], steps))
