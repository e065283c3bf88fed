"""Writes a model folder that stock transformers loads anywhere, offline."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.lora import has_adapters, merged_weights
from lmkiln.util.files import read_json, write_json


def write_model(
    model: Model,
    tokenizer: TextTokenizer,
    folder: Path,
    add_files: Callable[[Path], None],
    weights: dict[str, Tensor] | None = None,
) -> None:
    """Fills an empty folder. `weights` stand in for those of a model that is split between ranks."""
    model.save_pretrained(folder, state_dict=merged_weights(model, weights) if has_adapters(model) else weights)
    tokenizer.copy_to(folder)
    add_files(folder)
    config = read_json(folder / "config.json")
    # Sharding gives the model a class of its own, which nobody else could load.
    config["architectures"] = [name.removeprefix("FSDP") for name in config["architectures"]]
    if base := (config.get("rope_parameters") or {}).get("rope_theta"):
        config["rope_theta"] = base  # transformers 4, and runtimes that follow it, otherwise assume 10,000.
    write_json(folder / "config.json", config)
