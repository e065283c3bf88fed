"""What a worker can be asked to do. Torch is imported late: preparing data doesn't need it."""

import errno
import gc
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.foreign_checkpoints import imported
from lmkiln.models.kernels.build import build_meanwhile
from lmkiln.planning.planner import vocabulary_size
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.hub_commits import pinned
from lmkiln.runs.metrics_log import json_safe
from lmkiln.tasks import find_task
from lmkiln.tasks.own_options import refuse_unread_options
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine, own_code
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import InputError, LmkilnError, Stopped, Unreachable
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder, write_json

if TYPE_CHECKING:
    from lmkiln.training.loop import Trainer


def run(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    if job["kind"] in ("devices", "step", "collective"):
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.training import trials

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
        from lmkiln.supervisor import commands, slurm

        # The address has worked before, so this is no mistake of the user's.
        slurm.ask_for_requeue(folder)
        resume = f"lmkiln resume {commands.quoted(folder.path)}"
        raise LmkilnError(f"{error}\nTo go on from the last checkpoint: {resume}") from None


def _work(job: dict[str, Any], folder: RunFolder, reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    rank_info = RankInfo(**job.get("rank_info", {}))
    options = folder.options().model_copy(update={"dry_run": job["kind"] == "dry-run"})
    own_code.allow(job["code"])
    task = (
        _once_prepared(folder, options, rank_info, reporter) if rank_info.rank else _prepare(folder, options, reporter)
    )
    if rank_info.rank == 0 and rank_info.size > 1:
        rank_info.board.post("prepared", True)
    if job["kind"] == "prepare":
        return _finish_preparing(folder, task, reporter)
    reporter.phase("loading libraries", opaque=True)
    _load_libraries(task, job.get("inline", False))
    from lmkiln.devices.selection import gpu_count

    if job.get("counts_gpus") and options.device in ("auto", "cuda") and (gpus := gpu_count()) > 1:
        return {"gpus": gpus}
    return _train(folder, task, job["avoid"], rank_info, reporter, should_stop)


def open_data(folder: RunFolder, options: TrainOptions, reporter: Reporter, *, read_only: bool = False) -> PreparedTask:
    known = folder.identity() if read_only or folder.plan() else None
    spec = find_task(options.task)
    vocabulary = partial(vocabulary_size, options, counts_repay=spec.counts_repay_vocabulary)
    snapshots = pinned(folder, options, reporter, read_only)
    options = asked = options.model_copy(update={option: each.name for option, each in snapshots.items()})
    if options.base:
        folders = {option: each.fetch_settings(reporter) for option, each in snapshots.items()}
        options = options.model_copy(update=folders)
        options = options.model_copy(update={"base": imported(str(options.base), options.tokenizer, reporter)})
    if own_code.is_own(options.task) and not known:  # A run that has begun can always go on.
        refuse_unread_options(spec, options)
    return PreparedTask(spec, Preparation(options, vocabulary, folder.path, known, reporter, read_only), asked)


def _fetch_weights(folder: RunFolder, task: PreparedTask, reporter: Reporter) -> bool:
    """False unless the base model is the Hub's. This comes last, so that a mistake costs no large download."""
    if not (base := pinned(folder, task.asked, reporter, read_only=True).get("base")):
        return False
    try:
        task.recipe.base_shape()
    except InputError as error:
        raise InputError(str(error).replace(str(base.folder), base.repo)) from None
    base.fetch_weights(reporter)
    return True


def _prepare(folder: RunFolder, options: TrainOptions, reporter: Reporter) -> PreparedTask:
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


def _once_prepared(folder: RunFolder, options: TrainOptions, rank_info: RankInfo, reporter: Reporter) -> PreparedTask:
    """With a cache of its own, a node makes the same data again, once, with rank 0's tokenizer."""
    reporter.phase("waiting for rank 0 to prepare the data")
    while not rank_info.board.read("prepared"):
        time.sleep(0.05)
    return open_data(folder, options, reporter, read_only=True)


def _once_prepared_everywhere(rank_info: RankInfo, reporter: Reporter) -> None:
    """A node with a cache of its own may still be downloading, and rank 0's clock must not run meanwhile."""
    rank_info.board.post(f"downloaded-{rank_info.rank}", True)
    if rank_info.rank == 0:
        reporter.phase("waiting for every rank to have the base model")
        while not all(rank_info.board.read(f"downloaded-{rank}") for rank in range(rank_info.size)):
            time.sleep(0.05)


def _finish_preparing(folder: RunFolder, task: PreparedTask, reporter: Reporter) -> dict[str, Any]:
    data = task.data
    if task.options.base:
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.models.builder import quiet_transformers

        with quiet_transformers():
            _fetch_weights(folder, task, reporter)
            reporter.phase("checking the base model", opaque=True)
            task.recipe.model(task.recipe.base_shape())
    return {"vocab_size": data.tokenizer.size, "tokens": data.tokens, "ledger": data.account()}


def _load_libraries(task: PreparedTask, in_callers_process: bool) -> None:
    options = task.options
    budget = parse_duration(options.budget)
    if budget.is_time and budget.amount >= 30 and options.compile is None:
        build_meanwhile()
    if not in_callers_process:
        gc.disable()  # Collecting while millions of objects are imported costs a second or more.
    import lmkiln.training.startup  # noqa: F401
    from lmkiln.training.device_check import import_model

    import_model(task.recipe.trial_model())

    if not in_callers_process:
        gc.freeze()
        gc.enable()
        machine.keep_freed_memory()


def _train(
    folder: RunFolder,
    task: PreparedTask,
    avoid: list[str],
    rank_info: RankInfo,
    reporter: Reporter,
    should_stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """The summary, or None if stopped."""
    from lmkiln.devices.idle_threads import spinning_only_when_alone
    from lmkiln.distributed.group import Group
    from lmkiln.models.builder import quiet_transformers
    from lmkiln.training.startup import Startup

    with quiet_transformers():
        if _fetch_weights(folder, task, reporter) and rank_info.size > 1:  # Before the clock starts.
            _once_prepared_everywhere(rank_info, reporter)
    options, group = task.options, Group(rank_info)
    with quiet_transformers(), spinning_only_when_alone(machine.thread_count()):
        trainer = Startup(folder, options, task, avoid, reporter, AwakeClock(), group).trainer()
        trainer.should_stop = should_stop
        with closing(trainer.writer):
            trainer.begin()
            if options.dry_run:
                row = json_safe(trainer.step())
                result: dict[str, Any] | None = {
                    "plan": trainer.plan.model_dump(),
                    **row,
                    "ledger": task.batches.ledger(trainer.plan),
                }
            else:
                result = _summary(trainer, task) if trainer.train() else None
    if result and group.is_leader and not options.dry_run:
        write_json(folder.summary, result)
    group.barrier()  # A rank that ended early would look like one that had failed.
    return result


def _summary(trainer: "Trainer", task: PreparedTask) -> dict[str, Any]:
    scores, state = trainer.finish(), trainer.state
    return {
        "task": trainer.plan.task,
        "budget": task.options.budget,
        "steps": state.step,
        "tokens": state.tokens,
        "train_seconds": round(state.seconds, 3),
        "loss": state.loss,
        **json_safe(scores),
        **task.recipe.results(),
        "parameters": trainer.plan.model.parameters,
        "skipped_steps": state.guard.skipped,
        "rollbacks": state.guard.rollbacks,
        "sample": trainer.sample(),
        "ledger": task.batches.ledger(trainer.plan),
    }
