"""Makes a smaller model of a trained one, from some of its layers."""

import copy
import re
from typing import Any

import torch
from torch import nn

from lmkiln.config.options import ModelOptions
from lmkiln.models.configs import Config, from_config
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import InputError

_NOTE = "lmkiln_kept_layers"  # On a config, until its model has been loaded.
_DECODER_FIELDS = ("decoder_layers", "num_decoder_layers")


def keep_layers(config: Config, options: ModelOptions) -> None:
    """Changes a base model's config to the smaller model's, and notes on it where the layers come from."""
    if not (options.keep_layers or options.keep_decoder_layers):
        return
    first_field = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    sides = {first_field: options.keep_layers}
    if second_field := next((name for name in _DECODER_FIELDS if getattr(config, name, None)), None):
        sides[second_field] = options.keep_decoder_layers or options.keep_layers
    elif options.keep_decoder_layers:
        raise InputError("--model.keep-decoder-layers is for an encoder-decoder. Give --model.keep-layers.")
    kept = [_numbers(choice, getattr(config, field), field == second_field) for field, choice in sides.items()]
    changes: dict[str, Any] = {field: len(numbers) for field, numbers in zip(sides, kept, strict=True)}
    for name, value in vars(config).items():  # Such as layer_types, which has an entry for each layer.
        if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
            changes[name] = [value[number] for number in kept[0]]
    whole = {name: getattr(config, name) for name in changes}
    config.update(changes | {_NOTE: {"whole": whole, "kept": kept}})


def _numbers(choice: str | None, layers: int, is_second_side: bool) -> list[int]:
    """Half of the layers are evenly spaced, with the first and the last, as in Shleifer and Rush (2020)."""
    if choice is None:
        return list(range(layers))
    if choice == "half":
        count = max(1, layers // 2)
        return [round(place * (layers - 1) / max(1, count - 1)) for place in range(count)]
    numbers = [int(number) for number in choice.split(",")]
    if numbers[-1] >= layers:
        side = "'s decoder" if is_second_side else ""
        advice = "Choose for it with --model.keep-decoder-layers." if is_second_side else "Choose among those."
        raise InputError(f"The base model{side} has the layers 0 to {layers - 1}, and no {numbers[-1]}. {advice}")
    return numbers


def whole_config(config: Config) -> Config:
    """Returns a copy of the config as the base model's files have their layers."""
    whole = copy.deepcopy(config)
    if note := whole.__dict__.pop(_NOTE, None):
        whole.update(note["whole"])
    return whole


@torch.no_grad()
def with_kept_layers(model: Any, config: Config, kind: ModelKind) -> Any:
    """Returns the model that `config` asks for, given the whole one that was loaded by its `whole_config`."""
    if not (note := getattr(config, _NOTE, None)):
        return model
    smaller = copy.deepcopy(model.config)
    smaller.update({name: getattr(config, name) for name in note["whole"]})
    student = from_config(smaller, kind)
    student.generation_config = getattr(model, "generation_config", None)
    stacks = _stacks(student)
    if [len(student.get_submodule(name)) for name in stacks] != list(map(len, note["kept"])):
        raise InputError(f"--model.keep-layers can't tell apart the layers of a {config.model_type} model. Drop it.")
    weights = model.state_dict()
    for name, tensor in student.state_dict().items():
        source = name
        for stack, kept in zip(stacks, note["kept"], strict=True):
            if found := re.fullmatch(rf"{re.escape(stack)}\.(\d+)\.(.+)", name):
                source = f"{stack}.{kept[int(found[1])]}.{found[2]}"
        # Only T5's first layer has the position biases, which serve them all.
        tensor.copy_(weights[source] if source in weights else weights[name])
    return student


def _stacks(model: nn.Module) -> list[str]:
    """Returns the names of the model's outermost lists of modules."""
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    return [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
