"""What a worker can be asked to do. Torch is imported late: preparing data doesn't need it."""

import errno
import gc
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln import machine, own_code
from lmkiln.clock import AwakeClock
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.preparation import Preparation
from lmkiln.data.tokenizer_training import Role
from lmkiln.errors import InputError, LmkilnError, Stopped, Unreachable
from lmkiln.events import Reporter
from lmkiln.files import cache_folder, write_json
from lmkiln.models.importing import imported
from lmkiln.models.kernels.build import build_meanwhile
from lmkiln.run_folder import RunFolder
from lmkiln.runtime.pinning import pinned
from lmkiln.seat import Seat
from lmkiln.tasks import Task, task_class
from lmkiln.tasks.own_options import refuse_unread_options
from lmkiln.training.metrics_log import json_safe
from lmkiln.training.planning import vocabulary_size

if TYPE_CHECKING:
    from lmkiln.training.loop import Trainer


def run(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    if job["kind"] in ("devices", "step", "collective"):
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.runtime import trials

        return trials.run(job, reporter)
    folder = RunFolder(Path(job["run"]))
    reporter.should_stop = should_stop
    try:
        return _work(job, folder, reporter, should_stop)
    except Stopped:  # While waiting for a server. The loop has saved.
        return None
    except Unreachable as error:
        if job["kind"] != "train" or not folder.plan():
            raise
        from lmkiln.runtime import runs, slurm

        # The address has worked before, so this is no mistake of the user's.
        slurm.ask_for_requeue(folder)
        resume = f"lmkiln resume {runs.quoted(folder.path)}"
        raise LmkilnError(f"{error}\nTo go on from the last checkpoint: {resume}") from None


def _work(job: dict[str, Any], folder: RunFolder, reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    seat = Seat(**job.get("seat", {}))
    options = folder.options().model_copy(update={"dry_run": job["kind"] == "dry-run"})
    own_code.allow(job["code"])
    task = _once_prepared(folder, options, seat, reporter) if seat.rank else _prepare(folder, options, reporter)
    if seat.rank == 0 and seat.size > 1:
        seat.board.post("prepared", True)
    if job["kind"] == "prepare":
        return _finish_preparing(folder, task, reporter)
    reporter.phase("loading libraries", opaque=True)
    _load_libraries(options, task.role, job.get("inline", False))
    from lmkiln.devices.selection import gpu_count

    if job.get("counts_gpus") and options.device in ("auto", "cuda") and (gpus := gpu_count()) > 1:
        return {"gpus": gpus}
    return _train(folder, task, job["avoid"], seat, reporter, should_stop)


def open_data(folder: RunFolder, options: TrainOptions, reporter: Reporter, *, read_only: bool = False) -> Task:
    known = folder.identity() if read_only or folder.plan() else None
    vocabulary = partial(vocabulary_size, options)
    snapshots = pinned(folder, options, reporter, read_only)
    options = asked = options.model_copy(update={option: each.name for option, each in snapshots.items()})
    if options.base:
        folders = {option: each.fetch_settings(reporter) for option, each in snapshots.items()}
        options = options.model_copy(update=folders)
        options = options.model_copy(update={"base": imported(str(options.base), options.tokenizer, reporter)})
    kind = task_class(options.task)
    if own_code.is_own(options.task) and not known:  # A run that has begun can always go on.
        refuse_unread_options(kind, options)
    task = kind(Preparation(options, vocabulary, folder.path, known, reporter, read_only))
    task.asked = asked
    return task


def _fetch_weights(folder: RunFolder, task: Task, reporter: Reporter) -> bool:
    """False unless the base model is the Hub's. This comes last, so that a mistake costs no large download."""
    if not (base := pinned(folder, task.asked, reporter, read_only=True).get("base")):
        return False
    try:
        task.base_shape()
    except InputError as error:
        raise InputError(str(error).replace(str(base.folder), base.repo)) from None
    base.fetch_weights(reporter)
    return True


def _prepare(folder: RunFolder, options: TrainOptions, reporter: Reporter) -> Task:
    try:
        task = open_data(folder, options, reporter)
        if not folder.plan():
            write_json(folder.data_identity, task.data.basis.identity.model_dump())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise LmkilnError(
            f"Can't store the prepared data: {error}.\nFree some space, or set LMKILN_CACHE (now {cache_folder()}) "
            "to another disk, or use --data.stream. What was finished is kept."
        ) from error
    reporter.say(task.data.describe())
    return task


def _once_prepared(folder: RunFolder, options: TrainOptions, seat: Seat, reporter: Reporter) -> Task:
    """With a cache of its own, a node makes the same data again, once, with rank 0's tokenizer."""
    reporter.phase("waiting for rank 0 to prepare the data")
    while not seat.board.read("prepared"):
        time.sleep(0.05)
    return open_data(folder, options, reporter, read_only=True)


def _once_prepared_everywhere(seat: Seat, reporter: Reporter) -> None:
    """A node with a cache of its own may still be downloading, and rank 0's clock must not run meanwhile."""
    seat.board.post(f"downloaded-{seat.rank}", True)
    if seat.rank == 0:
        reporter.phase("waiting for every rank to have the base model")
        while not all(seat.board.read(f"downloaded-{rank}") for rank in range(seat.size)):
            time.sleep(0.05)


def _finish_preparing(folder: RunFolder, task: Task, reporter: Reporter) -> dict[str, Any]:
    data = task.data
    if task.options.base:
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.models.building import quiet_transformers

        with quiet_transformers():
            _fetch_weights(folder, task, reporter)
            reporter.phase("checking the base model", opaque=True)
            task.model(task.base_shape())
    return {"vocab_size": data.tokenizer.size, "tokens": data.tokens, "ledger": data.account()}


def _load_libraries(options: TrainOptions, role: Role, in_callers_process: bool) -> None:
    budget = parse_duration(options.budget)
    if budget.is_time and budget.amount >= 30 and options.compile is None:
        build_meanwhile()
    if not in_callers_process:
        gc.disable()  # Collecting while millions of objects are imported costs a second or more.
    import lmkiln.training.startup  # noqa: F401
    from lmkiln.training.checking import import_model

    import_model(role)

    if not in_callers_process:
        gc.freeze()
        gc.enable()
        machine.keep_freed_memory()


def _train(
    folder: RunFolder, task: Task, avoid: list[str], seat: Seat, reporter: Reporter, should_stop: Callable[[], bool]
) -> dict[str, Any] | None:
    """The summary, or None if stopped."""
    from lmkiln.devices.group import Group
    from lmkiln.devices.spinning import spinning_only_when_alone
    from lmkiln.models.building import quiet_transformers
    from lmkiln.training.startup import Startup

    with quiet_transformers():
        if _fetch_weights(folder, task, reporter) and seat.size > 1:  # Before the clock starts.
            _once_prepared_everywhere(seat, reporter)
    options, group = task.options, Group(seat)
    with quiet_transformers(), spinning_only_when_alone(machine.thread_count()):
        trainer = Startup(folder, options, task, avoid, reporter, AwakeClock(), group).trainer()
        trainer.should_stop = should_stop
        with closing(trainer.keeper):
            trainer.begin()
            if options.dry_run:
                row = json_safe(trainer.step())
                result: dict[str, Any] | None = {
                    "plan": trainer.plan.model_dump(),
                    **row,
                    "ledger": task.account(trainer.plan),
                }
            else:
                result = _summary(trainer, task) if trainer.train() else None
    if result and group.is_leader and not options.dry_run:
        write_json(folder.summary, result)
    group.barrier()  # A rank that ended early would look like one that had failed.
    return result


def _summary(trainer: "Trainer", task: Task) -> dict[str, Any]:
    scores, state = trainer.finish(), trainer.state
    return {
        "task": trainer.plan.task,
        "budget": task.options.budget,
        "steps": state.step,
        "tokens": state.tokens,
        "train_seconds": round(state.seconds, 3),
        "loss": state.loss,
        **json_safe(scores),
        **task.results(),
        "parameters": trainer.plan.model.parameters,
        "skipped_steps": state.guard.skipped,
        "rollbacks": state.guard.rollbacks,
        "sample": trainer.sample(),
        "ledger": task.account(trainer.plan),
    }
