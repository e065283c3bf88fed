"""Submits a run to Slurm through submitit. The job resumes the run, and requeues itself until the budget is spent."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln import machine
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.errors import InputError, LmkilnError, import_extra
from lmkiln.events import Reporter
from lmkiln.files import read_json, write_json
from lmkiln.run_folder import RunFolder
from lmkiln.training.checkpoints import Checkpoints

_SECONDS_TO_SAVE = 120
_MINUTES_TO_START = 30  # Beside the budget, for preparing the data.
_MOST_REQUEUES_WITHOUT_A_STEP = 5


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
    executor = Executor(run.absolute() / "slurm")
    settings = {
        "job_name": "lmkiln",
        "time": minutes,
        "signal_delay_s": min(_SECONDS_TO_SAVE, 15 * minutes),
        "nodes": wanted.nodes,
        "ntasks_per_node": options.processes or wanted.gpus or 1,
        "gpus_per_node": wanted.gpus or None,
        "cpus_per_task": wanted.cpus,
        "partition": wanted.partition,
        "constraint": wanted.constraint,
        "account": wanted.account,
        "mem": wanted.memory,
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True},
        "srun_args": ["--kill-on-bad-exit=0"],  # The ranks end themselves, after naming the cause.
    }
    executor.update_parameters(**{name: value for name, value in settings.items() if value is not None})
    return executor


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
    received: list[int] = []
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

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        child.terminate()

    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, stop)
    status, job = child.wait(), os.environ["SLURM_JOB_ID"]
    if status not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        sys.exit(status)
    if status and os.environ.get("SLURM_PROCID", "0") == "0" and (signal.SIGUSR2 in received or _was_preempted(job)):
        _requeue(RunFolder(Path(path)), job)


def _was_preempted(job: str) -> bool:
    """And not requeued by Slurm itself. A job that its owner cancels stays cancelled."""
    facts = _ask("scontrol", "show", "job", job).stdout
    return bool(re.search(r"PreemptTime=\d|JobState=PREEMPTED", facts)) and not re.search(
        r"JobState=(PENDING|REQUEUE)", facts
    )


def _requeue(run: RunFolder, job: str) -> None:
    record, reached = run.path / "slurm" / f"{job}-requeues.json", []
    with suppress(OSError, ValueError):
        reached = read_json(record)
    reached.append([path.name for path in Checkpoints(run.checkpoints, Reporter()).paths()[:1]])
    if reached.count(reached[-1]) > _MOST_REQUEUES_WITHOUT_A_STEP:
        raise LmkilnError("The job keeps running out of time before it can take a step. Raise --slurm.time.")
    write_json(record, reached)
    print("The job is out of time or pre-empted, and the run is saved. Requeueing.", flush=True)
    if (answer := _ask("scontrol", "requeue", job)).returncode:
        raise LmkilnError(
            f"Slurm refused to requeue the job: {answer.stderr.strip()}\nTo go on: lmkiln resume {run.path}"
        )
