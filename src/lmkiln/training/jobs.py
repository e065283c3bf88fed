"""What a worker can be asked to do. Torch is imported late: preparing data doesn't need it."""

import errno
import gc
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.distributed.ranks import RankInfo
from lmkiln.hub.names import ADAPTER_SETTINGS
from lmkiln.models.foreign_checkpoints import imported
from lmkiln.models.kernels.build import build_in_background
from lmkiln.planning.vocabulary import vocabulary_size
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.hub_commits import pinned
from lmkiln.tasks import find_task
from lmkiln.tasks.own_options import refuse_unread_options
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine, own_code
from lmkiln.util.errors import InputError, LmkilnError, Stopped, import_extra
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder, write_json

_KERNELS_AHEAD_FROM_SECONDS = 15  # A time budget this long is likely to use the fused kernels.


def run(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    """Does a job, and returns its result. That is None if it was stopped."""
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


def _work(job: dict[str, Any], folder: RunFolder, reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    """Prepares the data, and then trains on it unless the job is only to prepare."""
    rank_info = RankInfo(**job.get("rank_info", {}))
    options = folder.options().model_copy(update={"dry_run": job["kind"] == "dry-run"})
    own_code.allow(job["code"])
    if rank_info.rank == 0:
        task = _prepare(folder, options, reporter)
        if rank_info.size > 1:
            rank_info.shared_notes.post("prepared", True)
    else:
        task = _open_once_prepared(folder, options, rank_info, reporter)
    if job["kind"] == "prepare":
        return _finish_preparing(folder, task, reporter)

    reporter.phase("loading libraries", opaque=True)
    _load_libraries(task, job.get("inline", False))
    from lmkiln.devices.selection import gpu_count
    from lmkiln.models.builder import quiet_transformers
    from lmkiln.training.train_job import train

    if options.plan_for:
        return _plan_for(options.plan_for, task, reporter)
    if job.get("counts_gpus") and options.device in ("auto", "cuda") and gpu_count() > 1:
        return {"gpus": gpu_count()}  # The supervisor then starts a rank for each.
    with quiet_transformers():
        is_from_the_hub = _fetch_weights(folder, task, reporter)
    if is_from_the_hub and rank_info.size > 1:
        _wait_for_downloads(rank_info, reporter)
    return train(folder, task, job["avoid"], rank_info, reporter, should_stop)


def open_data(folder: RunFolder, options: TrainOptions, reporter: Reporter, *, read_only: bool = False) -> PreparedTask:
    """Returns the run's task with its data, which is prepared unless the cache has it."""
    known = folder.identity() if read_only or folder.plan() else None
    spec = find_task(options.task)
    vocabulary = partial(vocabulary_size, options, counted_size=spec.counted_vocabulary)
    snapshots = pinned(folder, options, reporter, read_only)
    asked = options.model_copy(update={option: each.name for option, each in snapshots.items()})
    options = asked
    if options.base or options.teacher:
        folders = {option: each.fetch_settings(reporter) for option, each in snapshots.items()}
        if "base" in snapshots and ADAPTER_SETTINGS in snapshots["base"].files:
            snapshots["base"].fetch_weights(reporter)  # They are small, and may tell the vocabulary's size.
        options = options.model_copy(update=folders)
    if options.base:
        options = options.model_copy(update={"base": imported(str(options.base), options.tokenizer, reporter)})
    if own_code.is_own(options.task) and not known:  # A run that has begun can always go on.
        refuse_unread_options(spec, options)
    return PreparedTask(spec, Preparation(options, vocabulary, folder.path, known, reporter, read_only), asked)


def _fetch_weights(folder: RunFolder, task: PreparedTask, reporter: Reporter) -> bool:
    """Downloads the weights of a base model or teacher that is the Hub's, and tells whether there is one.

    This comes last, so that a mistake costs no large download.
    """
    snapshots = pinned(folder, task.asked, reporter, read_only=True)
    if teacher := snapshots.get("teacher"):
        teacher.fetch_weights(reporter)
    if not (base := snapshots.get("base")):
        return bool(teacher)
    try:
        task.recipe.base_shape()
    except InputError as error:
        raise InputError(str(error).replace(str(base.folder), base.repo)) from None
    base.fetch_weights(reporter)
    return True


def _prepare(folder: RunFolder, options: TrainOptions, reporter: Reporter) -> PreparedTask:
    """Prepares the data on rank 0, and records for a new run which data it is."""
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


def _open_once_prepared(
    folder: RunFolder, options: TrainOptions, rank_info: RankInfo, reporter: Reporter
) -> PreparedTask:
    """Waits for rank 0's data. With a cache of its own, a node makes the same again, with rank 0's tokenizer."""
    reporter.phase("waiting for rank 0 to prepare the data")
    while not rank_info.shared_notes.read("prepared"):
        time.sleep(0.05)
    return open_data(folder, options, reporter, read_only=True)


def _wait_for_downloads(rank_info: RankInfo, reporter: Reporter) -> None:
    """Holds rank 0 until every rank has the base model, so that a slow download takes nothing from the budget."""
    rank_info.shared_notes.post(f"downloaded-{rank_info.rank}", True)
    if rank_info.rank == 0:
        reporter.phase("waiting for every rank to have the base model")
        while not all(rank_info.shared_notes.read(f"downloaded-{rank}") for rank in range(rank_info.size)):
            time.sleep(0.05)


def _finish_preparing(folder: RunFolder, task: PreparedTask, reporter: Reporter) -> dict[str, Any]:
    """Downloads and checks any base model, and returns the result of `lmkiln prepare`."""
    data = task.data
    if task.options.base:
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.models.builder import quiet_transformers

        with quiet_transformers():
            _fetch_weights(folder, task, reporter)
            reporter.phase("checking the base model", opaque=True)
            task.recipe.model(task.recipe.base_shape())
    return {"vocab_size": data.tokenizer.size, "tokens": data.tokens, "ledger": data.account()}


def _plan_for(cards: str, task: PreparedTask, reporter: Reporter) -> dict[str, Any]:
    """Prints the plan for GPUs that need not be here, and returns the result of such a dry run."""
    from lmkiln.models.builder import quiet_transformers
    from lmkiln.planning.absent_card import plan_for

    reporter.phase("planning", opaque=True)
    with quiet_transformers():
        plan = plan_for(cards, task, reporter)
    reporter.say(plan.describe())
    return {"plan": plan.model_dump(), "ledger": task.batches.ledger(plan)}


def _load_libraries(task: PreparedTask, in_callers_process: bool) -> None:
    """Imports all that training needs before the budget's clock starts."""
    options = task.options
    budget = parse_duration(options.budget)
    if budget.is_time and budget.amount >= _KERNELS_AHEAD_FROM_SECONDS and options.compile is None:
        build_in_background()
    if not in_callers_process:
        gc.disable()  # Collecting while millions of objects are imported costs a second or more.
    import lmkiln.training.train_job  # noqa: F401
    from lmkiln.planning.device_check import import_model

    import_model(task.recipe.trial_model())
    if options.lora.rank:
        import_extra("peft", "lora", "--lora.rank")
        # Where bitsandbytes is installed, peft imports it as it adds the first adapter.
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401

    if not in_callers_process:
        gc.freeze()
        gc.enable()
        machine.keep_freed_memory()
