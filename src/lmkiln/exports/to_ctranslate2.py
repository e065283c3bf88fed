"""Decoders and encoder-decoders for CTranslate2, through its own converter."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lmkiln.data.tokenizers.frames import Framing
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.exports.probe import Probe
from lmkiln.models.builder import Model
from lmkiln.models.configs import Config, context_of, own_class_of
from lmkiln.models.generation.decoder import StockDecoder
from lmkiln.models.generation.exported import FACTS_FILE, ExportedDecoder, ExportedTranslator, Facts
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json, write_json

WEIGHT_TYPES = ("f32", "f16", "int8")
_FAMILIES = (
    *(
        "qwen3",
        "qwen2",
        "llama",
        "mistral",
        "gpt2",
        "gpt_neox",
        "gptj",
        "opt",
        "bloom",
        "falcon",
        "phi3",
        "gemma",
        "gemma2",
    ),
    *("gemma3_text", "mbart", "bart", "marian", "m2m_100", "pegasus", "t5", "mt5", "umt5", "t5gemma"),
)


def obstacle(config: Config, tokenizer: TextTokenizer, model_kind: ModelKind) -> str | None:
    if not model_kind.generates:
        return "lmkiln writes it for decoders and encoder-decoders"
    if config.model_type not in _FAMILIES or own_class_of(config):
        return f"it has no {own_class_of(config) or config.model_type} models"
    return None


def _narrow_to_seven_bits(variables: dict[str, Any]) -> None:
    """x86 CPUs without VNNI add pairs of int8 products in 16 bits, which weights beyond 64 can overflow."""
    for name, variable in variables.items():
        if f"{name}_scale" in variables and getattr(variable, "dtype", None) == "int8":
            weights, scales = variable.numpy(), variables[f"{name}_scale"].numpy()
            weights[...] = np.rint(weights / 2)
            scales /= 2


def write(place: str, model: Model, tokenizer: TextTokenizer, model_kind: ModelKind, kind: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    config, is_decoder = model.config, not model.config.is_encoder_decoder
    names = [tokenizer.spelling(n) or f"<unused {n}>" for n in range(len(model.get_output_embeddings().weight))]
    end = names[tokenizer.end_id]
    vocabulary = SimpleNamespace(
        get_vocab=lambda: {name: number for number, name in enumerate(names)},
        convert_ids_to_tokens=names.__getitem__,
        bos_token=names[tokenizer.start_id],
        eos_token=end,
        pad_token=names[tokenizer.pad_id],
        unk_token=end if tokenizer.unknown_id is None else names[tokenizer.unknown_id],
    )
    if config.model_type in ("mbart", "bart", "pegasus"):  # Their configs no longer say.
        config.normalize_before = config.model_type != "bart"

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *_: Any, **_named: Any) -> Model:
            return model

        def load_tokenizer(self, *_: Any, **_named: Any) -> Any:
            return vocabulary

    try:
        if (spec := Converter(place)._load()) is None:  # Its convert() has no hook between quantizing and saving.
            raise NotImplementedError("it doesn't know the family")
        spec.validate()
        spec.optimize({"f32": "float32", "f16": "float16"}.get(kind, kind))
        _narrow_to_seven_bits(spec.variables())
        folder.mkdir(exist_ok=True)
        spec.save(str(folder))
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise InputError(f"CTranslate2 can't convert this {config.model_type} model: {error}") from error
    settings = read_json(folder / "config.json")
    if not is_decoder and config.model_type != "marian":
        # Where directions start from different tokens, each call gives its own.
        starts = {frame.prompt[0] for frame in Framing.of(tokenizer.folder).frames}
        settings["decoder_start_token"] = names[starts.pop()] if len(starts) == 1 else None
        write_json(folder / "config.json", settings)
    tokenizer.copy_to(folder)
    facts = Facts(
        role=model_kind.name,
        context=context_of(config),
        vocab_size=len(names),
        stops=sorted(StockDecoder(model, tokenizer).stops),
        chats=getattr(config, "lmkiln_chats", True),
    )
    write_json(folder / FACTS_FILE, facts.model_dump())


def log_probabilities(folder: Path, probe: Probe) -> np.ndarray:
    if not (frame := probe.frame):
        return np.concatenate(ExportedDecoder(folder, "cpu").token_scores(probe.rows))
    return np.concatenate(ExportedTranslator(folder, "cpu").token_scores([(frame, row, row) for row in probe.rows]))
