"""Lets an adapter's folder stand wherever a model is named. It imports no torch.

Most of lmkiln reads only a model's config and tokenizer, which an adapter's folder may lack. So those are gathered in
a small folder in the cache, whose config says where the weights are.
"""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import BOOKKEEPING, Manifest
from lmkiln.hub.names import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, explain_loading, locate
from lmkiln.hub.snapshots import SETTINGS_ENDINGS, is_on_hub, local_folder, pin
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import checksum, read_json, staged, write_json

# The trained model's config. Under the usual name, transformers would look for a whole model's weights beside it.
TRAINED_CONFIG = "lmkiln_config.json"
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings)\.weight$")
_FURTHER_PARTS = "[0-9]_*/*.*"  # Those of a sentence-transformers model, such as 1_Pooling/config.json.
_NOT_GATHERED = ("config.json", TRAINED_CONFIG, ADAPTER_SETTINGS, "trainer_state.json", *BOOKKEEPING)


def with_its_base(place: str, reporter: Reporter) -> str | None:
    """Returns a model folder that stands for the adapter at `place` on its base, or None if that is no adapter."""
    if not _is_adapter(place, reporter):
        return None
    adapter = Path(local_folder(place, reporter, weights=True)).absolute()
    base_name = _base_name(place, adapter)
    base = Path(local_folder(base_name, reporter, weights=True)).absolute()
    if not (base / "config.json").exists():
        raise InputError(f"The base of the adapter {place} is {base_name}, which is not a whole model.")
    has_tokenizer = (adapter / "tokenizer_config.json").exists()
    files = _small_files(base, "generation_config.json" if has_tokenizer else "*") | _small_files(adapter, "*")
    files |= {f"{file.parent.name}/{file.name}": file for file in sorted(adapter.glob(_FURTHER_PARTS))}
    with explain_loading(place, "adapter"):
        config = _config(adapter, base)
    source = {"folder": str(adapter), "base_folder": str(base), "base_name": base_name}
    config["lmkiln_adapter"] = source

    def make(folder: Path) -> Manifest:
        for name, file in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with staged(folder / name) as staging:
                staging.write_bytes(file.read_bytes())
        write_json(folder / "config.json", config)
        return {}

    key = [config, {name: checksum(file) for name, file in files.items()}]
    return str(cached("model", key, f"the settings of the adapter {place}", make, reporter)[0])


def _config(adapter: Path, base: Path) -> dict[str, Any]:
    """Returns the trained model's config. peft saves none, but it saves an embedding that has grown."""
    is_ours = (adapter / TRAINED_CONFIG).exists()
    config: dict[str, Any] = read_json(adapter / TRAINED_CONFIG if is_ours else base / "config.json")
    if not is_ours and (adapter / ADAPTER_WEIGHTS).exists():
        with safe_open(adapter / ADAPTER_WEIGHTS, framework="numpy") as file:
            for name in filter(_EMBEDDING.search, file.keys()):
                config.get("text_config", config)["vocab_size"] = file.get_slice(name).get_shape()[0]
    return config


def _is_adapter(place: str, reporter: Reporter) -> bool:
    names = pin(place, "model", reporter).files if is_on_hub(place) else [file.name for file in Path(place).glob("*")]
    has_weights = any(name.startswith(("model", "pytorch_model")) for name in names) and "config.json" in names
    return ADAPTER_SETTINGS in names and not has_weights


def _base_name(place: str, adapter: Path) -> str:
    """Returns the folder or the Hub name, with any revision, of the model that the adapter was trained on."""
    with explain_loading(place, "adapter"):
        settings: dict[str, Any] = read_json(adapter / ADAPTER_SETTINGS)
        name = settings.get("base_model_name_or_path")
    advice = f"Give its place as base_model_name_or_path in {adapter / ADAPTER_SETTINGS}."
    if not name or not isinstance(name, str):
        raise InputError(f"The adapter {place} doesn't name its base model.\n{advice}")
    try:
        found = locate(name, "model")
    except InputError:
        raise InputError(f"The adapter {place} needs its base model, which is no longer at {name}.\n{advice}") from None
    return f"{found}@{settings['revision']}" if is_on_hub(found) and settings.get("revision") else found


def _small_files(folder: Path, pattern: str) -> dict[str, Path]:
    """Returns the tokenizer's files and other settings, by name."""
    names = (file.name for file in sorted(folder.glob(pattern)) if file.name.endswith(SETTINGS_ENDINGS))
    wanted = (name for name in names if not (name in _NOT_GATHERED or name[0] == "." or name.endswith(".index.json")))
    return {name: folder / name for name in wanted}
