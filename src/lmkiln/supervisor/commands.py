"""Starting, repeating, resuming and extending a run in its folder."""

import itertools
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.config.commands import ResumeOptions
from lmkiln.config.loader import flag, flatten
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.runs.checkpoints import Checkpoints
from lmkiln.runs.claims import claim
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import DATA_OPTIONS, MODEL_OPTIONS, anchored, is_moved, relocated
from lmkiln.runs.options import check_folder, recorded
from lmkiln.runs.report.page import write_report
from lmkiln.supervisor import slurm
from lmkiln.supervisor.restarts import Launch, supervise
from lmkiln.tasks import AllOptions
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json, remove, remove_if_empty

# These change the weights only by rounding, so a repeated command may change them. Data is compared by content.
_FREE_OPTIONS = (
    "out",
    "dry_run",
    "stall_timeout",
    *("device", "precision", "compile"),
    *("processes", "parallel", "launcher", "slurm", "track", "code"),
    "checkpoint_every",
    "keep_checkpoints",
    *DATA_OPTIONS,
)


def quoted(path: Path | str) -> str:
    return subprocess.list2cmdline([str(path)]) if sys.platform == "win32" else shlex.quote(str(path))


def without_a_run(kind: str, options: TrainOptions, launch: Launch) -> dict[str, Any]:
    """Preparing and a dry run use a scratch folder, and leave only the cache behind."""
    shared = launch.rank_info.notes if launch.rank_info else None
    with tempfile.TemporaryDirectory(prefix="lmkiln-", dir=shared, ignore_cleanup_errors=True) as scratch:
        run = RunFolder(Path(scratch))
        run.mark()
        run.write_options(anchored(options))
        return dict(supervise(kind, run, launch))


def start(options: TrainOptions, launch: Launch) -> dict[str, Any]:
    if submits := options.launcher == "slurm":
        slurm.check_cluster()
    options = anchored(options)
    run = RunFolder(Path(options.out).expanduser() if options.out else new_folder(options.task))
    if submits and (job := _live_job(run, launch)):
        return job
    is_new = not (options.out and run.path.exists())
    _make_folder(run.path)
    with _claimed(run, is_new):
        if run.plan():
            earlier = relocated(run)
            _refuse_changes(earlier, options, run)
            if options.precision != earlier.precision:
                _choose_again(run, "precision")
            if options.compile != earlier.compile:
                _choose_again(run, "compiler")
        elif run.is_lmkilns():
            run.mark()
            run.clear()  # An attempt that ended before it had a plan holds nothing worth keeping.
        with _reported(run, launch), recorded(run, options, Reporter(launch.sink)):
            own_code.remember(run.path, launch.code)
            if not submits or run.is_finished():
                return _go_on(run, launch, check_data=True)
    return {"run": str(run.path), **slurm.submit(run, launch.code)}  # The job needs the claim.


def resume(run: RunFolder, given: ResumeOptions, launch: Launch) -> dict[str, Any]:
    submits = (given.launcher or run.options().launcher) == "slurm" and not launch.rank_info
    if submits:
        slurm.check_cluster()
    if submits and (job := _live_job(run, launch)):
        return job
    with _claimed(run):
        earlier = relocated(run) if run.is_lmkilns() else anchored(run.options())
        changes = given.model_dump(include={"budget", "parallel", "device", "precision"}, exclude_none=True)
        if submits and given.processes:
            changes["processes"] = given.processes
        if given.budget and parse_duration(given.budget) != parse_duration(earlier.budget):
            _refuse_spent_budget(run, given.budget)
        with _reported(run, launch), recorded(run, earlier.model_copy(update=changes), Reporter(launch.sink)):
            if given.precision == "auto":
                _choose_again(run, "precision")
            if not submits or run.is_finished():
                return _go_on(run, launch, check_data=False)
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


def _choose_again(run: RunFolder, choice: str) -> None:
    if plan := run.plan():
        plan.setup.provisional = sorted({*plan.setup.provisional, choice})
        run.write_plan(plan)


def _live_job(run: RunFolder, launch: Launch) -> dict[str, Any] | None:
    if (job := slurm.job_of(run)) and job["is_live"]:
        Reporter(launch.sink).notice(
            f"This run already has a job, so nothing was submitted. To end it: scancel {job['job']}"
        )
        return {"run": str(run.path), **job}
    return None


def _go_on(run: RunFolder, launch: Launch, check_data: bool) -> dict[str, Any]:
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
        where = f"with a checkpoint at step {int(saved[0].name[5:]):,}" if saved else "before training began"
        stop.args = (f"Stopped, {where}. To go on: lmkiln resume {quoted(run.path)}",)
        raise


@contextmanager
def _reported(run: RunFolder, launch: Launch) -> Iterator[None]:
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


def _refuse_changes(earlier: TrainOptions, options: TrainOptions, run: RunFolder) -> None:
    before, now = (flatten(AllOptions, each.model_dump()) for each in (earlier, options))
    if parse_duration(earlier.budget) == parse_duration(options.budget):
        now["budget"] = before["budget"]
    now |= {key: before[key] for key in MODEL_OPTIONS if is_moved(before.get(key), now.get(key))}
    for values in (before, now):  # Code may move, like data.
        values |= {key: own_code.short(values[key]) for key in ("task", "model.arch") if key in values}
    fixed = (
        key for key in {**before, **now} if key not in _FREE_OPTIONS and key.partition(".")[0] not in _FREE_OPTIONS
    )
    changed = [key for key in fixed if before.get(key) != now.get(key)]
    if not changed:
        return
    lines = [f"  {flag(key)}: {before.get(key, 'not given')} then, {now.get(key, 'not given')} now" for key in changed]
    resume_it = f"lmkiln resume {quoted(run.path)}" + (f" --budget {options.budget}" if "budget" in changed else "")
    raise InputError(
        "\n".join([f"{run.path} holds a run with other settings:", *lines])
        + f"\nFor a new run, give another --out. To go on with that one: {resume_it}"
    )


def _refuse_spent_budget(run: RunFolder, budget: str) -> None:
    total = parse_duration(budget)
    checkpoint = next(Checkpoints(run.checkpoints, Reporter()).whole(), None)
    if checkpoint is None and run.summary.exists():
        raise InputError(f"{run.path} has no checkpoint left to extend. Start a new run with --base {run.path}.")
    if checkpoint and total == parse_duration(checkpoint.state.leg.budget):
        return  # This takes back an extension that was killed before it saved a step.
    if checkpoint and (used := checkpoint.state.used(total.unit)) >= total.amount:
        raise InputError(
            f"--budget {budget} is the new total, and this run has already used {used:,.6g} {total.unit}. Give more."
        )
