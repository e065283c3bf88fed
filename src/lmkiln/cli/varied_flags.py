"""Finds the flags of `sweep` that have several values: with commas between, or by being repeated."""

import re
from collections import defaultdict
from collections.abc import Sequence

from lmkiln.cli.flags import Flag
from lmkiln.util.errors import InputError

_NOT_VARIED = ("out", "config", "by", "json", "help", "dry_run", "data.label")
_WITH_OWN_COMMAS = ("prefix", "prompt", "slurm.")  # Parts of the names of options that vary only by being repeated.
_BARE_NUMBER = re.compile(r"[\d.]+(e-?\d+)?")


def take_varied(words: Sequence[str], flags: Sequence[Flag]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the values of each option that has several, and the words that are left for `train`'s parser."""
    keys = {flag.name: flag.key for flag in flags if flag.kind in ("value", "switch") and flag.key not in _NOT_VARIED}
    switches = {flag.key for flag in flags if flag.kind == "switch"}
    values: dict[str, list[str]] = defaultdict(list)
    places: dict[str, list[int]] = defaultdict(list)
    for place, word in enumerate(words):
        name, equals, value = word.partition("=")
        key = keys.get(name.replace("_", "-"))
        if not key or not (equals or words[place + 1 :]):
            continue
        value = value if equals else words[place + 1]
        if key in switches and not re.fullmatch(r"(?i)(true|false),(true|false)", value):
            continue
        own_places = [place] if equals else [place, place + 1]
        following = "".join(words[own_places[-1] + 1 :][:1])
        if _BARE_NUMBER.fullmatch(value) and _BARE_NUMBER.fullmatch(following):
            raise InputError(f"Put commas between the values, with no spaces: {name} {value},{following}")
        values[key] += _split(name, key, value)
        places[key] += own_places
    varied = {key: found for key, found in values.items() if len(found) > 1}
    taken = {place for key in varied for place in places[key]}
    return varied, [word for place, word in enumerate(words) if place not in taken]


def _split(name: str, key: str, value: str) -> list[str]:
    if any(part in key for part in _WITH_OWN_COMMAS):
        return [value]
    if re.search(r",0\d\d\b", value):
        raise InputError(f"In a sweep, commas part the values of {name} {value}. Write a number without them.")
    return [part.strip() for part in value.split(",")]
