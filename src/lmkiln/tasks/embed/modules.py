"""The files of sentence-transformers that say how a text becomes a vector: its prompts, its length and its pooling.

They are read in the layouts of all its versions, and written in the oldest, which every version loads.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkiln.hub.names import explain_loading
from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json, write_json

# Each way of pooling, with its flag in the oldest layout. Several are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_TEXT_SETTINGS = "sentence_bert_config.json"
_UNSUPPORTED_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


@dataclass(frozen=True)
class Modules:
    """Describes what surrounds the transformer. The defaults are sentence-transformers' own for a plain encoder."""

    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    dense: tuple[Path, ...] = ()  # The folders of the linear layers that follow the pooling.
    normalises: bool = False
    dimensions: int | None = None  # If vectors are cut short.
    compares_by_dot_product: bool = False
    length: int | None = None  # The most tokens of a text that are read, if the model's files say.
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Modules":
        """Reads a model folder. A plain model's states are averaged, except that a decoder's last is taken."""
        with explain_loading(str(folder), "model"):
            if not (folder / _MODULES).is_file():
                classes = _json_or_empty(folder / "config.json").get("architectures") or [""]
                return cls(pooling=("lasttoken",) if classes[0].endswith("ForCausalLM") else ("mean",))
            return cls(**_steps_after_the_transformer(folder), **_settings(folder))

    def prompt(self, name: str | None) -> str:
        """Returns the prompt of this name, or with no name the model's default."""
        if name is None:
            return self.prompts.get(self.default_prompt_name or "", "")
        known = {**self.prompts, "query": self.query_prompt, "document": self.document_prompt}
        if name not in known:
            raise InputError(f"This model has no prompt named {name!r}. It has: {', '.join(sorted(known))}.")
        return known[name]

    @property
    def query_prompt(self) -> str:
        return self.prompts.get("query", self.prompt(None))

    @property
    def document_prompt(self) -> str:
        found = [self.prompts[name] for name in ("document", "passage", "corpus") if name in self.prompts]
        return next(filter(None, found), "") if found else self.prompt(None)

    def with_prompts(self, query: str | None, document: str | None) -> "Modules":
        """Returns these modules with both of the prompts for searching named. None leaves one as it is."""
        query = self.query_prompt if query is None else query
        document = self.document_prompt if document is None else document
        prompts = {**self.prompts, "query": query, "document": document}
        return replace(self, prompts=prompts | {name: document for name in ("passage", "corpus") if name in prompts})

    def write(self, folder: Path, width: int) -> None:
        """Adds the files to a model folder. `width` is that of the transformer's states."""
        steps = ["Transformer", "Pooling", *["Dense"] * len(self.dense), *["Normalize"] * self.normalises]
        paths = ["", *(f"{number}_{step}" for number, step in enumerate(steps) if number)]
        listed = [
            {"idx": number, "name": str(number), "path": paths[number], "type": f"sentence_transformers.models.{step}"}
            for number, step in enumerate(steps)
        ]
        write_json(folder / _MODULES, listed)
        (folder / paths[1]).mkdir()
        write_json(folder / paths[1] / "config.json", self._pooling_config(width))
        for source, path in zip(self.dense, paths[2:], strict=False):
            (folder / path).mkdir()
            for file in (source / "config.json", dense_weights(source)):
                shutil.copyfile(file, folder / path / file.name)

        # As in all of lmkiln, a special token's spelling in a text stays text.
        tokenizing = {"do_lower_case": self.lowercases, "tokenizer_args": {"split_special_tokens": True}}
        write_json(folder / _TEXT_SETTINGS, {"max_seq_length": self.length, **tokenizing})
        settings = {"prompts": self.prompts, "default_prompt_name": self.default_prompt_name}
        cut = {"truncate_dim": self.dimensions} if self.dimensions else {}
        write_json(folder / _SETTINGS, {**settings, "similarity_fn_name": "cosine", **cut})

    def _pooling_config(self, width: int) -> dict[str, Any]:
        config: dict[str, Any] = {"word_embedding_dimension": width, "include_prompt": self.pools_prompt}
        if self.pooling != tuple(mode for mode in _POOLING_FLAGS if mode in self.pooling):
            return config | {"pooling_mode": self.pooling}  # The flags can't give another order.
        return config | {flag: mode in self.pooling for mode, flag in _POOLING_FLAGS.items()}


def has_pooling(folder: Path) -> bool:
    """Tells whether sentence-transformers would give one vector for a text with the model in this folder."""
    if not (folder / _MODULES).is_file():
        return False
    with explain_loading(str(folder), "model"):
        return any(_kind_of(module) == "Pooling" for module in read_json(folder / _MODULES))


def dense_weights(folder: Path) -> Path:
    """Returns the file that holds a dense module's weights."""
    preferred = folder / "model.safetensors"
    return preferred if preferred.exists() else folder / "pytorch_model.bin"


def _kind_of(module: dict[str, Any]) -> str:
    """Returns the bare name of one of sentence-transformers' classes, and the whole name of any other."""
    name: str = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _steps_after_the_transformer(folder: Path) -> dict[str, Any]:
    modules = read_json(folder / _MODULES)
    kinds = list(map(_kind_of, modules))
    normalises = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalises]
    if kinds[:2] != ["Transformer", "Pooling"] or any(_kind_of(module) != "Dense" for module in dense):
        raise InputError(
            f"The modules of {folder} are unsupported: {', '.join(kinds)}.\n"
            "Choose a model with a Transformer and a Pooling, and after those at most Dense layers and a Normalize."
        )
    pooling = read_json(folder / modules[1]["path"] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes).difference(_POOLING_FLAGS):
        raise InputError(f"The pooling of {folder} is unsupported: {min(unknown)}. Choose another model.")
    return {
        "pooling": tuple(modes),
        "pools_prompt": pooling.get("include_prompt", True),
        "dense": tuple(folder / module["path"] for module in dense),
        "normalises": normalises,
    }


def _settings(folder: Path) -> dict[str, Any]:
    settings = _json_or_empty(folder / _SETTINGS)
    text = _json_or_empty(min(folder.glob("sentence_*_config.json"), default=folder / _TEXT_SETTINGS))
    unsupported = [name for name in _UNSUPPORTED_SETTINGS if text.get(name)]
    if "message" in text.get("modality_config", ()):
        unsupported.append("a chat template")
    if unsupported:
        raise InputError(f"{folder} reads texts with {unsupported[0]}, which is unsupported. Choose another model.")
    tokenizer_length = _json_or_empty(folder / "tokenizer_config.json").get("model_max_length")
    length = text.get("max_seq_length") or tokenizer_length
    return {
        "dimensions": settings.get("truncate_dim"),
        "compares_by_dot_product": settings.get("similarity_fn_name") == "dot",
        "length": int(length) if length else None,
        "lowercases": bool(text.get("do_lower_case")),
        "prompts": {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()},
        "default_prompt_name": settings.get("default_prompt_name"),
    }


def _json_or_empty(file: Path) -> dict[str, Any]:
    return dict(read_json(file)) if file.is_file() else {}
