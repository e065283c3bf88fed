"""Finds the text decoder inside a model that also takes images or sound. That part alone is trained and saved."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# From the names in such a model's files, whose layout has changed over the years, to a plain decoder's.
TEXT_NAMES = {
    r"^(?:model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(?:model\.language_model\.model|model\.language_model|language_model\.model|model\.text_model)\.": "model.",
}


def text_config_of(config: Any) -> Any:
    """Returns the config of the text decoder inside this model, or else the config itself."""
    text = getattr(config, "text_config", None)
    is_classifier = any(name.endswith("Classification") for name in config.architectures or ())
    is_decoder = getattr(text, "model_type", None) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if text is None or not is_decoder or is_classifier or config.is_encoder_decoder:
        return config
    text.dtype = config.dtype or text.dtype
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    if adapter := getattr(config, "lmkiln_adapter", None):
        text.lmkiln_adapter = adapter
    return text


def is_multimodal(place: str) -> bool:
    """Tells whether the model in a folder has a text part among others."""
    return "text_config" in PreTrainedConfig.get_config_dict(place)[0]


def holds_more_than(place: str, config: Any) -> bool:
    """Tells whether this config is only the text part of the model in that folder."""
    return is_multimodal(place) and not hasattr(config, "text_config")


def backbone_name(place: str) -> str:
    """Returns what the text backbone is called in the model that stock transformers makes of the whole folder."""
    config = AutoConfig.from_pretrained(place, trust_remote_code=False)
    is_listed = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    maker: Any = transformers.AutoModelForCausalLM if is_listed else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = maker.from_config(config)
    embedding = model.get_input_embeddings()
    return str(next(name for name, module in model.named_modules() if module is embedding).rpartition(".")[0])
