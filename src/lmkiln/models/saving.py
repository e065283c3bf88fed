"""Writes a model folder that stock transformers loads anywhere, offline."""

from pathlib import Path

from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.files import read_json, staged, write_json
from lmkiln.models.building import Model
from lmkiln.models.lora import has_adapters, merged_weights


def save_model(model: Model, tokenizer: TextTokenizer, card: str, folder: Path) -> None:
    with staged(folder) as staging:
        model.save_pretrained(staging, state_dict=merged_weights(model) if has_adapters(model) else None)
        tokenizer.copy_to(staging)
        config = read_json(staging / "config.json")
        if base := (config.get("rope_parameters") or {}).get("rope_theta"):
            # transformers 4, and runtimes that follow it, look only here and otherwise assume 10,000.
            write_json(staging / "config.json", config | {"rope_theta": base})
        (staging / "README.md").write_bytes(card.encode())
