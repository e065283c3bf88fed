"""One file a task: from records to batches, a loss and metrics. Importing this package imports no torch."""

from lmkiln import own_code
from lmkiln.errors import InputError, did_you_mean
from lmkiln.tasks.base import Task
from lmkiln.tasks.causal import Causal
from lmkiln.tasks.chat import Chat
from lmkiln.tasks.classify import Classify
from lmkiln.tasks.denoise import Denoise
from lmkiln.tasks.masked import Masked
from lmkiln.tasks.seq2seq import Seq2Seq
from lmkiln.tasks.simplify import Simplify

__all__ = ["TASKS", "Task", "task_class"]

TASKS: dict[str, type[Task]] = {
    "causal": Causal,
    "masked": Masked,
    "classify": Classify,
    "chat": Chat,
    "denoise": Denoise,
    "seq2seq": Seq2Seq,
    "simplify": Simplify,
}


def task_class(name: str) -> type[Task]:
    if own_code.is_own(name):
        return own_code.find(name, Task, "lmkiln.Task")
    if name not in TASKS:
        problem = f"There is no task {name!r}.{did_you_mean(name, TASKS)}" if name else "No task was given."
        raise InputError(
            f"{problem} The tasks are: {', '.join(TASKS)}, or FILE.py:Class. For example: lmkiln train causal books/"
        )
    return TASKS[name]
