"""Submits a run to Slurm through submitit, and asks after its job. What the job does is in runtime/slurm.py."""

import math
import pkgutil
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.runs.folder import RunFolder
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.files import read_json, write_json

# A job holds its function's module and name until it runs, so this path can never change.
_JOB_FUNCTION = "lmkiln.runtime.slurm:resume_in_job"
_SECONDS_OF_WARNING = 1800  # The job works on after the warning, until only the time to save is left.
_CORES_FOR_A_GPU = 4  # An estimate, for the step, building batches, tokenizing and NCCL. Many clusters would give one.
_MINUTES_TO_START = 30  # An allowance beside the budget, for preparing the data.
_DEFAULT_MINUTES = 24 * 60
_LIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED")
# A line break would end an #SBATCH line, and % and \ make a log's name a pattern. No quoting protects them.
_NOT_TEXT_TO_SLURM = re.compile(r"[%\\\x00-\x1f\x7f-\x9f]")


def _executor(run: Path, options: TrainOptions) -> Any:
    """Returns a submitit executor with the job's settings."""
    submitit = import_extra("submitit", "slurm", "--launcher slurm")

    class Executor(submitit.SlurmExecutor):  # type: ignore[name-defined, misc]
        @classmethod
        def affinity(cls) -> int:
            return 1  # A script can be shown where there is no Slurm.

    wanted = options.slurm
    minutes = _time_limit_in_minutes(options)
    tasks = options.processes or wanted.gpus or 1
    cores = wanted.cpus
    if not cores and wanted.gpus:
        cores = max(1, _CORES_FOR_A_GPU * wanted.gpus // tasks)
    srun_arguments = ["--kill-on-bad-exit=0"]  # The ranks end themselves, after naming the cause.
    if cores:  # Some versions of srun don't inherit the job's cores.
        srun_arguments.append(f"--cpus-per-task={cores}")
    executor = Executor(_script_folder(run))
    settings = {
        "job_name": "lmkiln",
        "time": minutes,
        "signal_delay_s": min(_SECONDS_OF_WARNING, 60 * minutes // 4),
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


def _time_limit_in_minutes(options: TrainOptions) -> int:
    seconds = parse_duration(options.slurm.time).amount if options.slurm.time else None
    if seconds:
        return math.ceil(seconds / 60)
    budget = parse_duration(options.budget)
    if budget.is_time:
        return math.ceil(budget.amount / 60) + _MINUTES_TO_START
    return _DEFAULT_MINUTES


def _script_folder(run: Path) -> Path:
    """Returns the folder for the job's files, once it is known to be safe in the script.

    It is the one value there that is free text. submitit quotes it, and the other values are single words.
    """
    folder = run.expanduser().absolute()
    if found := _NOT_TEXT_TO_SLURM.search(folder.as_posix()):
        raise InputError(
            f"The run's folder {str(folder)!r} has {found[0]!r} in its path, which Slurm would not take as text. "
            "Give another --out, or move the run."
        )
    return folder / "slurm"


def batch_script(run: Path, options: TrainOptions) -> str:
    """Returns the script that would be submitted. submitit has no public way to make it without submitting it."""
    executor = _executor(run, options)
    return str(executor._make_submission_file_text(executor._submitit_command_str, ""))


def check_cluster() -> None:
    """Raises an error unless jobs can be submitted from this machine."""
    if not shutil.which("sbatch"):
        raise InputError("--launcher slurm needs sbatch, which is not on this machine. Run it on a login node.")


def submit(run: RunFolder, code: list[str]) -> dict[str, Any]:
    """Submits a job that resumes the run, and returns its id, state and log."""
    function = pkgutil.resolve_name(_JOB_FUNCTION)
    try:
        job = _executor(run.path, run.options()).submit(function, str(run.path.absolute()), code)
    except RuntimeError as error:
        raise InputError(f"Slurm refused the job: {str(error).strip()}\nCheck the --slurm options.") from None
    write_json(run.path / "slurm" / "job.json", job.job_id)
    return job_of(run) or {}


def job_of(run: RunFolder) -> dict[str, Any] | None:
    """Returns the last job's id, state and log. It asks squeue, since many clusters keep no accounts for sacct."""
    record = run.path / "slurm" / "job.json"
    if not record.exists():
        return None
    job = str(int(read_json(record)))
    answer = run_command("squeue", "--noheader", "--states=all", "--jobs", job, "--format=%T %j")
    state, _, name = (answer.stdout.strip() or "ENDED lmkiln").partition(" ")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        state = "UNKNOWN"
    if name != "lmkiln":  # Slurm gives its ids out again.
        state = "ENDED"
    is_live = state in _LIVE_STATES or state.startswith("REQUEUE")
    return {
        "job": job,
        "job_state": state.lower(),
        "is_live": is_live,
        "log": str(run.path / "slurm" / f"{job}_0_log.out"),
    }


def run_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Runs one of Slurm's commands. One that is missing or hangs counts as having failed."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def ask_for_requeue(run: RunFolder) -> None:
    """Asks the job to requeue itself after a failure that may pass. For a run with no job, it does nothing."""
    with suppress(OSError):
        requeue_request(run).touch()


def requeue_request(run: RunFolder) -> Path:
    """Returns the file by which a worker asks for that."""
    return run.path / "slurm" / "try-again"
