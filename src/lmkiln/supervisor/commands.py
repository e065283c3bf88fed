"""Starts, repeats, resumes and extends a run in its folder."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.config.commands import ResumeOptions
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.runs.checkpoints import Checkpoints, step_of
from lmkiln.runs.claims import claim
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import anchored, reading_from_run, relocated
from lmkiln.runs.options import check_folder, recording_options
from lmkiln.runs.report.page import write_report
from lmkiln.supervisor import slurm
from lmkiln.supervisor.changed_options import refuse_changes, refuse_spent_budget
from lmkiln.supervisor.restarts import Launch, supervise
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json, remove, remove_if_empty
from lmkiln.util.quoting import quoted


def run_in_scratch_folder(kind: str, options: TrainOptions, launch: Launch) -> dict[str, Any]:
    """Runs a "prepare" or "dry-run" job, which leaves only the cache behind."""
    shared = launch.rank_info.notes if launch.rank_info else None
    with tempfile.TemporaryDirectory(prefix="lmkiln-", dir=shared, ignore_cleanup_errors=True) as scratch:
        run = RunFolder(Path(scratch))
        run.mark()
        run.write_options(anchored(options))
        return dict(supervise(kind, run, launch))


def start(options: TrainOptions, given: Sequence[Path], launch: Launch) -> dict[str, Any]:
    """Starts a run, or goes on with the same one in its folder. Returns the summary, or with Slurm the job's state.

    `given` are the temporary files that hold data from memory.
    """
    submits = options.launcher == "slurm"
    if submits:
        slurm.check_cluster()
    options = anchored(options)
    run = RunFolder(Path(options.out).expanduser() if options.out else new_folder(options.task))
    options = reading_from_run(options, given, run)
    if submits and (job := _live_job(run, launch)):
        return job
    is_new = not (options.out and run.path.exists())
    _make_folder(run.path)
    with _claimed(run, is_new):
        if run.plan():
            earlier = relocated(run)
            refuse_changes(earlier, options, run)
            if options.precision != earlier.precision:
                _mark_provisional(run, "precision")
            if options.compile != earlier.compile:
                _mark_provisional(run, "compiler")
        elif run.is_lmkilns():
            run.mark()
            run.clear()  # An attempt that ended before it had a plan holds nothing worth keeping.
        with _writing_report(run, launch), recording_options(run, options, Reporter(launch.sink), given):
            own_code.remember(run.path, launch.code)
            if not submits or run.is_finished():
                return _train_unless_finished(run, launch, check_data=True)
    return {"run": str(run.path), **slurm.submit(run, launch.code)}  # The job needs the claim.


def resume(run: RunFolder, given: ResumeOptions, launch: Launch) -> dict[str, Any]:
    """Goes on with a run, with the given changes. Returns the summary, or with Slurm the job's state."""
    submits = (given.launcher or run.options().launcher) == "slurm" and not launch.rank_info
    if submits:
        slurm.check_cluster()
        if job := _live_job(run, launch):
            return job
    with _claimed(run):
        earlier = relocated(run) if run.is_lmkilns() else anchored(run.options())
        changes = given.model_dump(include={"budget", "parallel", "device", "precision"}, exclude_none=True)
        if submits and given.processes:
            changes["processes"] = given.processes
        if given.budget and parse_duration(given.budget) != parse_duration(earlier.budget):
            refuse_spent_budget(run, given.budget)
        options = earlier.model_copy(update=changes)
        with _writing_report(run, launch), recording_options(run, options, Reporter(launch.sink)):
            if given.precision == "auto":
                _mark_provisional(run, "precision")
            if not submits or run.is_finished():
                return _train_unless_finished(run, launch, check_data=False)
    return {"run": str(run.path), **slurm.submit(run, launch.code)}


@contextmanager
def _claimed(run: RunFolder, is_new: bool = False) -> Iterator[None]:
    """Holds the folder for this command. If no run comes of that, nothing is left of it."""
    check_folder(run)
    is_held = False
    try:
        with claim(run.path):
            is_held = True
            yield
    finally:
        if is_held and not run.is_lmkilns():
            remove(run.path / ".lock")
            if is_new:
                remove_if_empty(run.path)


def _mark_provisional(run: RunFolder, choice: str) -> None:
    """Makes the next worker choose the precision or the compiler afresh, instead of reusing the plan's."""
    if plan := run.plan():
        plan.setup.provisional = sorted({*plan.setup.provisional, choice})
        run.write_plan(plan)


def _live_job(run: RunFolder, launch: Launch) -> dict[str, Any] | None:
    """Returns the run's Slurm job, with a notice, if one is queued or running."""
    if (job := slurm.job_of(run)) and job["is_live"]:
        Reporter(launch.sink).notice(
            f"This run already has a job, so nothing was submitted. To end it: scancel {job['job']}"
        )
        return {"run": str(run.path), **job}
    return None


def _train_unless_finished(run: RunFolder, launch: Launch, check_data: bool) -> dict[str, Any]:
    """Returns the summary. With `check_data`, even a finished run is refused if its data has changed."""
    reporter = Reporter(launch.sink)
    if run.is_finished():
        if check_data:
            supervise("prepare", run, launch)
        extend = f"lmkiln resume {quoted(run.path)} --budget NEW-TOTAL"
        reporter.say(f"This run has already finished. To train it further: {extend}")
        return {"run": str(run.path), **read_json(run.summary)}
    try:
        return {"run": str(run.path), **supervise("train", run, launch)}
    except Stopped as stop:
        saved = Checkpoints(run.checkpoints, Reporter()).paths()
        where = f"with a checkpoint at step {step_of(saved[0]):,}" if saved else "before training began"
        stop.args = (f"Stopped, {where}. To go on: lmkiln resume {quoted(run.path)}",)
        raise


@contextmanager
def _writing_report(run: RunFolder, launch: Launch) -> Iterator[None]:
    """Writes the run's report, however the block ends."""
    try:
        yield
    finally:
        try:
            if run.metrics.exists():
                write_report([run], run.report)
        except (OSError, LmkilnError) as error:
            Reporter(launch.sink).notice(f"The report could not be written: {error}")


def new_folder(task: str) -> Path:
    """Makes a folder under runs/, named by the task and the time, that no other command has taken."""
    stem = f"{task.rpartition(':')[2].lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            _make_folder(path.parent)
            path.mkdir()
            return path
    raise AssertionError


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make the run folder {path}: {error.strerror}. Give another --out.") from None
