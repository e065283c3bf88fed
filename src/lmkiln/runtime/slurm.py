"""What a Slurm job does: it resumes its run, saves in time, and requeues itself until the budget is spent.

A queued job names `resume_in_job` by this module's path, so neither can ever be renamed.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from lmkiln.runs.checkpoints import Checkpoints
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.slurm import requeue_request, run_command
from lmkiln.util import machine
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import folder_size, read_json, remove, write_json

# These three are cautious estimates, not measurements.
_LEAST_SECONDS_TO_SAVE = 120
_BYTES_SAVED_A_SECOND = 100e6  # On a slow shared disk, with the checksums and the model folder.
_SECONDS_TO_REQUEUE = 15
_MOST_REQUEUES_WITHOUT_A_STEP = 5  # A job that never gets further must not requeue itself for ever.


def resume_in_job(path: str, code: list[str]) -> None:
    """Runs in each task of the job. Slurm sends SIGUSR2 before the time limit, and SIGTERM to cancel or pre-empt."""
    run = RunFolder(Path(path))
    job = os.environ["SLURM_JOB_ID"]
    is_leader = os.environ.get("SLURM_PROCID", "0") == "0"
    if is_leader:
        remove(requeue_request(run))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # It may reach every process, and the children inherit this.
    child = _start_resuming(path, code)

    received: list[int] = []
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: received.append(number))
    while _wait(child, 0.1) is None and not received:
        pass
    status = child.poll()
    if status is None:
        status = _stop_in_time(child, run, job, received)
    is_out_of_time = received[:1] == [signal.SIGUSR2] and signal.SIGTERM not in received

    if status is None:
        if is_leader and (is_out_of_time or _was_preempted(job)):
            _requeue(run, job, "Saving takes more time than is left, so the job goes on from the last checkpoint.")
        child.wait()
    elif status in (-signal.SIGTERM, 128 + signal.SIGTERM):
        if is_leader and (is_out_of_time or _was_preempted(job)):
            _requeue(run, job, "The job is out of time or pre-empted, and the run is saved.")
    elif status and requeue_request(run).exists() and signal.SIGTERM not in received:
        if is_leader:
            _requeue(run, job, "The data can't be reached now.")
    elif status:
        sys.exit(status)


def _start_resuming(path: str, code: list[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "lmkiln", "resume", path, "--launcher", "local"]
    if code:
        command += ["--code", *code]
    threads = machine.thread_share(int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)))
    return subprocess.Popen(command, env=machine.child_environment(threads))


def _stop_in_time(child: subprocess.Popen[bytes], run: RunFolder, job: str, received: list[int]) -> int | None:
    """Lets the run train until only the time to save is left, and then stops it.

    Returns its exit status, or None if it is still saving when the job is about to be killed.
    """
    stop_at = time.monotonic() + (_seconds_left(job) or 0) - _seconds_to_save(run)
    while signal.SIGTERM not in received and time.monotonic() < stop_at:
        status = _wait(child, 1)
        if status is not None:
            return status
    child.terminate()
    left = _seconds_left(job)  # Pre-emption may have moved the end.
    return _wait(child, None if left is None else max(0, left - _SECONDS_TO_REQUEUE))


def _wait(child: subprocess.Popen[bytes], seconds: float | None) -> int | None:
    """Returns the child's exit status, or None if it is still running after that long."""
    with suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    return None


def _seconds_left(job: str) -> int | None:
    """Returns the time until the job's limit, or until the end of the grace that a pre-empted job gets."""
    answer = run_command("squeue", "--noheader", "--jobs", job, "--format=%L").stdout.strip()
    parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer)
    if not parts:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _seconds_to_save(run: RunFolder) -> float:
    """Estimates it from the newest checkpoint. A run with none has taken no step, and has nothing to save."""
    newest = _newest_checkpoint(run)
    size = folder_size(newest) if newest else 0
    return _LEAST_SECONDS_TO_SAVE + size / _BYTES_SAVED_A_SECOND


def _newest_checkpoint(run: RunFolder) -> Path | None:
    return next(iter(Checkpoints(run.checkpoints, Reporter()).paths()), None)


def _was_preempted(job: str) -> bool:
    """Tells whether the job was pre-empted, and not requeued by Slurm. One that its owner cancels stays cancelled."""
    facts = run_command("scontrol", "show", "job", job).stdout
    is_preempted = re.search(r"PreemptTime=\d|JobState=PREEMPTED", facts)
    is_requeued = re.search(r"JobState=(PENDING|REQUEUE)", facts)
    return bool(is_preempted and not is_requeued)


def _requeue(run: RunFolder, job: str, reason: str) -> None:
    """Requeues the job, unless that has been done too often from the same checkpoint."""
    record = run.path / "slurm" / f"{job}-requeues.json"
    reached = []
    with suppress(OSError, ValueError):
        reached = read_json(record)
    newest = _newest_checkpoint(run)
    reached.append([newest.name] if newest else [])
    if reached.count(reached[-1]) > _MOST_REQUEUES_WITHOUT_A_STEP:
        if requeue_request(run).exists():
            raise LmkilnError(f"The data is still out of reach. Once it is back: lmkiln resume {run.path}")
        raise LmkilnError("The job keeps running out of time before it can save a step. Raise --slurm.time.")
    write_json(record, reached)
    print(f"{reason} Requeueing.", flush=True)
    answer = run_command("scontrol", "requeue", job)
    if answer.returncode:
        raise LmkilnError(
            f"Slurm refused to requeue the job: {answer.stderr.strip()}\nTo go on: lmkiln resume {run.path}"
        )
