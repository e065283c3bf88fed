"""The registry of tasks. Each has a folder with all that is its own. Importing this package imports no torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lmkiln.config.loader import merged_options
from lmkiln.config.options import TrainOptions
from lmkiln.models.kind import ModelKind
from lmkiln.tasks import causal, chat, choose, classify, denoise, embed, masked, prefer, seq2seq, simplify, tag
from lmkiln.tasks.base import BaseTask, ExampleTask, Task
from lmkiln.tasks.example_batches import OwnExampleBatches
from lmkiln.tasks.recipe import OwnExampleRecipe, Recipe
from lmkiln.tasks.seq2seq.options import BackTranslationOptions
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.text_batches import TEXT_OPTIONS, TextBatches
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, did_you_mean

__all__ = [
    "DEFAULT_TASK",
    "SEARCH_TASK",
    "TASKS",
    "AllOptions",
    "BackTranslationOptions",
    "ExampleTask",
    "Task",
    "find_task",
    "procedure_named",
    "spec_of_kind",
]

# A finished model is used through the first of these that trains its kind.
TASKS: dict[str, TaskSpec] = {
    "causal": causal.SPEC,
    "masked": masked.SPEC,
    "classify": classify.SPEC,
    "tag": tag.SPEC,
    "choose": choose.SPEC,
    "chat": chat.SPEC,
    "prefer": prefer.SPEC,
    "seq2seq": seq2seq.SPEC,
    "denoise": denoise.SPEC,
    "simplify": simplify.SPEC,
    "embed": embed.SPEC,
}
DEFAULT_TASK = "causal"  # The demo trains it, and the doctor tries devices with it.
SEARCH_TASK = "embed"  # Its commands get vectors from a model of any kind.

# A command may name any task's options. Those of another task than its own are refused later, with the reason.
AllOptions: type[TrainOptions] = merged_options([spec.options for spec in TASKS.values()])


def find_task(name: str) -> TaskSpec:
    """Returns a built-in task, or a user's own from code that has been allowed."""
    if own_code.is_own(name):
        return _spec_of_class(own_code.find(name, BaseTask, "lmkiln.Task or lmkiln.ExampleTask"))
    if name not in TASKS:
        problem = f"There is no task {name!r}.{did_you_mean(name, TASKS)}" if name else "No task was given."
        raise InputError(
            f"{problem} The tasks are: {', '.join(TASKS)}, or FILE.py:Class. For example: lmkiln train causal books/"
        )
    return TASKS[name]


def spec_of_kind(kind: ModelKind) -> TaskSpec | None:
    """Returns the first built-in task that trains this kind of model."""
    return next((spec for spec in TASKS.values() if spec.kind == kind), None)


def _spec_of_class(task: type[BaseTask]) -> TaskSpec:
    """A subclass of a built-in task keeps all that was tuned around that."""
    built_in = {spec.task: spec for spec in TASKS.values()}
    if parent := next((each for each in task.__mro__ if each in built_in), None):
        return replace(built_in[parent], task=task, counted_vocabulary=0)
    if issubclass(task, ExampleTask):
        return TaskSpec(task, OwnExampleBatches, OwnExampleRecipe, shared_options=("data.weights",))
    pipeline = "fill-mask" if task.role == "encoder" else "text-generation"
    return TaskSpec(task, TextBatches, Recipe, shared_options=TEXT_OPTIONS, pipeline=pipeline)


def procedure_named(name: str) -> Callable[..., Any]:
    procedures = {each: path for spec in TASKS.values() for each, path in spec.procedures.items()}
    procedure: Callable[..., Any] = pkgutil.resolve_name(procedures[name])
    return procedure
