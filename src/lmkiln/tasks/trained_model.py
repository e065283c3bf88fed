"""Loads a finished model and its tokenizer, ready to use on a device."""

from pathlib import Path
from typing import NamedTuple

import torch

from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.devices.device import Device
from lmkiln.devices.selection import choose_device
from lmkiln.hub.snapshots import local_folder
from lmkiln.models.builder import Model, are_finite, diverged_error, load_model, quiet_transformers
from lmkiln.models.configs import Config, context_of, read_config
from lmkiln.models.frozen_base import load_to_fit
from lmkiln.models.generation.exported import Facts
from lmkiln.models.kind import ModelKind
from lmkiln.models.onnx_model import OnnxModel, is_onnx_export
from lmkiln.tasks.embed.modules import has_pooling
from lmkiln.tasks.kinds import EMBEDDER, KINDS, config_of_kind, kind_named, kind_of
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


class Loaded(NamedTuple):
    model: Model
    tokenizer: TextTokenizer


def config_at(place: str) -> Config:
    return read_config(local_folder(place, Reporter(), weights=False))


def kind_at(place: str) -> ModelKind:
    if facts := Facts.at(place):
        return kind_named(facts.role)
    config = config_at(place)
    is_backbone = not any("For" in name or "Head" in name for name in config.architectures or ())
    if is_backbone and has_pooling(Path(local_folder(place, Reporter(), weights=False))):
        return EMBEDDER
    if kind := kind_of(config):
        return kind
    raise InputError(
        f"{place} is a {config.model_type} model. lmkiln runs decoders, encoders, classifiers and encoder-decoders."
    )


def wrong_kind(place: str, wanted: ModelKind) -> InputError:
    family = "an exported" if Facts.at(place) else f"a {config_at(place).model_type}"
    return InputError(f"{place} is {family} {kind_at(place).noun}, but this needs {wanted.wanted}.")


def load(place: str, kind: ModelKind, device: str, reporter: Reporter, may_narrow: bool = True) -> Loaded:
    """With `may_narrow`, a model that is too large for the device in fp32 is held in less."""
    if Facts.at(place):
        raise InputError(f"{place} is an export, which can generate. For this, use the model that it was made from.")
    name, _ = choose_device(device)
    with quiet_transformers():
        folder = local_folder(place, reporter, weights=False)
        config = config_of_kind(folder, kind)
        tokenizer = named_tokenizer(folder, reporter, kind.tokenizer)
        if tokenizer.size > config.vocab_size:
            raise InputError(
                f"The tokenizer in {place} has {tokenizer.size} tokens, but its model has room for only "
                f"{config.vocab_size}. They don't belong together."
            )
        folder = local_folder(place, reporter, weights=True)
        reporter.phase("loading the model")
        if is_onnx_export(folder):
            return Loaded(_exported(folder, config, kind, device), tokenizer)
        if may_narrow:
            model, new = load_to_fit(folder, config, kind, Device(name), reporter)
        else:
            model, new = load_model(folder, config, kind)
        if new and kind != EMBEDDER:  # That has no use for BERT's pooler, which is all that it can lack.
            raise InputError(f"The weights in {place} lack its classifier's head. Train it: lmkiln train classify")
        model.to(name).eval().requires_grad_(False)
        if kind.name in KINDS and not _gives_numbers(model, kind):  # Other kinds may need inputs of other shapes.
            raise diverged_error(place, "gives NaN or infinite outputs")
        return Loaded(model, tokenizer)


def _exported(folder: str, config: Config, kind: ModelKind, device: str) -> Model:
    if kind != kind_at(folder):
        raise InputError(f"{folder} is an export of another kind of model. Use the model that it was made from.")
    if device not in ("auto", "cpu"):
        raise InputError("lmkiln runs an ONNX export on the CPU. Leave out --device.")
    return OnnxModel(Path(folder), config).eval()


@torch.no_grad()
def _gives_numbers(model: Model, kind: ModelKind) -> bool:
    """Weights can be finite, and still so large that every output overflows."""
    ids = torch.arange(min(8, context_of(model.config)), device=model.device)[None] % model.config.vocab_size
    sides = {"decoder_input_ids": ids} if kind.is_encoder_decoder else {}
    output = model(input_ids=ids, **sides)
    values = output.last_hidden_state if kind == EMBEDDER else output.logits
    # A model may rule a token out with minus infinity, so only the likeliest are looked at.
    return are_finite([values.amax(-1)])
