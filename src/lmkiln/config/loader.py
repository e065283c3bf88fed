"""Defaults, then a TOML file, then flags or Python arguments: merged, checked and explained."""

import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from lmkiln.config.foreign_options import instead_of
from lmkiln.config.values import Options
from lmkiln.util.errors import InputError, did_you_mean

T = TypeVar("T", bound=Options)
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")  # How Python holds a byte of a file's name that is not UTF-8.
_WRITTEN_BYTE = re.compile(r"\x00([89a-f][0-9a-f])")


def flag(key: str) -> str:
    """Returns the command-line flag for an option's dotted key."""
    return "--" + key.replace("_", "-")


def fields_of(kind: type[Options], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields every option under its dotted key."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def keys_naming(kind: type[Options], *things: str) -> list[str]:
    """Returns the keys of the options whose values name "data", "validation data" or a "model"."""
    return [key for key, field in fields_of(kind) if field.json_schema_extra in [{"names": each} for each in things]]


def merged_options(kinds: Sequence[type[T]]) -> type[T]:
    """Returns one class with the options of all these. A group that several of them extend is merged too."""
    bases = [kind for kind in dict.fromkeys(kinds) if not any(x is not kind and issubclass(x, kind) for x in kinds)]
    if len(bases) == 1:
        return bases[0]
    versions: dict[str, list[type[Options]]] = defaultdict(list)
    for base in bases:
        for name, field in base.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
                versions[name].append(field.annotation)
    groups = {name: merged_options(each) for name, each in versions.items() if len(set(each)) > 1}
    fields: dict[str, Any] = {name: (group, Field(default_factory=group)) for name, group in groups.items()}
    return create_model("Options", __base__=tuple(bases), **fields)


def flatten(kind: type[Options], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested tables and dotted keys, with dashes or underscores, as one dict of dotted keys."""
    known = dict(fields_of(kind))
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + str(name).strip().replace("-", "_")
        if value is None and key in known:
            continue
        if key in known:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= flatten(kind, value, key + ".")
        elif key == "data" and "data.sources" in known:
            flat["data.sources"] = value
        else:
            raise InputError(f"There is no option {key}.{nearest_option(key, list(known))}")
    return flat


def nearest_option(key: str, known: list[str]) -> str:
    """Returns a hint for an unknown key: ours for another trainer's name, the group of a bare name such as `layers`, or
    the nearest spelling.
    """
    if ours := instead_of(key):
        return ours
    in_group = [name for name in known if name.endswith("." + key.lstrip("-").rpartition(".")[2])]
    return f" Did you mean {' or '.join(in_group)}?" if in_group else did_you_mean(key, known)


def build(kind: type[T], *layers: Mapping[str, Any]) -> T:
    """Merges layers of values, of which later ones win, and returns them as checked options."""
    nested: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(kind, layer).items():
            *groups, name = key.split(".")
            table = nested
            for group in groups:
                table = table.setdefault(group, {})
            table[name] = value
    try:
        return kind.model_validate(nested)
    except ValidationError as error:
        known = dict(fields_of(kind))
        problems = dict.fromkeys(_explain(problem, known) for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def _explain(problem: Mapping[str, Any], known: Mapping[str, FieldInfo]) -> str:
    """Returns one of pydantic's errors in words that name the flag."""
    path = [str(part) for part in problem["loc"]]
    key = next(key for key in (".".join(path[:end]) for end in range(len(path), 0, -1)) if key in known)
    if problem["type"] == "value_error":
        return f"{flag(key)}: {problem['ctx']['error']}"
    message = f"{flag(key)}: {problem['input']!r} is not valid. "
    if problem["type"] == "string_pattern_mismatch":
        if key.startswith("slurm."):
            wanted = "one word, as Slurm spells it."
        elif key.endswith("language"):
            wanted = "a language code, such as en or hin_Deva."
        else:
            wanted = str(known[key].description)
        return f"{message}It takes {wanted}"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return f"{message}It takes {', '.join(choices)}.{did_you_mean(str(problem['input']), choices)}"
    return f"{message}{problem['msg'].replace('Input should', 'It should')}."


def config_text(values: Mapping[str, Any]) -> str:
    """Returns the TOML that `read_config` reads back.

    TOML can't hold a byte that is not UTF-8. It is written as a NUL, which no file's name has, and its two hex digits.
    """
    return _STRAY_BYTE.sub(lambda found: f"\\u0000{ord(found[0]) - 0xDC00:x}", tomli_w.dumps(values))


def _with_stray_bytes(value: Any) -> Any:
    """Restores the bytes that `config_text` wrote as a NUL and two hex digits."""
    if isinstance(value, list):
        return list(map(_with_stray_bytes, value))
    if isinstance(value, str):
        return _WRITTEN_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), value)
    return value


def read_config(kind: type[Options], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns a TOML file's options under their dotted keys."""
    file = Path(path).expanduser()
    try:
        content = file.read_bytes()
    except OSError as error:
        hint = did_you_mean(str(file), map(str, file.parent.glob("*.toml")))
        raise InputError(f"Can't read the config file {file}: {error.strerror}.{hint}") from None
    try:
        # Windows writes UTF-16, or UTF-8 with a byte-order mark. The standard library tells those apart for JSON.
        text = content.decode(json.detect_encoding(content))
        values = flatten(kind, tomllib.loads(text if "\n" in text else text.replace("\r", "\n")))
        return {key: _with_stray_bytes(value) for key, value in values.items()}
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid TOML: {error}.\n"
            "Text needs straight quotes (budget = \"10min\"), and a Windows path single ones ('C:\\books')."
        ) from None
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
