"""A command's flags, made from the same types that check TOML files and Python arguments."""

import typing
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.fields import FieldInfo

from lmkiln.cli.catalog import Command
from lmkiln.config.loader import fields_of, flag
from lmkiln.config.values import takes_list

_POSITIONAL_OPTIONS = ("task", "data.sources")


@dataclass(frozen=True)
class Flag:
    key: str  # The option's dotted name, as in a config file.
    description: str
    kind: Literal["value", "values", "repeated", "switch"] = "value"
    choices: tuple[str, ...] = ()
    default: Any = None
    opposite: str | None = None  # The spelling that turns a switch off.

    @property
    def name(self) -> str:
        return flag(self.key)

    @property
    def spellings(self) -> list[str]:
        return [self.name, self.opposite] if self.opposite else [self.name]


def flags_of(command: Command) -> list[Flag]:
    """Returns every flag that the command parses. For `train` and `prepare`, those are the flags of all tasks."""
    flags = [Flag(key, description) for key, description in command.extra_flags.items()]
    positional = _POSITIONAL_OPTIONS if command.takes_task else ()
    flags += [_flag_for(key, field) for key, field in fields_of(command.options) if key not in positional]
    flags.append(Flag("json", "Print the result as JSON.", "switch"))
    flags.append(Flag("help", "Print this page.", "switch"))
    return flags


def _flag_for(key: str, field: FieldInfo) -> Flag:
    description = field.description or ""
    types = (field.annotation, *typing.get_args(field.annotation))
    if bool in types:
        group, dot, name = key.rpartition(".")
        return Flag(key, description, "switch", default=field.default, opposite=flag(f"{group}{dot}no_{name}"))
    kind: Literal["value", "values", "repeated"] = "value"
    if key == "data.column":  # It takes one word at a time, so that the data can follow it.
        kind = "repeated"
    elif takes_list(field):
        kind = "values"
    return Flag(key, description, kind, _choices_of(field.annotation), field.default)


def _choices_of(annotation: Any) -> tuple[str, ...]:
    """Returns the values of every `Literal` within the type."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return parts
    return tuple(choice for part in parts for choice in _choices_of(part))
