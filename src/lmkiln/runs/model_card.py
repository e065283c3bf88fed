"""Writes the README of a model folder. It holds no path of the machine that trained the model, and no credential."""

import json
import math
import re
import shlex
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from lmkiln import __version__
from lmkiln.config.languages import base_language, split_language
from lmkiln.config.loader import flag, flatten, keys_naming
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import format_count, format_seconds
from lmkiln.data.tokenizers.frames import Framing
from lmkiln.hub.names import HUB_NAME
from lmkiln.runs.state import TrainState
from lmkiln.tasks import AllOptions
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import own_code

_DATA_OPTIONS = keys_naming(AllOptions, "data")
_PATH_OPTIONS = keys_naming(AllOptions, "data", "validation data", "model")
_MOST_DATA_NAMES = 8  # More would swamp the table, and the command has them all.
_NOT_SHOWN = ("task", "data.sources", "out", "dry_run", "launcher", "slurm", "track", "stall_timeout", "code")


def model_card(task: PreparedTask, plan: Plan, state: TrainState, metrics: dict[str, float], device: str) -> str:
    """Returns the card as Markdown: a table of facts, code that uses the model, and the command that trains it."""
    given = _public_options(task.asked)
    facts = _facts(task, given, plan, state, device)
    facts |= {f"Validation {name.replace('_', ' ')}": f"{value:.4g}" for name, value in metrics.items()}
    rows = "\n".join(f"| {_escaped(name)} | {_escaped(value)} |" for name, value in facts.items())
    arch = plan.model.arch
    usage = _own_usage(arch) if own_code.is_own(arch) else task.recipe.usage(plan.model.context)
    card = f"""---
{_metadata(task, given, metrics)}
---

# A language model trained with lmkiln

| | |
|---|---|
{rows}

To use it, from inside this folder:

{_fenced("python", usage)}

To train it again with lmkiln {__version__}, with the data at hand:

{_fenced("sh", _command(given))}
"""
    return card.encode(errors="replace").decode()  # A file's name may not be UTF-8.


def _metadata(task: PreparedTask, given: dict[str, Any], metrics: dict[str, float]) -> str:
    """Returns the YAML that the Hub reads, with a line of JSON for each field."""
    spec = task.spec
    scores = {name: metrics[name] for name in (*spec.scores, "loss") if math.isfinite(metrics.get(name, math.nan))}
    result = {
        "task": {"type": spec.pipeline or "other"},
        "dataset": {"name": "Validation data", "type": "custom", "split": "validation"},
        "metrics": [{"type": name, "value": round(value, 4)} for name, value in scores.items()],
    }
    fields = {
        "library_name": spec.library,
        "pipeline_tag": spec.pipeline,
        "tags": ["lmkiln"],
        **_inherited(task.asked.base),
        "model-index": scores and [{"name": "model", "results": [result]}],
    }
    frames = Framing.of(task.data.tokenizer.folder).frames
    languages = [given.get("language"), *(code for frame in frames for code in (frame.source, frame.target))]
    if any(languages):
        fields["language"] = list(dict.fromkeys(base_language(code) for code in languages if code))
    return "\n".join(f"{name}: {json.dumps(value, default=str)}" for name, value in fields.items() if value)


def _inherited(base: str | None) -> dict[str, Any]:
    """Returns the base's name on the Hub. Of a local base, it returns what its own card says of its origin."""
    if not base:
        return {}
    if not Path(base).exists():
        return {"base_model": base.partition("@")[0]} if HUB_NAME.fullmatch(base) else {}
    from huggingface_hub import metadata_load

    for card in (Path(base) / "README.md", Path(base) / "model" / "README.md"):
        with suppress(Exception):  # A card is someone's own text, and no reason to lose a model.
            fields = metadata_load(card) or {}
            return {name: fields[name] for name in ("base_model", "license", "language") if name in fields}
    return {}


def _facts(task: PreparedTask, given: dict[str, Any], plan: Plan, state: TrainState, device: str) -> dict[str, str]:
    names = [name for key in _DATA_OPTIONS for name in given.get(key, [])]
    if len(names) > _MOST_DATA_NAMES:
        names[_MOST_DATA_NAMES:] = ["..."]
    hardware = f"{device}{plan.setup.describe_threads()}, {plan.setup.precision}"
    if plan.setup.processes > 1:
        hardware = f"{plan.setup.processes} x {hardware}"
    facts = {"Task": plan.task}
    if task.asked.base:
        facts["Started from"] = given["base"]
    shape = plan.model
    return facts | {
        "Data": f"{', '.join(names)}: {task.data.ledger.describe()}",
        "Architecture": f"{shape.arch}, {shape.layers + shape.decoder_layers} layers of width {shape.width}",
        "Parameters": format_count(shape.parameters),
        "Vocabulary": f"{shape.vocab_size:,}",
        "Context": f"{shape.context:,} tokens",
        "Budget": task.asked.budget,
        "Trained on": f"{format_count(state.tokens)} tokens in {state.step:,} steps",
        "Time": format_seconds(state.seconds),
        "Hardware": hardware,
    }


def _public_options(options: TrainOptions) -> dict[str, Any]:
    """Returns the options that the user gave, by dotted key, with every path cut down to its last part."""
    given = flatten(AllOptions, options.model_dump(exclude_unset=True))
    for key in given.keys() & set(_PATH_OPTIONS):
        given[key] = list(map(_bare, given[key])) if isinstance(given[key], list) else _bare(given[key])
    return given | {key: own_code.short(given[key]) for key in ("task", "model.arch") if key in given}


def _bare(place: str) -> str:
    """Returns a Hub name whole, and of a path or URL only its last part."""
    language, place = split_language(place)
    if not HUB_NAME.fullmatch(place.removeprefix("hf://datasets/")):
        if "://" in place:  # The scheme, any user and password, and the query go.
            place = re.sub(r"^[\w+.-]+://([^/]*@)?|[?#].*", "", place, flags=re.DOTALL)
        place = PureWindowsPath(place).name  # This splits at both kinds of slash.
    return f"{language}={place}" if language else place


def _command(given: dict[str, Any]) -> str:
    """Returns the `train` command that gives these options."""
    words = ["lmkiln", "train", given["task"]]
    words += [f"./{source}" if source.startswith("-") else source for source in given.get("data.sources", [])]
    for key, value in given.items():
        group, dot, name = key.rpartition(".")
        if key in _NOT_SHOWN or group in _NOT_SHOWN or value in ([], {}):
            continue
        if isinstance(value, bool):
            words.append(flag(key if value else f"{group}{dot}no_{name}"))
        elif isinstance(value, dict):
            words += [flag(key), *(f"{field}={json.dumps(setting)}" for field, setting in value.items())]
        elif isinstance(value, list):
            words += [flag(key), *map(str, value)]
        else:
            words += [flag(key), str(value)]
    return shlex.join(words)


def _own_usage(arch: str) -> str:
    """Returns Python that loads a model whose class is the user's own."""
    place, _, name = arch.rpartition(":")
    return f"""from transformers import PreTrainedTokenizerFast

from {place.removesuffix(".py")} import {name}  # Its code is not in this folder.

tokenizer, model = PreTrainedTokenizerFast.from_pretrained("."), {name}.from_pretrained(".")
print(model.num_parameters(), tokenizer.tokenize("Once"))"""


def _escaped(text: str) -> str:
    """Returns the text on one line and escaped, so that a file's name can't become markup."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))


def _fenced(language: str, code: str) -> str:
    """Returns a block of code, with a fence longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
