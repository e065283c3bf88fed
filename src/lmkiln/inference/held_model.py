"""A finished model, which is loaded at its first use and then stays loaded."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from lmkiln.util.events import Reporter

if TYPE_CHECKING:
    from lmkiln.tasks.commands import ModelCommands

Finder = Callable[[str, Reporter], "ModelCommands"]


class HeldModel:
    def __init__(self, place: str) -> None:
        self.place = place
        self._found: dict[Finder, ModelCommands] = {}
        self._by_task: dict[type, ModelCommands] = {}

    def commands(self, find: Finder, reporter: Reporter) -> "ModelCommands":
        """Returns the commands that `find` chooses. They hold the weights, so each task's are made once."""
        if find not in self._found:
            found = find(self.place, reporter)
            self._found[find] = self._by_task.setdefault(found.spec.task, found)
        self._found[find].reporter = reporter
        return self._found[find]
