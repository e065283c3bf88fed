"""Stock transformers configs: new from a shape, or read from a folder or the Hub, and checked either way."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from lmkiln.config.options import ModelOptions
from lmkiln.config.plan import Shape
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.hub.names import explain_loading
from lmkiln.models.frozen import is_table
from lmkiln.models.kind import ModelKind
from lmkiln.models.text_part import text_config_of
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, did_you_mean

Config = Any  # transformers' annotations don't describe what its Auto classes return.

WIDENED_AS_LOADED = ("fp8", "mxfp4")  # Some models are published only so, and transformers can undo it.
# These number their positions from one past the padding token's id.
_OFFSET_POSITIONS = ("roberta", "camembert", "data2vec-text", "longformer", "mpnet", "ibert", "xmod", "luke")
# A user's own config gets these fields even if it declares none of them.
_ALWAYS_GIVEN = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_MLP_FIELDS = ("intermediate_size", "ffn_dim", "encoder_ffn_dim", "d_ff")
_DROPOUT_FIELDS = (
    *("resid_pdrop", "embd_pdrop", "attn_pdrop", "dropout", "hidden_dropout", "attention_dropout"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "embedding_dropout", "mlp_dropout", "dropout_rate"),
)


def own_class_of(config: Config) -> str | None:
    """Returns the name of the user's own model class, or None if the config is for a stock one."""
    return getattr(config, "lmkiln_class", None)


def field_of(config: Config, name: str) -> Any:
    """Returns a field, or None if there is none. Where it varies by layer, as in Gemma 4, reading it would raise."""
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def quantization_of(config: Config) -> dict[str, Any]:
    """Returns how a model's files are quantized, or nothing if they are not."""
    return getattr(config, "quantization_config", None) or {}


def _own_class(name: str) -> Any:
    found: Any = own_code.find(name, PreTrainedModel, "transformers.PreTrainedModel")
    if found.config_class is None:
        raise InputError(f"{name} needs a config_class, as every transformers model has.")
    return found


def model_class(config: Config, kind: ModelKind) -> Any:
    """Returns the class that builds and loads the model: the user's own, or one of transformers' Auto classes."""
    if name := own_class_of(config):
        return _own_class(name)
    return getattr(transformers, kind.auto_class)


def from_config(config: Config, kind: ModelKind) -> Any:
    """Returns a model in fp32, with its class's own initialisation."""
    maker = model_class(config, kind)
    if own_class_of(config):  # Only the Auto classes have this method under a public name.
        return maker._from_config(config, dtype=torch.float32)
    return maker.from_config(config, dtype=torch.float32)


def new_config(shape: Shape, tokenizer: TextTokenizer | None, overrides: Mapping[str, Any], kind: ModelKind) -> Config:
    """Returns the config of a new model of this shape. `overrides` are the fields given with --model.set."""
    own = _own_class(shape.arch) if own_code.is_own(shape.arch) else None
    if not own and shape.arch not in kind.architectures():
        hint = did_you_mean(shape.arch, kind.architectures())
        raise InputError(f"--model.arch {shape.arch} is not in transformers as {kind.wanted}.{hint}")
    defaults = own.config_class() if own else text_config_of(AutoConfig.for_model(shape.arch))
    pad_id = None  # A decoder needs no padding index, which would freeze that row of the embedding.
    if kind.tokenizer.pads:
        pad_id = tokenizer.pad_id if tokenizer else 1
    # Each architecture has its own names for some of these, and takes those that it knows.
    wanted = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.width // shape.heads,
        "max_position_embeddings": shape.context + _position_offset(shape.arch, pad_id),
        **dict.fromkeys((*_MLP_FIELDS, "hidden_dim", "decoder_ffn_dim"), shape.mlp),
        **dict.fromkeys(("decoder_layers", "num_decoder_layers"), shape.decoder_layers),
        "decoder_attention_heads": shape.heads,
        "decoder_start_token_id": tokenizer and tokenizer.end_id,
        "decoder_vocab_size": shape.vocab_size,
        "forced_eos_token_id": None,
        **dict.fromkeys((*_DROPOUT_FIELDS, "seq_classif_dropout"), 0.0),
        **dict.fromkeys(("bos_token_id", "cls_token_id"), tokenizer and tokenizer.start_id),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), tokenizer and tokenizer.end_id),
        "pad_token_id": pad_id,
    }
    known = defaults.to_dict()
    fields: dict[str, Any] = {defaults.attribute_map.get(key, key): value for key, value in wanted.items()}
    fields = {key: value for key, value in fields.items() if key in known or (own and key in _ALWAYS_GIVEN)}
    fields |= _tuned_fields(shape.model_copy(update={"arch": defaults.model_type}))
    if own:
        fields |= {"lmkiln_class": shape.arch, "lmkiln_role": kind.name}
    return _configured(defaults, fields, overrides, kind, shape.dropout or None, shape.has_stock_pass)


