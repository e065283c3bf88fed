"""Runs a worker's training job on prepared data, and sums it up."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

from lmkiln.devices.idle_threads import spinning_only_when_alone
from lmkiln.distributed.group import Group
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.builder import quiet_transformers
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.metrics_log import json_safe
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.loop import Trainer
from lmkiln.training.startup import Startup
from lmkiln.util import machine
from lmkiln.util.clock import AwakeClock
from lmkiln.util.events import Reporter
from lmkiln.util.files import write_json


def train(
    folder: RunFolder,
    task: PreparedTask,
    avoid: Collection[str],
    rank_info: RankInfo,
    reporter: Reporter,
    should_stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """Returns the run's summary, or None if it was stopped. The budget's clock starts here."""
    group = Group(rank_info)
    result = None
    with quiet_transformers(), spinning_only_when_alone(machine.thread_count()):
        trainer = Startup(folder, task, avoid, reporter, AwakeClock(), group, should_stop).trainer()
        with closing(trainer.writer):
            trainer.begin()
            if task.options.dry_run:
                result = _dry_run(trainer)
            elif trainer.train():
                result = _summary(trainer, trainer.finish())
    if result and group.is_leader and not task.options.dry_run:
        write_json(folder.summary, result)
    group.barrier()  # A rank that ended early would look like one that had failed.
    return result


def _dry_run(trainer: Trainer) -> dict[str, Any]:
    """Takes one real step, and returns its figures with the plan."""
    row = json_safe(trainer.step())
    return {"plan": trainer.plan.model_dump(), **row, "ledger": trainer.task.batches.ledger(trainer.plan)}


def _summary(trainer: Trainer, results: dict[str, Any]) -> dict[str, Any]:
    task = trainer.task
    state = trainer.state
    return {
        "task": trainer.plan.task,
        "budget": task.options.budget,
        "steps": state.step,
        "tokens": state.tokens,
        "train_seconds": round(state.seconds, 3),
        "loss": state.loss,
        **json_safe(results),
        **task.recipe.results(),
        "parameters": trainer.plan.model.parameters,
        "skipped_steps": state.guard.skipped,
        "rollbacks": state.guard.rollbacks,
        "sample": trainer.sample(),
        "ledger": task.batches.ledger(trainer.plan),
    }
