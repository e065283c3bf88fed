"""Finds the task that serves a finished model."""

from pathlib import Path

from lmkiln.hub.names import locate
from lmkiln.hub.snapshots import local_folder
from lmkiln.models.foreign_checkpoints import imported
from lmkiln.models.generation.exported import Facts
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.hub_commits import pinned
from lmkiln.runs.locations import relocated
from lmkiln.tasks import SEARCH_TASK, TASKS, find_task, spec_of_kind
from lmkiln.tasks.commands import ModelCommands
from lmkiln.tasks.trained_model import config_at, kind_at
from lmkiln.util.errors import InputError, first_line
from lmkiln.util.events import Reporter


def commands_for(place: str, reporter: Reporter) -> ModelCommands:
    """Returns the commands of the first built-in task that trains this kind of model."""
    kind = kind_at(place)
    if spec := spec_of_kind(kind):
        return spec.commands_for(place, reporter)
    raise InputError(f"{place} is a {kind.noun}, which lmkiln can only evaluate. Its model card shows how to use it.")


def predictor_for(place: str, reporter: Reporter) -> ModelCommands:
    """A model is served by the task that trained it if that has a `predict`, and otherwise as any of its kind."""
    has_own = not Facts.at(place) and getattr(config_at(place), "lmkiln_predicts", False)
    return evaluator_for(place, reporter) if has_own else commands_for(place, reporter)


def evaluator_for(place: str, reporter: Reporter) -> ModelCommands:
    """A model that a user's own task trained on records is evaluated by that task, since only it can read them."""
    own_task = None if Facts.at(place) else getattr(config_at(place), "lmkiln_task", None)
    return find_task(own_task).commands_for(place, reporter) if own_task else commands_for(place, reporter)


def embedder_for(place: str, reporter: Reporter) -> ModelCommands:
    """Returns the commands that get vectors from the model, whichever task trained it."""
    return TASKS[SEARCH_TASK].commands_for(place, reporter)


def base_to_compare(place: str, given: str | None, reporter: Reporter) -> str | None:
    """Returns the model that the user named, or else the one that the model's run began from, if there is one."""
    if given:
        return None if given == "none" else imported(locate(given, "model"), None, reporter)
    run = RunFolder(Path(place).parent)
    if Path(place) != run.model or not run.config.is_file():
        return None
    try:
        options = relocated(run)
        if not options.base:
            return None
        snapshot = pinned(run, options, reporter, read_only=True).get("base")
        base = snapshot.name if snapshot else imported(locate(options.base, "model"), options.tokenizer, reporter)
        return local_folder(base, reporter, weights=True)
    except InputError as error:
        reporter.notice(f"The run's base model can't be compared with it. {first_line(error)} Name one with --base.")
        return None
