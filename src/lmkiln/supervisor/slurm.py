"""Submits a run to Slurm through submitit. The job resumes the run, and requeues itself until the budget is spent."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.runs.checkpoints import Checkpoints
from lmkiln.runs.folder import RunFolder
from lmkiln.util import machine
from lmkiln.util.errors import InputError, LmkilnError, import_extra
from lmkiln.util.events import Reporter
from lmkiln.util.files import folder_size, read_json, remove, write_json

_SECONDS_OF_WARNING = 1800  # The job works on after the warning, until only the time to save is left.
_LEAST_SECONDS_TO_SAVE = 120
_BYTES_SAVED_A_SECOND = 100e6  # On a slow shared disk, with the checksums and the model folder.
_SECONDS_TO_REQUEUE = 15
_CORES_FOR_A_GPU = 4  # For the step, building batches, tokenizing and NCCL. Many clusters would give one.
_MINUTES_TO_START = 30  # Beside the budget, for preparing the data.
_MOST_REQUEUES_WITHOUT_A_STEP = 5
# A line break would end an #SBATCH line, and % and \ make a log's name a pattern. No quoting protects them.
_NOT_TEXT_TO_SLURM = re.compile(r"[%\\\x00-\x1f\x7f-\x9f]")


def _executor(run: Path, options: TrainOptions) -> Any:
    submitit, wanted, budget = (
        import_extra("submitit", "slurm", "--launcher slurm"),
        options.slurm,
        parse_duration(options.budget),
    )

    class Executor(submitit.SlurmExecutor):  # type: ignore[name-defined, misc]
        @classmethod
        def affinity(cls) -> int:
            return 1  # A script can be shown where there is no Slurm.

    seconds = parse_duration(wanted.time).amount if wanted.time else None
    minutes = (
        math.ceil(seconds / 60)
        if seconds
        else math.ceil(budget.amount / 60) + _MINUTES_TO_START
        if budget.is_time
        else 1440
    )
    tasks = options.processes or wanted.gpus or 1
    cores = wanted.cpus or (max(1, _CORES_FOR_A_GPU * wanted.gpus // tasks) if wanted.gpus else None)
    # The ranks end themselves, after naming the cause. Some versions of srun don't inherit the job's cores.
    srun_arguments = ["--kill-on-bad-exit=0", *([f"--cpus-per-task={cores}"] if cores else [])]
    executor = Executor(_script_folder(run))
    settings = {
        "job_name": "lmkiln",
        "time": minutes,
        "signal_delay_s": min(_SECONDS_OF_WARNING, 15 * minutes),
        "nodes": wanted.nodes,
        "ntasks_per_node": tasks,
        "gpus_per_node": wanted.gpus or None,
        "cpus_per_task": cores,
        "partition": wanted.partition,
        "constraint": wanted.constraint,
        "account": wanted.account,
        "mem": wanted.memory,
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True},
        "srun_args": srun_arguments,
    }
    executor.update_parameters(**{name: value for name, value in settings.items() if value is not None})
    return executor


def _script_folder(run: Path) -> Path:
    """The one value in the script that is free text. submitit quotes it, and other values are single words."""
    folder = run.expanduser().absolute()
    if found := _NOT_TEXT_TO_SLURM.search(folder.as_posix()):
        raise InputError(
            f"The run's folder {str(folder)!r} has {found[0]!r} in its path, which Slurm would not take as text. "
            "Give another --out, or move the run."
        )
    return folder / "slurm"


def batch_script(run: Path, options: TrainOptions) -> str:
    executor = _executor(run, options)
    return str(executor._make_submission_file_text(executor._submitit_command_str, ""))


def check_cluster() -> None:
    if not shutil.which("sbatch"):
        raise InputError("--launcher slurm needs sbatch, which is not on this machine. Run it on a login node.")


def submit(run: RunFolder, code: list[str]) -> dict[str, Any]:
    try:
        job = _executor(run.path, run.options()).submit(resume_in_job, str(run.path.absolute()), code)
    except RuntimeError as error:
        raise InputError(f"Slurm refused the job: {str(error).strip()}\nCheck the --slurm options.") from None
    write_json(run.path / "slurm" / "job.json", job.job_id)
    return job_of(run) or {}


def job_of(run: RunFolder) -> dict[str, Any] | None:
    """The last job's id, state and log. squeue is asked, since many clusters keep no accounts."""
    if not (record := run.path / "slurm" / "job.json").exists():
        return None
    job = str(int(read_json(record)))
    answer = _ask("squeue", "--noheader", "--states=all", "--jobs", job, "--format=%T %j")
    state, _, name = (answer.stdout.strip() or "ENDED lmkiln").partition(" ")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        state = "UNKNOWN"
    state = state if name == "lmkiln" else "ENDED"  # Slurm gives its ids out again.
    is_live = state in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED") or state.startswith("REQUEUE")
    return {
        "job": job,
        "job_state": state.lower(),
        "is_live": is_live,
        "log": str(run.path / "slurm" / f"{job}_0_log.out"),
    }


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def resume_in_job(path: str, code: list[str]) -> None:
    """What each task of the job runs. Slurm sends SIGUSR2 before the time limit, and SIGTERM to cancel or pre-empt."""
    run, job = RunFolder(Path(path)), os.environ["SLURM_JOB_ID"]
    is_leader = os.environ.get("SLURM_PROCID", "0") == "0"
    if is_leader:
        remove(_requeue_request(run))
    command = [
        sys.executable,
        "-P",
        "-m",
        "lmkiln",
        "resume",
        path,
        "--launcher",
        "local",
        *(["--code", *code] if code else []),
    ]
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # It may reach every process, and the children inherit this.
    child = subprocess.Popen(
        command, env=machine.child_environment(machine.thread_share(int(os.environ.get("SLURM_NTASKS_PER_NODE", 1))))
    )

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
    elif status and _requeue_request(run).exists() and signal.SIGTERM not in received:
        if is_leader:
            _requeue(run, job, "The data can't be reached now.")
    elif status:
        sys.exit(status)


