"""Refuses the options of built-in tasks that a user's own task would ignore."""

import inspect
import re
import sys
from pathlib import Path

from lmkiln.config.loader import flag
from lmkiln.config.options import TrainOptions
from lmkiln.tasks.options import unread_options
from lmkiln.tasks.spec import TaskSpec
from lmkiln.util.errors import InputError


def refuse_unread_options(spec: TaskSpec, options: TrainOptions) -> None:
    """An option counts as read if a built-in parent reads it, or if the user's code might.

    The code is searched and not watched, since it may read an option only hours into the run.
    """
    kind = spec.task
    others = unread_options(spec, options)
    if not others or (words := _words_in_code(kind)) is None:
        return
    for key in others:
        name = key.removeprefix("data.").partition(".")[0]
        if name not in words or words.isdisjoint(("options", "asked")):
            raise InputError(f"{flag(key)} would do nothing: the code of {kind.__name__} never reads it. Leave it out.")


def _words_in_code(kind: type) -> set[str] | None:
    """Returns the words in the files of the class and its parents, and in the modules imported from beside them.

    Returns None if the class has no file, as in a notebook.
    """
    libraries = {"lmkiln", *sys.stdlib_module_names}
    parents = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in libraries]
    try:
        folders = {Path(inspect.getfile(each)).parent for each in parents}
        names = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
        files = [Path(name) for name in names if isinstance(name, str) and Path(name).parent in folders]
        return {word for file in files for word in re.findall(r"\w+", file.read_text("latin-1"))}
    except (OSError, TypeError):
        return None
