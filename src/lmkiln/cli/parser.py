"""Flags, made from the same types that check TOML files and Python arguments."""

import argparse
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from lmkiln import __version__
from lmkiln.config.commands import (
    BatchesOptions,
    DemoOptions,
    EvaluateOptions,
    ExportOptions,
    GenerateOptions,
    MineOptions,
    PredictOptions,
    RecordsOptions,
    ReportOptions,
    ResumeOptions,
    ScoreOptions,
)
from lmkiln.config.loader import fields_of, flag, nearest_option
from lmkiln.config.values import Options
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.util.errors import InputError, did_you_mean

_BOOLEANS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False, "auto": None}
_MANY_VALUES = ("model.set",)
_REPEATED = ("data.column",)
_TEXT_FLAGS = ("--prompt", "--text", "--prefix", "--system", "--data.column", "--data.label")
_POSITIONAL_OPTIONS = ("task", "data.sources")


@dataclass(frozen=True)
class _Command:
    usage: str
    help: str
    options: type[Options] = Options
    arguments: tuple[int, float] = (0, 0)  # The fewest and the most.
    extra: dict[str, str] = field(default_factory=dict)


_ANY = float("inf")
_CONFIG = {"config": "A TOML file with the same names. Flags win over it."}
COMMANDS = {
    "demo": _Command("", "Train for a minute on Python's own documentation, offline.", DemoOptions),
    "train": _Command(
        "TASK DATA...",
        f"TASK: {', '.join(TASKS)} or FILE.py:Class.",
        AllOptions,
        (0, _ANY),
        _CONFIG,
    ),
    "resume": _Command("RUN", "Go on with a run, or extend it.", ResumeOptions, (1, 1)),
    "generate": _Command(
        "MODEL",
        "Continue, answer, translate or simplify text.",
        GenerateOptions,
        (1, 1),
        {"prompt": "The text to continue."},
    ),
    "predict": _Command(
        "MODEL", "Give labels or scores, or fill masks.", PredictOptions, (1, 1), {"text": "One input."}
    ),
    "evaluate": _Command("MODEL DATA...", "Score a model on data, or on a suite.", EvaluateOptions, (1, _ANY)),
    "score": _Command("", "BLEU, chrF, ROUGE or SARI of a file of outputs.", ScoreOptions),
    "export": _Command("MODEL", "Write a model for llama.cpp or CTranslate2.", ExportOptions, (1, 1)),
    "report": _Command("RUN...", "Write a page on a run, or compare several.", ReportOptions, (1, _ANY)),
    "status": _Command("RUN", "How far a run has come, and its Slurm job.", arguments=(1, 1)),
    "mine": _Command("DATA...", "Find paraphrase pairs in plain text.", MineOptions, (1, _ANY)),
    "records": _Command("DATA...", "Print each record as it is read.", RecordsOptions, (1, _ANY)),
    "prepare": _Command("TASK DATA...", "Fill the cache for a train command.", AllOptions, (0, _ANY), _CONFIG),
    "batches": _Command("RUN", "Print the rows that a run trained on.", BatchesOptions, (1, 1)),
    "doctor": _Command("", "Try this machine's devices, compiler, memory and disk."),
    "cache": _Command("[clear [ENTRY...]]", "List or clear prepared data.", arguments=(0, _ANY)),
}


@dataclass(frozen=True)
class Invocation:
    command: str
    arguments: list[str]
    options: dict[str, Any]  # Only those that were given, so that a config file shows through.
    json: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def parse(words: Sequence[str]) -> Invocation:
    if not words or words[0] in ("-h", "--help", "help", "--version"):
        print(f"lmkiln {__version__}" if "--version" in words[:1] else _overview())
        raise SystemExit(0)
    name = words[0]
    if name not in COMMANDS:
        raise InputError(f"There is no command {name}.{did_you_mean(name, COMMANDS)} See: lmkiln --help")
    command = COMMANDS[name]
    parser, flags, switches = _parser(name, command)
    given = vars(parser.parse_intermixed_args(_normalised(words[1:], flags, switches)))
    arguments, as_json = given.pop("arguments"), given.pop("json", False)
    if not command.arguments[0] <= len(arguments) <= command.arguments[1]:
        raise InputError(
            f"Usage: lmkiln {name} {command.usage}, but the arguments were: {' '.join(arguments) or 'none'}"
        )
    return Invocation(name, arguments, given, as_json)