def _tuned_fields(shape: Shape) -> dict[str, Any]:
    """Returns the fields in which lmkiln's default architectures depart from their stock configs.

    The rotary bases are estimates. They grow with the context, since a base sets the longest wavelength.
    """
    if shape.arch == "qwen3":
        base = 4.0 * max(shape.context, 256) if shape.context <= 1024 else 10.0 * shape.context
        return {"rope_parameters": {"rope_type": "default", "rope_theta": base}}
    if shape.arch != "modernbert":
        return {}
    base = 2.0 * max(shape.context, 128)
    return {
        "layer_types": ["full_attention"] * shape.layers,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": base} for kind in ("full_attention", "sliding_attention")
        },
        "hidden_activation": "silu",
        "attention_bias": True,  # The biases start each head on a neighbouring position.
        "tie_word_embeddings": False,
        "decoder_bias": False,
        "classifier_pooling": "mean",  # A new tokenizer puts no token of its own first.
    }


def read_config(place: str) -> Config:
    """Reads the config of a model folder or of a name on the Hub. Of a multimodal decoder, it is the text part's."""
    with explain_loading(place, "model"):
        if name := PreTrainedConfig.get_config_dict(place)[0].get("lmkiln_class"):
            return _own_class(name).config_class.from_pretrained(place)
        return text_config_of(AutoConfig.from_pretrained(place, trust_remote_code=False))


def base_config(
    config: Config, place: str, kind: ModelKind, options: ModelOptions, shape: Shape | None = None
) -> Config:
    """Returns a trained model's config, with the --model options and the plan's dropout applied."""
    least_dropout = shape.dropout if shape else 0.0
    has_stock_pass = bool(shape and shape.has_stock_pass)
    if options.context and options.context > context_of(config):
        raise InputError(
            f"--model.context {options.context} is longer than the {context_of(config)} positions of {place}. "
            "Leave it out."
        )
    if (method := quantization_of(config).get("quant_method")) and method not in WIDENED_AS_LOADED:
        raise InputError(
            f"{place} is quantized with {method}, which lmkiln can't train.\n"
            "Give the model that it was made from. To save memory, add --lora.rank 16 --lora.bits 4."
        )
    dropout = options.dropout
    if dropout is None and least_dropout > _dropout_of(config):
        dropout = least_dropout
    return _configured(config, config.to_dict(), options.set, kind, dropout, has_stock_pass)


def _configured(
    like: Config,
    fields: dict[str, Any],
    overrides: Mapping[str, Any],
    kind: ModelKind,
    dropout: float | None,
    has_stock_pass: bool,
) -> Config:
    """Returns a config of the same class as `like`, once it has been shown to make a model."""
    known = [*like.to_dict(), *like.attribute_map]
    for key, value in overrides.items():
        if key == "rope_theta" and "rope_parameters" in known:
            fields["rope_parameters"] = _with_rope_theta(
                like.rope_parameters | fields.get("rope_parameters", {}), value
            )
        elif key in known:
            fields[like.attribute_map.get(key, key)] = value
        else:
            hint = did_you_mean(key, [*known, "rope_theta"])
            raise InputError(f"--model.set {key}: the {like.model_type} config has no such field.{hint}")
    try:
        config = type(like)(**fields)
        if dropout is not None and (has_stock_pass or kind.has_new_head or not has_fast_forward(config)):
            names = ("dropout", "dropout_rate") if kind.is_encoder_decoder else _DROPOUT_FIELDS
            config.update({key: dropout for key in names if key in known and key not in overrides})
        if not hasattr(config, "hidden_size"):
            raise InputError(f"A {like.model_type} model has no text part that lmkiln can train. Choose another.")
        heads = _heads_of(config)
        if heads % (field_of(config, "num_key_value_heads") or heads):
            raise ValueError(f"num_key_value_heads must divide the {heads} attention heads")
        _without_weights(config, kind)
    except InputError:
        raise
    except Exception as error:  # Each config and model checks its fields in its own way.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"These --model options don't make a {like.model_type} model: {cause}") from error
    return config


