"""Declares a task to the rest of lmkiln."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lmkiln.config.options import TrainOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.models.kind import ModelKind
from lmkiln.tasks.base import BaseTask
from lmkiln.tasks.batch_source import BatchSource
from lmkiln.tasks.kinds import kind_named
from lmkiln.tasks.recipe import Recipe
from lmkiln.tasks.recognition import Claim, FileSample
from lmkiln.util.events import Reporter

if TYPE_CHECKING:
    from lmkiln.tasks.commands import ModelCommands

ShownRecord = dict[str, Any] | str  # A record as JSON can hold it, or a word that says why it is dropped.


@dataclass(frozen=True)
class TaskSpec:
    """A task's class, with what a built-in task tunes around it. A user's own class gets the defaults."""

    task: type[BaseTask]
    batches: Callable[[Any], BatchSource]  # It is given the task.
    recipe: type[Recipe]
    summary: str = ""  # One line for --help.
    options: type[TrainOptions] = TrainOptions  # The common options, and those that only this task has.
    shared_options: tuple[str, ...] = ()  # Those of TrainOptions that it reads, and that some other tasks don't.
    check_options: Callable[[Any], None] = lambda options: None
    recognise: Callable[[FileSample], Claim | None] = lambda sample: None  # Whether a file is this task's data.
    records: Callable[[Corpus], Iterable[ShownRecord]] | None = None  # For `lmkiln records`, if not plain text.
    extras: Mapping[str, str] = field(default_factory=dict)  # Each module that it needs, with the extra that has it.
    counted_vocabulary: int = 0  # If a new model starts from counts, the least vocabulary that then pays on a CPU.
    scores: tuple[str, ...] = ()  # The metrics that the report shows beside the loss.
    pipeline: str | None = None  # The Hub's name for what the finished model does.
    library: str = "transformers"  # The one that the Hub should say loads it.
    next_command: str = 'generate {} --prompt "The"'
    # These two are given by name, because their modules import torch.
    commands: str = "lmkiln.tasks.commands:ModelCommands"
    procedures: Mapping[str, str] = field(default_factory=dict)  # Jobs of several runs, such as a suite.

    @property
    def kind(self) -> ModelKind:
        return kind_named(self.task.role)

    def commands_for(self, place: str, reporter: Reporter) -> "ModelCommands":
        commands: ModelCommands = pkgutil.resolve_name(self.commands)(self, place, reporter)
        return commands
