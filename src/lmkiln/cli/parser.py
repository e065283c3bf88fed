"""Turns the words of a command line into the arguments of a public function."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from lmkiln.cli.catalog import COMMANDS
from lmkiln.cli.flags import Flag, flags_of
from lmkiln.cli.help_pages import help_page
from lmkiln.cli.varied_flags import take_varied
from lmkiln.config.loader import nearest_option
from lmkiln.util.errors import InputError, did_you_mean

_BOOLEANS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False, "auto": None}
# The values of these are free text, which may begin with a dash.
_TEXT_FLAGS = ("--prompt", "--text", "--prefix", "--system", "--data.column", "--data.label")
_ACTIONS: dict[str, dict[str, Any]] = {
    "value": {},
    "values": {"nargs": "+", "action": "extend"},
    "repeated": {"action": "append"},
    "switch": {"action": "store_true"},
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
    """Parses a command and its arguments. With --help, it prints the command's page and exits."""
    name = words[0]
    if name not in COMMANDS:
        raise InputError(f"There is no command {name}.{did_you_mean(name, COMMANDS)} See: lmkiln --help")
    command = COMMANDS[name]
    flags = flags_of(command)
    words = words[1:]
    varied: dict[str, list[str]] = {}
    if name == "sweep":
        varied, words = take_varied(words, flags)
    given = vars(_parser(name, flags).parse_intermixed_args(_normalised(words, flags)))
    given.update(varied)
    arguments = given.pop("arguments")
    if given.pop("help", False):
        print(help_page(name, arguments))
        raise SystemExit(0)
    as_json = given.pop("json", False)
    if not command.fewest_arguments <= len(arguments) <= command.most_arguments:
        raise InputError(
            f"Usage: lmkiln {name} {command.usage}, but the arguments were: {' '.join(arguments) or 'none'}"
        )
    return Invocation(name, arguments, given, as_json)


def _parser(name: str, flags: Sequence[Flag]) -> _Parser:
    parser = _Parser(f"lmkiln {name}", argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    parser.add_argument("arguments", nargs="*", default=[])
    parser.add_argument("-h", dest="help", action="store_true")
    for flag in flags:
        parser.add_argument(flag.name, dest=flag.key, **_ACTIONS[flag.kind])
        if flag.opposite:
            parser.add_argument(flag.opposite, dest=flag.key, action="store_false")
    return parser


def _normalised(words: Sequence[str], flags: Sequence[Flag]) -> list[str]:
    """Refuses unknown flags by name, and lets a switch take true or false and free text begin with a dash."""
    known = [spelling for flag in flags for spelling in flag.spellings]
    opposites = {flag.name: flag.opposite for flag in flags if flag.opposite}
    result: list[str] = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if word == "--":
            return [*result, word, *remaining]
        if not word.startswith("--"):
            result.append(word)
            continue
        typed, equals, value = word.partition("=")
        name = typed.replace("_", "-")
        if name not in known:
            raise InputError(f"There is no option {typed}.{nearest_option(name, known)}")
        if name in opposites:
            if not equals:
                has_value = remaining and remaining[0].lower() in _BOOLEANS
                value = remaining.pop(0) if has_value else "true"
            if value.lower() not in _BOOLEANS:
                raise InputError(f"{name} takes true or false, not {value!r}.")
            is_on = _BOOLEANS[value.lower()]
            if is_on is not None:
                result.append(name if is_on else opposites[name])
        elif name in _TEXT_FLAGS and remaining and not equals:
            result.append(f"{name}={remaining.pop(0)}")
        else:
            result.append(name + equals + value)
    return result
