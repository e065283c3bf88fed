"""Finds the task that serves a finished model."""

from lmkiln.models.generation.exported import Facts
from lmkiln.tasks import TASKS, find_task
from lmkiln.tasks.commands import ModelCommands
from lmkiln.tasks.trained_model import config_at, kind_at
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def commands_for(place: str, reporter: Reporter) -> ModelCommands:
    """Returns the commands of the first built-in task that trains this kind of model."""
    kind = kind_at(place)
    for spec in TASKS.values():
        if spec.kind == kind:
            return spec.commands_for(place, reporter)
    raise InputError(f"{place} is a {kind.noun}, which lmkiln can only evaluate. Its model card shows how to use it.")


def evaluator_for(place: str, reporter: Reporter) -> ModelCommands:
    """A model that a user's own task trained on records is evaluated by that task, since only it can read them."""
    own_task = None if Facts.at(place) else getattr(config_at(place), "lmkiln_task", None)
    return find_task(own_task).commands_for(place, reporter) if own_task else commands_for(place, reporter)
