"""Makes a stock transformers decoder: new from a shape, or loaded from a folder or the Hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as DECODERS
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as ENCODERS

from lmkiln.config.options import ModelOptions
from lmkiln.config.plan import Shape
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.errors import InputError, did_you_mean
from lmkiln.hub import explain_loading

# transformers' annotations don't describe what its Auto classes return.
Model = Any
Config = Any

_DROPOUT_FIELDS = (
    "resid_pdrop",
    "embd_pdrop",
    "attn_pdrop",
    "dropout",
    "hidden_dropout",
    "attention_dropout",
)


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


def new_config(shape: Shape, tokenizer: TextTokenizer | None, overrides: Mapping[str, Any]) -> Config:
    if shape.arch not in DECODERS or shape.arch in ENCODERS:
        hint = did_you_mean(shape.arch, set(DECODERS) - set(ENCODERS))
        raise InputError(f"--model.arch {shape.arch} is not a decoder that transformers has.{hint}")
    defaults = AutoConfig.for_model(shape.arch)
    wanted = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.width // shape.heads,
        "max_position_embeddings": shape.context,
        **dict.fromkeys(("intermediate_size", "ffn_dim"), shape.mlp),
        **dict.fromkeys(_DROPOUT_FIELDS, 0.0 if shape.arch == "qwen3" else shape.dropout),
        "bos_token_id": tokenizer and tokenizer.start_id,
        "eos_token_id": tokenizer and tokenizer.end_id,
        "pad_token_id": None,  # A padding index would freeze that row of the embedding.
    }
    known = defaults.to_dict()
    fields: dict[str, Any] = {defaults.attribute_map.get(key, key): value for key, value in wanted.items()}
    fields = {key: value for key, value in fields.items() if key in known}
    if shape.arch == "qwen3":
        fields["rope_parameters"] = {"rope_type": "default", "rope_theta": _rope_base(shape.context)}
    return _configured(defaults, fields, overrides)


def _rope_base(context: int) -> float:
    return 4.0 * max(context, 256) if context <= 1024 else 10.0 * context


def base_config(place: str, options: ModelOptions | None = None) -> Config:
    with explain_loading(place, "model"):
        config = AutoConfig.from_pretrained(place, trust_remote_code=False)
    is_encoder = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
    if config.model_type not in DECODERS or is_encoder or config.is_encoder_decoder:
        raise InputError(f"{place} is a {config.model_type} model, not a decoder. Choose one such as GPT-2 or Llama.")
    if options is None:
        return config
    fields = config.to_dict()
    if options.context and options.context > context_of(config):
        raise InputError(
            f"--model.context {options.context} is longer than the {context_of(config)} positions of {place}. "
            "Leave it out."
        )
    if options.dropout is not None and config.model_type != "qwen3":
        fields |= {key: options.dropout for key in _DROPOUT_FIELDS if key in fields}
    return _configured(config, fields, options.set)


def _configured(like: Config, fields: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    known = [*like.to_dict(), *like.attribute_map]
    for key, value in overrides.items():
        if key == "rope_theta" and "rope_parameters" in known:
            fields["rope_parameters"] = {
                **like.rope_parameters,
                **fields.get("rope_parameters", {}),
                key: value,
            }
        elif key in known:
            fields[like.attribute_map.get(key, key)] = value
        else:
            hint = did_you_mean(key, [*known, "rope_theta"])
            raise InputError(f"--model.set {key}: the {like.model_type} config has no such field.{hint}")
    try:
        config = type(like)(**fields)
        heads = config.num_attention_heads
        if heads % (getattr(config, "num_key_value_heads", None) or heads):
            raise ValueError(f"num_key_value_heads must divide the {heads} attention heads")
        _count_parameters(config)
    except Exception as error:  # Each config and model checks its fields in its own way.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"These --model options don't make a {like.model_type} model: {cause}") from error
    return config


def shape_of(config: Config) -> Shape:
    return Shape(
        arch=config.model_type,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        mlp=getattr(config, "intermediate_size", None) or getattr(config, "ffn_dim", 4 * config.hidden_size),
        context=context_of(config),
        vocab_size=config.vocab_size,
        parameters=_count_parameters(config),
    )


def _count_parameters(config: Config) -> int:
    with torch.device("meta"):
        return int(AutoModelForCausalLM.from_config(config).num_parameters())


def context_of(config: Config) -> int:
    return int(getattr(config, "max_position_embeddings", None) or 2048)


def new_model(config: Config, tuned: bool, seed: int) -> Model:
    """On the CPU, so that a seed gives the same weights for every device."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if tuned:
        _initialise(model)
    return model


@torch.no_grad()
def _initialise(model: Model) -> None:
    """Every block starts as the identity and the output as uniform, so full rates are safe from step one."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_()
        elif name.endswith(("o_proj", "down_proj", "lm_head")):
            module.weight.zero_()
        elif isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)


def load_model(place: str, config: Config, vocab_size: int = 0, seed: int = 0) -> Model:
    """In fp32, with room for a tokenizer that has gained tokens."""
    with explain_loading(place, "model"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            place, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    if vocab_size > model.get_input_embeddings().num_embeddings:
        torch.manual_seed(seed)
        model.resize_token_embeddings(vocab_size)
    return model
