"""Makes a stock transformers model: new with our initialisation or its own, or loaded from a folder or the Hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lmkiln.hub.names import explain_loading
from lmkiln.models.configs import Config, from_config, model_class, own_class_of
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import InputError

Model = Any  # transformers' annotations don't describe what its Auto classes return.

_BLOCK_OUTPUTS = ("o_proj", "down_proj", ".Wo")
_NEIGHBOUR_PULL = 8.0  # What the biases add to the attention score of the position that a head is aimed at.


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def output_layer(model: Model) -> Any:
    """The vocabulary's, or a classifier's last."""
    return model.get_output_embeddings() or [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


@torch.no_grad()
def are_finite(tensors: Iterable[Tensor]) -> bool:
    """One NaN or infinity spoils a sum, which needs no memory and one wait for the device."""
    return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())


def ruined(place: str, evidence: str) -> InputError:
    return InputError(f"The model in {place} {evidence}: its training has diverged. Train it again at a lower rate.")


def can_start_tuned(config: Config, kind: ModelKind) -> bool:
    """Except in mBART, the tuned initialisation zeroes the output layer, which a tied embedding can't share."""
    if own_class_of(config):
        return False
    if config.model_type == "mbart":
        return bool(config.tie_word_embeddings)
    return config.model_type in ("qwen3", "modernbert") and (kind.has_new_head or not config.tie_word_embeddings)


def new_model(config: Config, tuned: bool, seed: int, kind: ModelKind) -> Model:
    """On the CPU, so that a seed gives the same weights for every device."""
    torch.manual_seed(seed)
    model = from_config(config, kind)
    if tuned:
        model.config.lmkiln_initialisation = "tuned"
        (_initialise_mbart if config.model_type == "mbart" else _initialise)(model)
    return _with_fused_gelu(model)


@torch.no_grad()
def _initialise(model: Model) -> None:
    """Every block starts as the identity and the output as uniform, so full rates are safe from step one."""
    output = output_layer(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_()
        elif name.endswith(_BLOCK_OUTPUTS) or module is output:
            module.weight.zero_()
        elif isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    if model.config.model_type == "modernbert" and model.config.attention_bias:
        _aim_heads_at_neighbours(model)


@torch.no_grad()
def _initialise_mbart(model: Model) -> None:
    """Blocks start as the identity, and positions as waves, so that nearby ones are alike from the start."""
    width = model.config.d_model
    deviation = 0.7 * width**-0.5
    for name, module in model.named_modules():
        if name.endswith(("out_proj", "fc2")):
            module.weight.zero_()
        elif isinstance(module, nn.Linear) and module is not model.lm_head:
            module.weight.normal_(std=module.in_features**-0.5)
    model.model.shared.weight.normal_(std=deviation)
    for side in (model.model.encoder, model.model.decoder):
        positions = side.embed_positions.weight
        angles = torch.arange(len(positions))[:, None] * 200 ** -torch.linspace(0, 1, width // 2) * 1.5
        positions.copy_(1.4 * deviation * torch.cat([angles.sin(), angles.cos()], 1))
    # Otherwise the tied output layer would begin by predicting its own input.
    model.model.decoder.layer_norm.weight[::2] = -1


def _aim_heads_at_neighbours(model: Model) -> None:
    """A masked position has nothing of its own to go on, so a new encoder idles until its heads find those nearby."""
    backbone, numbers = model.base_model, torch.arange(model.config.num_attention_heads)
    offsets = (numbers // 2 % 4 + 1) * (numbers % 2 * 2 - 1)
    biases = torch.cat(aimed_biases(backbone.rotary_emb.full_attention_inv_freq, offsets, _NEIGHBOUR_PULL)).flatten()
    for layer in backbone.layers:
        layer.attn.Wqkv.bias.zero_()[: len(biases)] = biases
        layer.attn.Wqkv.weight[: len(biases)] *= 0.5


def aimed_biases(frequencies: Tensor, offsets: Tensor, pull: float) -> tuple[Tensor, Tensor]:
    """For each head. With rotary positions, a query bias that is the key bias turned by n steps looks n tokens away."""
    lengths = (pull * (2 * len(frequencies)) ** 0.5 * frequencies / frequencies.sum()).sqrt()
    turns = (offsets[:, None] * frequencies, torch.zeros(len(offsets), 1))
    query, key = (torch.cat([lengths * angles.cos(), lengths * angles.sin()], 1) for angles in turns)
    return query, key


def load_model(
    place: str, config: Config, kind: ModelKind, vocab_size: int = 0, seed: int = 0
) -> tuple[Model, list[Any]]:
    """In fp32, with room for a tokenizer that has gained tokens. Also the parameters that are new, wholly or in
    part. Only a classifier's head may be missing from the files."""
    torch.manual_seed(seed)
    with explain_loading(place, "model"):
        model, report = model_class(config, kind).from_pretrained(
            place,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=kind.has_new_head,
        )
        new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        backbone = model.base_model_prefix + "."
        if needed := [
            name for name in new if not kind.has_new_head or (name.startswith(backbone) and "pooler" not in name)
        ]:
            raise ValueError(f"its weights lack {min(needed)}")
    # A norm overflows from weights of about 1e19. Only a score's output layer, in the user's units, may be so large.
    head = set(output_layer(model).parameters()) if kind.has_new_head else set()
    if not are_finite(weight if weight in head else weight.norm() for weight in model.parameters()):
        raise ruined(place, "has weights that are NaN, infinite or absurdly large")
    parameters = [parameter for name, parameter in model.named_parameters() if name in new]
    if vocab_size > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, vocab_size)
        parameters += [*model.get_input_embeddings().parameters(), *output_layer(model).parameters()]
    return _with_fused_gelu(model), parameters


@torch.no_grad()
def _grow_vocabulary(model: Model, size: int) -> None:
    """transformers takes every T5 for tied, and resizing would throw away the output layer of one that is not."""
    output = model.get_output_embeddings()
    own = output.weight.clone() if output and output.weight is not model.get_input_embeddings().weight else None
    model.resize_token_embeddings(size)
    if own is not None and model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        model.get_output_embeddings().weight = nn.Parameter(torch.cat([own, own.mean(0).expand(size - len(own), -1)]))


def _with_fused_gelu(model: Model) -> Model:
    """GPT-2's activation is written out as eight operations. torch has the same function as one."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))
    return model