def _stop_in_time(child: subprocess.Popen[bytes], run: RunFolder, job: str, received: list[int]) -> int | None:
    """The run's exit status, or None if it is still saving when the job is about to be killed."""
    stop_at = time.monotonic() + (_seconds_left(job) or 0) - _seconds_to_save(run)
    while signal.SIGTERM not in received and time.monotonic() < stop_at:
        if (status := _wait(child, 1)) is not None:
            return status
    child.terminate()
    left = _seconds_left(job)  # Pre-emption may have moved the end.
    return _wait(child, None if left is None else max(0, left - _SECONDS_TO_REQUEUE))


def _wait(child: subprocess.Popen[bytes], seconds: float | None) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    return None


def _seconds_left(job: str) -> int | None:
    """Until the time limit, or the end of the grace that a pre-empted job gets."""
    answer = _ask("squeue", "--noheader", "--jobs", job, "--format=%L").stdout.strip()
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _seconds_to_save(run: RunFolder) -> float:
    """A run writes a checkpoint before its first step, and until then it has nothing to save."""
    size = sum(map(folder_size, Checkpoints(run.checkpoints, Reporter()).paths()[:1]))
    return _LEAST_SECONDS_TO_SAVE + size / _BYTES_SAVED_A_SECOND


def ask_for_requeue(run: RunFolder) -> None:
    """For a worker that fails for a passing reason. It does nothing for a run that was never submitted."""
    with suppress(OSError):
        _requeue_request(run).touch()


def _requeue_request(run: RunFolder) -> Path:
    return run.path / "slurm" / "try-again"


def _was_preempted(job: str) -> bool:
    """And not requeued by Slurm itself. A job that its owner cancels stays cancelled."""
    facts = _ask("scontrol", "show", "job", job).stdout
    return bool(re.search(r"PreemptTime=\d|JobState=PREEMPTED", facts)) and not re.search(
        r"JobState=(PENDING|REQUEUE)", facts
    )


def _requeue(run: RunFolder, job: str, reason: str) -> None:
    record, reached = run.path / "slurm" / f"{job}-requeues.json", []
    with suppress(OSError, ValueError):
        reached = read_json(record)
    reached.append([path.name for path in Checkpoints(run.checkpoints, Reporter()).paths()[:1]])
    if reached.count(reached[-1]) > _MOST_REQUEUES_WITHOUT_A_STEP:
        if _requeue_request(run).exists():
            raise LmkilnError(f"The data is still out of reach. Once it is back: lmkiln resume {run.path}")
        raise LmkilnError("The job keeps running out of time before it can save a step. Raise --slurm.time.")
    write_json(record, reached)
    print(f"{reason} Requeueing.", flush=True)
    if (answer := _ask("scontrol", "requeue", job)).returncode:
        raise LmkilnError(
            f"Slurm refused to requeue the job: {answer.stderr.strip()}\nTo go on: lmkiln resume {run.path}"
        )
