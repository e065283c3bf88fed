"""The kinds of value that options take, and how each is read."""

import codecs
import json
import os
import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from lmkiln.config.hardware import parse_cards, parse_hardware
from lmkiln.config.languages import LANGUAGE_PATTERN
from lmkiln.config.limits import MAX_NUMBER, at_most
from lmkiln.config.units import parse_count, parse_duration
from lmkiln.util.own_code import name_of


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def listed(value: Any) -> Any:
    """Returns a list, so that `0.9 0.95` and `0.9,0.95` mean the same."""
    parts: list[Any] = []
    for item in as_list(value):
        parts += item.split(",") if isinstance(item, str) else [item]
    return parts


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number, not true or false.")
    return parse_count(value) if isinstance(value, str) else value


def _bytes(value: Any) -> Any:
    """Parses a size such as 500MB or 4GB."""
    if isinstance(value, str):
        value = value.strip().upper().removesuffix("B").replace("G", "B")  # A count spells a billion B.
    return _count(value)


def _duration(value: Any) -> str:
    """Checks an amount with a unit, and returns it as text."""
    parse_duration(str(value))
    return str(value).strip()


def hardware(text: str) -> str:
    """Checks the name of a device, and returns it as it was given."""
    parse_hardware(text)
    return text


def cards(text: str) -> str:
    """Checks the name of GPUs to plan for, and returns it as it was given."""
    parse_cards(text)
    return text


def bits(count: int) -> int:
    if count not in (4, 16):
        raise ValueError("give 4, or 16 for the base model's own precision.")
    return count


def timeout(value: Any) -> str:
    """Checks a time, in which a bare number means seconds."""
    text = str(value).strip()
    if text.replace(".", "", 1).isdigit():
        text += "s"
    if not parse_duration(text).is_time:
        raise ValueError(f"{text!r} is not a time. Write it like 90s or 10min.")
    return text


def slurm_time(value: Any) -> str:
    """Checks a time, which may also be as Slurm writes it: [DAYS-]HOURS:MINUTES:SECONDS."""
    if parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(value).strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
        value = f"{86400 * days + 3600 * hours + 60 * minutes + seconds}s"
    return timeout(_duration(value))


def class_name(value: Any) -> Any:
    """Returns the name that a class can be loaded by. Any other value stays as it is."""
    return name_of(value) if isinstance(value, type) else value


def warmup(value: Any) -> Any:
    """Checks a warm-up: a share of the budget, or an amount with a unit."""
    try:
        share = float(value)
    except (TypeError, ValueError):
        return _duration(value)
    if not 0 <= share < 1:
        raise ValueError(f"give a share of the budget below 1, such as 0.05, or a unit, such as {value}steps.")
    return share


def encoding_name(name: str) -> str:
    """Returns Python's own name for a text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Common ones are utf-8, utf-16 and cp1252.") from None
    return codecs.lookup(name).name


def assignments(value: Any) -> Any:
    """Parses KEY=VALUE pairs. A value is JSON where it can be, and text otherwise."""
    if isinstance(value, dict):
        return value
    fields = {}
    for item in as_list(value):
        key, equals, text = str(item).partition("=")
        if not equals:
            raise ValueError(f"{item!r} is not of the form KEY=VALUE.")
        try:
            fields[key] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            fields[key] = text
    return fields


def _names(value: Any) -> Any:
    """Returns a list of names, or a number, as the text that a flag would give."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


def frozen(value: Any) -> int | str:
    """Checks what is to be frozen: a number of layers, or names of parts."""
    text = str(_names(value)).strip()
    if text.isdecimal():
        return int(text)
    if not set(text.split(",")) < set(MODEL_PARTS):
        raise ValueError(f"give a number of layers, or one or two of {', '.join(MODEL_PARTS)}, with a comma between.")
    return text


def layer_numbers(value: Any) -> str:
    """Checks a choice of layers: `half`, or rising numbers from 0."""
    text = str(_names(value)).replace(" ", "")
    numbers = [int(part) for part in text.split(",") if part.isdecimal()]
    if text != "half" and (len(numbers) <= text.count(",") or numbers != sorted(set(numbers))):
        raise ValueError("give half, or the layers' numbers from 0 in rising order, such as 0,2,5.")
    return text


def percentages(value: Any) -> str:
    """Checks three percentages, such as 80/10/10."""
    parts = str(value).strip().split("/")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts) or sum(map(int, parts)) != 100:
        raise ValueError(f"{value!r} is not three percentages that add up to 100, such as 80/10/10.")
    return "/".join(parts)


Location = Annotated[str, BeforeValidator(_path), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Count = Annotated[int, BeforeValidator(_count), Field(gt=0), at_most(MAX_NUMBER)]
Column = Annotated[str, BeforeValidator(_names)]
Amount = Annotated[str, BeforeValidator(_duration)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Control = Annotated[float, Field(ge=0, le=2)]
Bytes = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Code = Locations
Launcher = Literal["local", "inline", "slurm"]
Parallel = Literal["auto", "ddp", "fsdp"]
SlurmWord = Annotated[str, BeforeValidator(_names), Field(pattern=r"^[\w.,:@&|*()\[\]-]+$")]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Language = Annotated[str, Field(pattern=LANGUAGE_PATTERN)]
TextMetric = Literal["bleu", "chrf", "rouge", "sari"]
TextMetrics = Annotated[list[TextMetric], BeforeValidator(listed)]
MODEL_PARTS = ("encoder", "decoder", "embeddings")
TRAINED_TOKENIZERS = ("bpe", "wordpiece", "unigram")
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "llmc", "uint16", "int32"]


def takes_list(field: FieldInfo) -> bool:
    """Tells whether an option's one value is a list, or a table that may be given as one."""

    def is_list(annotation: Any) -> bool:
        origin = get_origin(annotation)
        return origin in (list, dict) or (origin is not Literal and any(map(is_list, get_args(annotation))))

    return is_list(field.annotation)


def option(default: Any, help: str, names: Literal["data", "validation data", "model"] | None = None) -> Any:
    """Declares an option. If its values are paths or names of things to read, `names` says of what."""
    return Field(default=default, description=help, json_schema_extra={"names": names} if names else None)


class Options(BaseModel):
    """The base of every group of options. It refuses unknown keys, and can't be changed once made."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