def _with_rope_theta(rope: dict[str, Any], theta: Any) -> dict[str, Any]:
    """Returns the rotary parameters with this base. Some configs have a set of them for each type of layer."""
    if all(isinstance(each, dict) for each in rope.values()):
        return {layer_type: each | {"rope_theta": theta} for layer_type, each in rope.items()}
    return rope | {"rope_theta": theta}


def has_fast_forward(config: Config) -> bool:
    """Tells whether lmkiln has its own forward pass for this model. That one applies dropout itself."""
    if config.model_type not in ("qwen3", "modernbert") or _dropout_of(config) or own_class_of(config):
        return False
    if config.model_type == "qwen3":
        activation = config.hidden_act
        rope = config.rope_parameters
        has_unsupported_bias = config.attention_bias
    else:
        activation = config.hidden_activation
        rope = config.rope_parameters["full_attention"]
        has_unsupported_bias = config.norm_bias or config.decoder_bias
    is_global = set(config.layer_types) == {"full_attention"}
    return bool(activation == "silu" and rope["rope_type"] == "default" and is_global and not has_unsupported_bias)


def shape_of(config: Config, kind: ModelKind) -> Shape:
    """Returns the shape of the model that the config makes, with its parameters counted."""
    mlp = next(filter(None, (field_of(config, name) for name in _MLP_FIELDS)), None)
    model = _without_weights(config, kind)
    return Shape(
        arch=own_class_of(config) or config.model_type,
        layers=config.num_hidden_layers,
        decoder_layers=getattr(config, "decoder_layers", 0) or getattr(config, "num_decoder_layers", 0),
        width=config.hidden_size,
        heads=_heads_of(config),
        mlp=max(mlp) if isinstance(mlp, list) else mlp or 4 * config.hidden_size,
        context=context_of(config),
        vocab_size=config.vocab_size,
        parameters=model.num_parameters(),
        table_parameters=sum(x.numel() for x in {each.weight for each in model.modules() if is_table(model, each)}),
        dropout=_dropout_of(config),
        began_tuned=getattr(config, "lmkiln_initialisation", None) == "tuned",
    )


def _dropout_of(config: Config) -> float:
    """Returns the highest of the config's dropout rates."""
    if config.model_type == "mpt":  # Its config has the usual fields, but its model reads only this one.
        return float(config.attn_config.attn_pdrop)
    return float(max(getattr(config, name, None) or 0 for name in _DROPOUT_FIELDS))


def _heads_of(config: Config) -> int:
    """Returns the number of attention heads, or 1 for a model that has no attention, such as Mamba."""
    return int(field_of(config, "num_attention_heads") or 1)


def _without_weights(config: Config, kind: ModelKind) -> Any:
    with torch.device("meta"):
        return from_config(copy.deepcopy(config), kind)  # Building sets the config's dtype.


def _position_offset(arch: str, pad_id: int | None) -> int:
    return (pad_id or 0) + 1 if any(family in arch for family in _OFFSET_POSITIONS) else 0


def first_position(config: Config) -> int:
    """Returns the position id of a text's first token."""
    return _position_offset(config.model_type, getattr(config, "pad_token_id", None))


def context_of(config: Config) -> int:
    """Returns the most tokens that the model takes in a row."""
    return int(getattr(config, "max_position_embeddings", None) or 2048) - first_position(config)
