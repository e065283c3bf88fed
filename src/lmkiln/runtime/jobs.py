"""What a worker can be asked to do. Torch is imported late: preparing data doesn't need it."""

import errno
import gc
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln import machine
from lmkiln.clock import AwakeClock
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.identity import DataIdentity
from lmkiln.data.preparation import Preparation
from lmkiln.errors import LmkilnError
from lmkiln.events import Reporter
from lmkiln.files import cache_folder, read_json, write_json
from lmkiln.models.kernels.build import build_meanwhile
from lmkiln.run_folder import RunFolder
from lmkiln.tasks import Task, task_class
from lmkiln.training.metrics_log import json_safe
from lmkiln.training.planning import vocabulary_size


def run(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    if job["kind"] in ("devices", "step", "collective"):
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.runtime import trials

        return trials.run(job, reporter)
    folder = RunFolder(Path(job["run"]))
    options = folder.options().model_copy(update={"dry_run": job["kind"] == "dry-run"})
    task = _prepare(folder, options, reporter)
    if job["kind"] == "prepare":
        return _finish_preparing(task, reporter)
    return _train(folder, task, job["avoid"], reporter, should_stop)


def open_data(folder: RunFolder, options: TrainOptions, reporter: Reporter, *, read_only: bool = False) -> Task:
    known = DataIdentity(**read_json(folder.data_identity)) if folder.plan() else None
    vocabulary = partial(vocabulary_size, options)
    return task_class(options.task)(Preparation(options, vocabulary, folder.path, known, reporter, read_only))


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


def _finish_preparing(task: Task, reporter: Reporter) -> dict[str, Any]:
    data = task.data
    if task.options.base:
        reporter.phase("fetching the base model", opaque=True)
        from lmkiln.models.building import quiet_transformers

        with quiet_transformers():
            task.model(task.base_shape())
    return {"vocab_size": data.tokenizer.size, "tokens": data.tokens, "ledger": data.account()}


def _train(
    folder: RunFolder,
    task: Task,
    avoid: Collection[str],
    reporter: Reporter,
    should_stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """The summary, or None if stopped."""
    reporter.phase("loading libraries", opaque=True)
    options, budget = task.options, parse_duration(task.options.budget)
    if budget.is_time and budget.amount >= 30 and options.compile is None and not options.base:
        build_meanwhile()
    gc.disable()  # Collecting while millions of objects are imported costs a second or more.
    from transformers import Qwen3ForCausalLM  # noqa: F401  # The check's model, which loads lazily.

    from lmkiln.models.building import quiet_transformers
    from lmkiln.training.startup import Startup

    gc.freeze()
    gc.enable()
    machine.keep_freed_memory()
    with quiet_transformers():
        trainer = Startup(folder, options, task, avoid, reporter, AwakeClock()).trainer()
        trainer.begin()
        if options.dry_run:
            return {
                "plan": trainer.plan.model_dump(),
                **json_safe(trainer.step()),
                "ledger": task.account(trainer.plan),
            }
        if not trainer.train(should_stop):
            return None
        scores = trainer.finish()
        reporter.phase("writing a sample", opaque=True)
        trainer.stepper.device.seed(options.seed)
        sample = task.sample(trainer.stepper.model)
    state = trainer.state
    summary = {
        "task": options.task,
        "budget": options.budget,
        "steps": state.step,
        "tokens": state.tokens,
        "train_seconds": round(state.seconds, 3),
        "loss": state.loss,
        **json_safe(scores),
        "parameters": trainer.plan.model.parameters,
        "skipped_steps": state.guard.skipped,
        "rollbacks": state.guard.rollbacks,
        "sample": sample,
        "ledger": task.account(trainer.plan),
    }
    write_json(folder.summary, summary)
    return summary
