"""Writes a model folder that stock transformers loads anywhere, offline, and an adapter's folder that peft loads."""

import copy
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.adapter_files import Adapter
from lmkiln.models.adapter_folders import TRAINED_CONFIG
from lmkiln.models.builder import Model
from lmkiln.util.files import read_json, rename, write_json

_SHARD_BYTES = 2**31  # Only one shard of a merged model is in memory at a time.


def write_model(
    model: Model,
    tokenizer: TextTokenizer,
    folder: Path,
    add_files: Callable[[Path], None],
    weights: dict[str, Tensor] | None = None,
) -> None:
    """Fills an empty folder. `weights` stand in for those of a model that is split between ranks."""
    model.save_pretrained(folder, state_dict=weights)
    _complete(folder, tokenizer, add_files)


def write_merged_model(
    model: Model,
    tokenizer: TextTokenizer,
    folder: Path,
    add_files: Callable[[Path], None],
    adapter: Adapter,
    base: Model,
    dtype: torch.dtype,
) -> None:
    """Writes the frozen weights of `base` with the adapter merged in, in this type. No model is changed."""
    shards: list[Path] = []
    for weights in _merged_shards(base, adapter, dtype):
        model.save_pretrained(folder, state_dict=weights)
        shards.append(folder / f"model-{len(shards) + 1:05}.safetensors")
        rename(folder / "model.safetensors", shards[-1])
    _name_shards(folder, shards)
    _complete(folder, tokenizer, add_files)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"dtype": str(dtype).split(".")[1]})


def write_settings(model: Model, tokenizer: TextTokenizer, folder: Path, add_files: Callable[[Path], None]) -> None:
    """Adds to an adapter's folder all of a model folder but the weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    _complete(folder, tokenizer, add_files)
    rename(folder / "config.json", folder / TRAINED_CONFIG)


def _complete(folder: Path, tokenizer: TextTokenizer, add_files: Callable[[Path], None]) -> None:
    tokenizer.copy_to(folder)
    add_files(folder)
    config = read_json(folder / "config.json")
    # Sharding gives the model a class of its own, which nobody else could load.
    config["architectures"] = [name.removeprefix("FSDP") for name in config["architectures"]]
    if base := (config.get("rope_parameters") or {}).get("rope_theta"):
        config["rope_theta"] = base  # transformers 4, and runtimes that follow it, otherwise assume 10,000.
    write_json(folder / "config.json", config)


def _merged_shards(base: Model, adapter: Adapter, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Yields the merged weights in parts. A layer is never divided, because saving may convert its weights together."""
    vocabulary = base.get_input_embeddings(), base.get_output_embeddings()
    tables = {f"{name}.weight" for name, module in base.named_modules() if module in vocabulary}
    state = {name.replace(".base_layer", ""): x for name, x in base.state_dict(keep_vars=True).items()}
    done: dict[int, Tensor] = {}  # Tied weights must stay one tensor.
    shard: dict[str, Tensor] = {}
    names = sorted((name for name in state if ".lora_" not in name), key=_layer_of)
    for _, layer in groupby(names, _layer_of):
        if sum(x.nbytes for x in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard, done = {}, {}
        for name in layer:
            if id(state[name]) not in done:
                weight = adapter.merged(base, name, state[name].detach().cpu())
                may_round = name in tables or name.removesuffix(".weight") in adapter.factors
                done[id(state[name])] = weight.to(dtype) if may_round else _without_loss(weight, dtype)
            shard[name] = done[id(state[name])]
    yield shard


def _layer_of(name: str) -> str:
    """Returns the name of the numbered layer that holds a weight, or "" if none does."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _without_loss(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the weight in this type if that keeps its values. A new head, or a model's own fp32 vectors, stay."""
    if weight.dtype == dtype or not weight.is_floating_point():
        return weight
    narrow = weight.to(dtype)
    return narrow if torch.equal(narrow.to(weight.dtype), weight) else weight


def _name_shards(folder: Path, shards: list[Path]) -> None:
    """Gives the files the names, and the index, that transformers would."""
    if len(shards) == 1:
        rename(shards[0], folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    size = sum(shard.stat().st_size for shard in shards)
    for shard in shards:
        name = f"{shard.stem}-of-{len(shards):05}.safetensors"
        with safe_open(shard, framework="pt") as file:
            places |= dict.fromkeys(file.keys(), name)
        rename(shard, folder / name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})
