"""The README of a model folder. It holds no path of the machine that it was trained on, and no credential."""

import json
import re
import shlex
from pathlib import PureWindowsPath
from typing import Any

from lmkiln import __version__
from lmkiln.config.loader import flag, flatten, keys_naming
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.config.units import format_count, format_seconds
from lmkiln.data.reading.languages import split_language
from lmkiln.hub.names import HUB_NAME
from lmkiln.runs.state import TrainState
from lmkiln.tasks import AllOptions
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import own_code

_DATA = keys_naming(AllOptions, "data")
_PLACES = keys_naming(AllOptions, "data", "validation data", "model")
_NOT_SHOWN = ("task", "data.sources", "out", "dry_run", "launcher", "slurm", "track", "stall_timeout", "code")


def model_card(task: PreparedTask, plan: Plan, state: TrainState, metrics: dict[str, float], device: str) -> str:
    shape, setup, options = plan.model, plan.setup, task.asked
    given = _public(options)
    names = [name for key in _DATA for name in given.get(key, [])]
    threads = setup.describe_threads()
    facts = {
        "Task": plan.task,
        **({"Started from": given["base"]} if options.base else {}),
        "Data": ", ".join(names[:8]) + ", ..." * (len(names) > 8) + f": {task.data.ledger.describe()}",
        "Architecture": f"{shape.arch}, {shape.layers + shape.decoder_layers} layers of width {shape.width}",
        "Parameters": format_count(shape.parameters),
        "Vocabulary": f"{shape.vocab_size:,}",
        "Context": f"{shape.context:,} tokens",
        "Budget": options.budget,
        "Trained on": f"{format_count(state.tokens)} tokens in {state.step:,} steps",
        "Time": format_seconds(state.seconds),
        "Hardware": f"{setup.processes} x " * (setup.processes > 1) + f"{device}{threads}, {setup.precision}",
        **{f"Validation {name.replace('_', ' ')}": f"{value:.4g}" for name, value in metrics.items()},
    }
    rows = "\n".join(f"| {_plain(name)} | {_plain(value)} |" for name, value in facts.items())
    usage = _own_usage(shape.arch) if own_code.is_own(shape.arch) else task.recipe.usage()
    pipeline = f"pipeline_tag: {task.spec.pipeline}\n" if task.spec.pipeline else ""
    card = f"""---
library_name: transformers
{pipeline}tags: [lmkiln]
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


def _public(options: TrainOptions) -> dict[str, Any]:
    given = flatten(AllOptions, options.model_dump(exclude_unset=True))
    for key in given.keys() & set(_PLACES):
        given[key] = list(map(_bare, given[key])) if isinstance(given[key], list) else _bare(given[key])
    return given | {key: own_code.short(given[key]) for key in ("task", "model.arch") if key in given}


def _bare(place: str) -> str:
    """A Hub name whole, and of a path or URL only its last part."""
    language, place = split_language(place)
    is_hub_name = HUB_NAME.fullmatch(place.removeprefix("hf://datasets/"))
    path = re.sub(r"^[\w+.-]+://([^/]*@)?|[?#].*", "", place, flags=re.DOTALL) if "://" in place else place
    return f"{language}=" * bool(language) + (place if is_hub_name else PureWindowsPath(path).name)


def _command(given: dict[str, Any]) -> str:
    words = [
        "lmkiln",
        "train",
        given["task"],
        *(f"./{x}" if x.startswith("-") else x for x in given.get("data.sources", [])),
    ]
    for key, value in given.items():
        group, dot, name = key.rpartition(".")
        if key in _NOT_SHOWN or group in _NOT_SHOWN or value in ([], {}):
            continue
        if isinstance(value, bool):
            words.append(flag(key if value else f"{group}{dot}no_{name}"))
        else:
            values = [f"{k}={json.dumps(x)}" for k, x in value.items()] if isinstance(value, dict) else value
            words += [flag(key), *map(str, values if isinstance(values, list) else [values])]
    return shlex.join(words)


def _own_usage(arch: str) -> str:
    place, _, name = arch.rpartition(":")
    return f"""from transformers import PreTrainedTokenizerFast

from {place.removesuffix(".py")} import {name}  # Its code is not in this folder.

tokenizer, model = PreTrainedTokenizerFast.from_pretrained("."), {name}.from_pretrained(".")
print(model.num_parameters(), tokenizer.tokenize("Once"))"""


def _plain(text: str) -> str:
    """A file's name must not become markup."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
