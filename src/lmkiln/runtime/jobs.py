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
from lmkiln.data.identity import DataIdentity
from lmkiln.data.prepared import Prepared, prepare_data
from lmkiln.errors import LmkilnError
from lmkiln.events import Reporter
from lmkiln.files import cache_folder, read_json, write_json
from lmkiln.hub import locate
from lmkiln.run_folder import RunFolder
from lmkiln.tasks import task_class
from lmkiln.training.metrics_log import json_safe
from lmkiln.training.planning import vocabulary_size


def run(job: dict[str, Any], reporter: Reporter, should_stop: Callable[[], bool]) -> Any:
    if job["kind"] in ("devices", "step", "collective"):
        reporter.phase("loading libraries", opaque=True)
        from lmkiln.runtime import trials

        return trials.run(job, reporter)
    folder = RunFolder(Path(job["run"]))
    options = folder.options().model_copy(update={"dry_run": job["kind"] == "dry-run"})
    data = _prepare(folder, options, reporter)
    if job["kind"] == "prepare":
        return _finish_preparing(options, data, reporter)
    return _train(folder, options, data, job["avoid"], reporter, should_stop)


def open_data(folder: RunFolder, options: TrainOptions, reporter: Reporter, *, read_only: bool = False) -> Prepared:
    known = DataIdentity(**read_json(folder.data_identity)) if folder.plan() else None
    return prepare_data(options, partial(vocabulary_size, options), folder.path, known, reporter, read_only=read_only)


def _prepare(folder: RunFolder, options: TrainOptions, reporter: Reporter) -> Prepared:
    try:
        data = open_data(folder, options, reporter)
        if not folder.plan():
            write_json(folder.data_identity, data.identity.model_dump())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise LmkilnError(
            f"Can't store the prepared data: {error}.\nFree some space, or set LMKILN_CACHE (now {cache_folder()}) "
            "to another disk, or use --data.stream. What was finished is kept."
        ) from error
    reporter.say(data.describe())
    return data


def _finish_preparing(options: TrainOptions, data: Prepared, reporter: Reporter) -> dict[str, Any]:
    if options.base:
        reporter.phase("fetching the base model", opaque=True)
        from lmkiln.models.building import base_config, load_model

        place = locate(options.base, "model")
        load_model(place, base_config(place))
    return {"vocab_size": data.tokenizer.size, "tokens": data.tokens, "ledger": data.account()}


def _train(
    folder: RunFolder,
    options: TrainOptions,
    data: Prepared,
    avoid: Collection[str],
    reporter: Reporter,
    should_stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """The summary, or None if stopped."""
    reporter.phase("loading libraries", opaque=True)
    gc.disable()  # Collecting while millions of objects are imported costs a second or more.
    from transformers import Qwen3ForCausalLM  # noqa: F401  # The check's model, which loads lazily.

    from lmkiln.models.building import quiet_transformers
    from lmkiln.training.startup import Startup

    gc.freeze()
    gc.enable()
    machine.keep_freed_memory()
    task = task_class(options.task)(options, data)
    with quiet_transformers():
        trainer = Startup(folder, options, task, avoid, reporter, AwakeClock()).trainer()
        trainer.begin()
        if options.dry_run:
            return {"plan": trainer.plan.model_dump(), **json_safe(trainer.step()), "ledger": data.account()}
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
        **scores,
        **({"initial_valid_loss": state.initial_valid_loss} if options.base else {}),
        "parameters": trainer.plan.model.parameters,
        "skipped_steps": state.guard.skipped,
        "rollbacks": state.guard.rollbacks,
        "sample": sample,
        "ledger": data.account(),
    }
    write_json(folder.summary, summary)
    return summary
