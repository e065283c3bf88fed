"""Makes a stock transformers model: new with our initialisation or its own, or loaded from a folder or the Hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lmkiln.config.plan import FilePrecision
from lmkiln.devices.device import DTYPES
from lmkiln.hub.names import explain_loading
from lmkiln.models.adapter_files import Adapter
from lmkiln.models.configs import (
    WIDENED_AS_LOADED,
    Config,
    from_config,
    model_class,
    own_class_of,
    quantization_of,
    read_config,
)
from lmkiln.models.frozen import widen_all_but_frozen_matrices
from lmkiln.models.initialisation import initialise_mbart, initialise_untied
from lmkiln.models.kept_layers import whole_config, with_kept_layers
from lmkiln.models.kind import ModelKind
from lmkiln.models.text_part import TEXT_NAMES, holds_more_than
from lmkiln.util.errors import InputError

Model = Any  # transformers' annotations don't describe what its Auto classes return.


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turns off transformers' warnings and progress bars inside the block."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def output_layer(model: Model) -> Any:
    """Returns the layer that gives the logits: the vocabulary's, or a classifier's last linear layer."""
    return model.get_output_embeddings() or [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def backbone_of(model: Model) -> Any:
    """Returns the model without its head. Llama 4's `base_model` is the whole of it."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


@torch.no_grad()
def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Tells whether every value is finite."""
    # One NaN or infinity spoils a sum, which needs no memory and one wait for the device.
    return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())


def diverged_error(place: str, evidence: str) -> InputError:
    """Returns the error for a model whose training has diverged."""
    return InputError(f"The model in {place} {evidence}: its training has diverged. Train it again at a lower rate.")


def can_start_tuned(config: Config, kind: ModelKind) -> bool:
    """Tells whether lmkiln's tuned initialisation suits this model.

    Except in mBART, it zeroes the output layer, which a tied embedding can't share.
    """
    if own_class_of(config):
        return False
    if config.model_type == "mbart":
        return bool(config.tie_word_embeddings)
    return config.model_type in ("qwen3", "modernbert") and (kind.has_new_head or not config.tie_word_embeddings)


def new_model(config: Config, tuned: bool, seed: int, kind: ModelKind) -> Model:
    """Returns a new model. It is made on the CPU, so that a seed gives the same weights for every device."""
    torch.manual_seed(seed)
    model = from_config(config, kind)
    if tuned:
        model.config.lmkiln_initialisation = "tuned"
        if config.model_type == "mbart":
            initialise_mbart(model)
        else:
            initialise_untied(model, output_layer(model))
    return _with_fused_gelu(model)


def load_model(
    place: str,
    config: Config,
    kind: ModelKind,
    vocab_size: int = 0,
    seed: int = 0,
    frozen_in: FilePrecision | None = None,
) -> tuple[Model, list[Any]]:
    """Returns a trained model in fp32, and those of its parameters that are new, wholly or in part.

    The vocabulary grows to `vocab_size`, for a tokenizer that has gained tokens. Only a classifier's head may be
    missing from the files. If `place` stands for an adapter, that is merged into its base.

    `frozen_in` is for a model that will get adapters. Its matrices are then in that precision, for `frozen.hold`.
    An earlier adapter is not merged, and the weights that it holds whole count as new.
    """
    torch.manual_seed(seed)
    wanted = config
    config = whole_config(config)
    source = config.__dict__.pop("lmkiln_adapter", None)
    if source:
        place = source["base_folder"]
        vocab_size = max(vocab_size, config.vocab_size)
        of_base = read_config(place)
        config.vocab_size = of_base.vocab_size
        if quantization_of(of_base):
            config.quantization_config = quantization_of(of_base)
    if quantization_of(config).get("quant_method") in WIDENED_AS_LOADED:
        config.quantization_config["dequantize"] = True
    model, new_names = _from_files(place, config, kind, DTYPES[frozen_in or "fp32"])
    new = [parameter for name, parameter in model.named_parameters() if name in new_names]
    head = list(output_layer(model).parameters()) if kind.has_new_head else []
    if not are_finite(_size_of(weight, is_head=any(weight is each for each in head)) for weight in model.parameters()):
        raise diverged_error(place, "has weights that are NaN, infinite or absurdly large")
    if vocab_size > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, vocab_size)
        new += vocabulary_parameters(model)
    widen_all_but_frozen_matrices(model, also=[*new, *head])
    if source:
        whole = Adapter.read(source["folder"]).apply_to(model, merges=not frozen_in, may_drop_head=kind.has_new_head)
        new = list({*new, *whole} if frozen_in else set(new) - set(whole))
    return _with_fused_gelu(with_kept_layers(model, wanted, kind)), new


def vocabulary_parameters(model: Model) -> list[Any]:
    """Returns the parameters of the embedding and the output layer."""
    return [*model.get_input_embeddings().parameters(), *output_layer(model).parameters()]


def _from_files(place: str, config: Config, kind: ModelKind, dtype: torch.dtype) -> tuple[Model, set[str]]:
    """Returns the model, and the names of the weights that its files lack."""
    with explain_loading(place, "model"):
        is_text_part = holds_more_than(place, config)
        model, report = model_class(config, kind).from_pretrained(
            place,
            config=config,
            dtype=dtype,
            key_mapping=TEXT_NAMES if is_text_part else None,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=kind.has_new_head,
        )
        new_names = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        lacking = new_names
        if kind.has_new_head:
            backbone = model.base_model_prefix + "."
            lacking = {name for name in new_names if name.startswith(backbone) and "pooler" not in name}
        if lacking:
            raise ValueError(f"its weights lack {min(lacking)}")
    if is_text_part:
        model._weight_conversions = None  # Or saving would give the weights their names in the whole model.
        if output := model.get_output_embeddings():  # The two configs may disagree, and the files decide.
            model.config.tie_word_embeddings = output.weight is model.get_input_embeddings().weight
    return model, new_names


def _size_of(weight: Tensor, is_head: bool) -> Tensor:
    """Returns a number that is finite unless the weights are ruined.

    A norm overflows from weights of about 1e19. Only a score's output layer, in the user's units, may be so large.
    """
    if is_head or weight.dtype == torch.float16:  # In fp16, the norm of sound weights can overflow.
        return weight.amax().float() if weight.numel() else weight.sum().float()
    size: Tensor = weight.norm().float()
    return size


@torch.no_grad()
def _grow_vocabulary(model: Model, size: int) -> None:
    """Resizes the embedding and the output layer.

    transformers takes every T5 for tied, and its resizing alone would throw away the output layer of one that is not.
    """
    output = model.get_output_embeddings()
    untied = None
    if output and output.weight is not model.get_input_embeddings().weight:
        untied = output.weight.clone()
    model.resize_token_embeddings(size)
    output = model.get_output_embeddings()
    if untied is not None and output.weight is model.get_input_embeddings().weight:
        output.weight = nn.Parameter(torch.cat([untied, untied.mean(0).expand(size - len(untied), -1)]))


def _with_fused_gelu(model: Model) -> Model:
    """Replaces GPT-2's activation, which is written out as eight operations, by the same function as one."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))
    return model
