"""Writes a model folder that stock transformers loads anywhere, offline."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.files import read_json, staged, write_json
from lmkiln.models.building import Model
from lmkiln.models.lora import has_adapters, merged_weights


def save_model(
    model: Model,
    tokenizer: TextTokenizer,
    card: str,
    folder: Path,
    add_files: Callable[[Path], None],
    weights: dict[str, Tensor] | None = None,
) -> None:
    """`weights` stand in for those of a model that is split between ranks."""
    with staged(folder) as staging:
        model.save_pretrained(staging, state_dict=merged_weights(model, weights) if has_adapters(model) else weights)
        tokenizer.copy_to(staging)
        add_files(staging)
        config = read_json(staging / "config.json")
        config["architectures"] = [name.removeprefix("FSDP") for name in config["architectures"]]
        if base := (config.get("rope_parameters") or {}).get("rope_theta"):
            config["rope_theta"] = base  # transformers 4, and runtimes that follow it, otherwise assume 10,000.
        write_json(staging / "config.json", config)
        (staging / "README.md").write_bytes(card.encode())
