"""Writes decoders and encoder-decoders for CTranslate2, through its own converter."""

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

WEIGHT_TYPES = ("f32", "f16", "int8")  # The first is the default.
_QUANTIZATIONS = {"f32": "float32", "f16": "float16", "int8": "int8"}
_DECODERS = "qwen3 qwen2 llama mistral gpt2 gpt_neox gptj opt bloom falcon phi3 gemma gemma2 gemma3_text"
_ENCODER_DECODERS = "mbart bart marian m2m_100 pegasus t5 mt5 umt5 t5gemma"
_FAMILIES = (*_DECODERS.split(), *_ENCODER_DECODERS.split())


def why_unsupported(config: Config, tokenizer: TextTokenizer, model_kind: ModelKind) -> str | None:
    """Returns the reason why this format can't hold the model, or None if it can."""
    if not model_kind.generates:
        return "lmkiln writes it for decoders and encoder-decoders"
    if config.model_type not in _FAMILIES or own_class_of(config):
        return f"it has no {own_class_of(config) or config.model_type} models"
    return None


def _narrow_to_seven_bits(variables: dict[str, Any]) -> None:
    """Halves every int8 weight, and its scale with it.

    x86 CPUs without VNNI add pairs of int8 products in 16 bits, which weights beyond 64 can overflow.
    """
    for name, variable in variables.items():
        if f"{name}_scale" in variables and getattr(variable, "dtype", None) == "int8":
            weights = variable.numpy()
            scales = variables[f"{name}_scale"].numpy()
            weights[...] = np.rint(weights / 2)
            scales /= 2


def write(model: Model, tokenizer: TextTokenizer, model_kind: ModelKind, weight_type: str, folder: Path) -> None:
    """Writes the converted model into the folder, with its tokenizer and what lmkiln needs to run it."""
    config = model.config
    vocab_size = len(model.get_output_embeddings().weight)
    spellings = [tokenizer.spelling(number) or f"<unused {number}>" for number in range(vocab_size)]
    try:
        _convert(model, _vocabulary(tokenizer, spellings), weight_type, folder)
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise InputError(f"CTranslate2 can't convert this {config.model_type} model: {error}") from error
    if config.is_encoder_decoder and config.model_type != "marian":
        # Where directions start from different tokens, each call gives its own.
        starts = {frame.prompt[0] for frame in Framing.of(tokenizer.folder).frames}
        settings = read_json(folder / "config.json")
        settings["decoder_start_token"] = spellings[starts.pop()] if len(starts) == 1 else None
        write_json(folder / "config.json", settings)
    tokenizer.copy_to(folder)
    facts = Facts(
        role=model_kind.name,
        context=context_of(config),
        vocab_size=vocab_size,
        stops=sorted(StockDecoder(model, tokenizer).stops),
        chats=getattr(config, "lmkiln_chats", True),
    )
    write_json(folder / FACTS_FILE, facts.model_dump())


def _vocabulary(tokenizer: TextTokenizer, spellings: list[str]) -> SimpleNamespace:
    """Returns as much of a transformers tokenizer as the converter reads, with a token for each row of the model."""
    end = spellings[tokenizer.end_id]
    return SimpleNamespace(
        get_vocab=lambda: {spelling: number for number, spelling in enumerate(spellings)},
        convert_ids_to_tokens=spellings.__getitem__,
        bos_token=spellings[tokenizer.start_id],
        eos_token=end,
        pad_token=spellings[tokenizer.pad_id],
        unk_token=end if tokenizer.unknown_id is None else spellings[tokenizer.unknown_id],
    )


def _convert(model: Model, vocabulary: SimpleNamespace, weight_type: str, folder: Path) -> None:
    """Takes the steps of CTranslate2's public `convert`, and narrows int8 weights between quantizing and saving.

    `convert` has no hook at that point, and only the private `_load` gives the model's spec before it is saved.
    """
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *_: Any, **_named: Any) -> Model:
            return model

        def load_tokenizer(self, *_: Any, **_named: Any) -> Any:
            return vocabulary

    if model.config.model_type in ("mbart", "bart", "pegasus"):  # Their configs no longer say.
        model.config.normalize_before = model.config.model_type != "bart"
    spec = Converter(model.name_or_path)._load()
    if spec is None:
        raise NotImplementedError("it doesn't know the family")
    spec.validate()
    spec.optimize(_QUANTIZATIONS[weight_type])
    _narrow_to_seven_bits(spec.variables())
    folder.mkdir(exist_ok=True)
    spec.save(str(folder))


def log_probabilities(folder: Path, probe: Probe) -> np.ndarray:
    """Scores the probe's rows with the export, in CTranslate2 itself."""
    frame = probe.frame
    if not frame:
        return np.concatenate(ExportedDecoder(folder, "cpu").token_scores(probe.rows))
    return np.concatenate(ExportedTranslator(folder, "cpu").token_scores([(frame, row, row) for row in probe.rows]))
