"""Which options each task reads, and the refusal of those that it doesn't."""

from lmkiln.config.loader import fields_of, flag, flatten
from lmkiln.config.options import TrainOptions
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.tasks.spec import TaskSpec
from lmkiln.util.errors import InputError, require_extra


def particular_options(spec: TaskSpec) -> list[str]:
    """Returns the keys of the options that this task reads, and that not every task does."""
    common = dict(fields_of(TrainOptions))
    return [key for key, _ in fields_of(spec.options) if key not in common or key in spec.shared_options]


def tasks_reading(key: str) -> list[str]:
    """Returns the names of the tasks that read an option, or none if all of them do."""
    return [name for name, spec in TASKS.items() if key in particular_options(spec)]


def unread_options(spec: TaskSpec, options: TrainOptions) -> list[str]:
    """Returns the keys of the given options that are for other tasks."""
    given = flatten(AllOptions, options.model_dump(exclude_defaults=True))
    return [key for key in given if tasks_reading(key) and key not in particular_options(spec)]


def check_task_options(options: TrainOptions) -> None:
    """Checks what a built-in task decides. A user's own is checked in the worker, which alone runs its code."""
    if not (spec := TASKS.get(options.task)):
        return
    for key in unread_options(spec, options):
        readers = "` and `train ".join(tasks_reading(key))
        raise InputError(f"{flag(key)} is for `train {readers}`, not {options.task}. Leave it out.")
    spec.check_options(options)


def require_task_extras(options: TrainOptions) -> None:
    if spec := TASKS.get(options.task):
        for module, extra in spec.extras.items():
            require_extra(module, extra, f"train {options.task}")