def _overview() -> str:
    lines = [f"  {name + ' ' + command.usage:<28}{command.help}" for name, command in COMMANDS.items()]
    opening = "lmkiln turns raw text and a budget into a trained language model.\n\nUsage: lmkiln COMMAND\n"
    return "\n".join(
        [
            opening,
            *lines,
            "\nEach command has its own --help, and --completion SHELL prints a completion script.",
            "Start with: lmkiln demo",
        ]
    )


def _negated(key: str) -> str:
    group, dot, name = key.rpartition(".")
    return flag(f"{group}{dot}no_{name}")


def _parser(name: str, command: _Command) -> tuple[_Parser, list[str], dict[str, str]]:
    """Also every flag, and each switch's opposite."""
    usage = f"lmkiln {name} {command.usage} [options]"
    parser = _Parser(f"lmkiln {name}", usage, command.help, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("arguments", nargs="*", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    flags, switches = ["--help", "--json"], {}
    for key, text in command.extra.items():
        parser.add_argument(flag(key), help=text)
        flags.append(flag(key))
    groups: dict[str, Any] = {"": parser}
    for key, info in fields_of(command.options):
        if key in _POSITIONAL_OPTIONS:
            continue
        title, _, last = key.rpartition(".")
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        text, kinds = (
            (info.description or "").replace("%", "%%"),
            (info.annotation, *typing.get_args(info.annotation)),
        )
        flags.append(flag(key))
        if bool in kinds:
            group.add_argument(flag(key), dest=key, action="store_true", help=text)
            opposite = argparse.SUPPRESS if info.default is False else "The opposite."
            group.add_argument(_negated(key), dest=key, action="store_false", help=opposite)
            flags.append(_negated(key))
            switches[flag(key)] = _negated(key)
            continue
        choices = choices_of(info.annotation)
        text += f" One of: {', '.join(choices)}." if choices else ""
        text += f" Default: {info.default}." if info.default not in (None, [], {}) else ""
        many: dict[str, Any] = {"nargs": "+", "action": "extend"} if key in _MANY_VALUES or _is_list(kinds) else {}
        many = {"action": "append"} if key in _REPEATED else many
        group.add_argument(flag(key), dest=key, metavar=last.split("_")[-1].upper(), help=text, **many)
    return parser, flags, switches


def flags_of(name: str) -> list[str]:
    return _parser(name, COMMANDS[name])[1]


def choices_of(kind: Any) -> list[str]:
    parts = typing.get_args(kind)
    return list(parts) if typing.get_origin(kind) is typing.Literal else [x for part in parts for x in choices_of(part)]


def _is_list(kinds: Sequence[Any]) -> bool:
    plain = (typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind for kind in kinds)
    return any(typing.get_origin(kind) is list for kind in plain)


def _normalised(words: Sequence[str], flags: list[str], switches: dict[str, str]) -> list[str]:
    """Refuses unknown flags by name, and lets a switch take true or false and free text begin with a dash."""
    result, waiting = list[str](), list(words)
    while waiting:
        word = waiting.pop(0)
        if word == "--":
            return [*result, word, *waiting]
        if not word.startswith("--"):
            result.append(word)
            continue
        typed, equals, value = word.partition("=")
        name = typed.replace("_", "-")
        if name not in flags:
            raise InputError(f"There is no option {typed}.{nearest_option(name, flags)}")
        if name in switches:
            value = value if equals else waiting.pop(0) if waiting and waiting[0].lower() in _BOOLEANS else "true"
            if value.lower() not in _BOOLEANS:
                raise InputError(f"{name} takes true or false, not {value!r}.")
            result += {True: [name], False: [switches[name]], None: []}[_BOOLEANS[value.lower()]]
        elif name in _TEXT_FLAGS and waiting and not equals:
            result.append(f"{name}={waiting.pop(0)}")
        else:
            result.append(name + equals + value)
    return result
