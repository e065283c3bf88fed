"""The kinds of model that tasks train, and how a trained model's kind is told from its config."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from lmkiln.data.tokenizers.needs import PLAIN, TokenizerNeeds
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

_MASKED = "MODEL_FOR_MASKED_LM_MAPPING_NAMES"
_TWO_SIDED = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"

DECODER = ModelKind(
    name="decoder",
    noun="decoder",
    wanted="a decoder, such as GPT-2 or Llama",
    auto_class="AutoModelForCausalLM",
    table="MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    not_in=(_MASKED, _TWO_SIDED),
    tokenizer=PLAIN,
    generates=True,
)
ENCODER = ModelKind(
    name="encoder",
    noun="encoder",
    wanted="an encoder, such as BERT or RoBERTa",
    auto_class="AutoModelForMaskedLM",
    table=_MASKED,
    not_in=(_TWO_SIDED,),
    tokenizer=TokenizerNeeds("encoder", pads=True, masks=True),
)
CLASSIFIER = ModelKind(
    name="classifier",
    noun="classifier",
    wanted="an encoder or a decoder, such as BERT or GPT-2",
    auto_class="AutoModelForSequenceClassification",
    table="MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    not_in=(_TWO_SIDED,),
    tokenizer=TokenizerNeeds("classifier", pads=True),
    has_new_head=True,
    onnx_output="logits",
)
TAGGER = replace(
    CLASSIFIER,
    name="tagger",
    noun="tagger",
    auto_class="AutoModelForTokenClassification",
    table="MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
)
# It is a backbone with no head, which any other kind of model can give.
EMBEDDER = replace(
    CLASSIFIER,
    name="embedder",
    noun="embedding model",
    auto_class="AutoModel",
    table="MODEL_MAPPING_NAMES",
    onnx_output="last_hidden_state",
)
ENCODER_DECODER = ModelKind(
    name="seq2seq",
    noun="encoder-decoder",
    wanted="an encoder-decoder, such as BART or T5",
    auto_class="AutoModelForSeq2SeqLM",
    table=_TWO_SIDED,
    tokenizer=TokenizerNeeds("seq2seq", pads=True, has_frames=True),
    generates=True,
    is_encoder_decoder=True,
)
KINDS = {kind.name: kind for kind in (DECODER, ENCODER, CLASSIFIER, TAGGER, EMBEDDER, ENCODER_DECODER)}


def kind_named(role: str) -> ModelKind:
    """Returns the kind for a task's `role`: one of the names above, or the name of a transformers Auto class."""
    if role in KINDS:
        return KINDS[role]
    for kind in KINDS.values():
        if role == kind.auto_class and kind != EMBEDDER:  # A bare backbone may be for anything.
            return kind
    from transformers.models.auto import modeling_auto

    # AutoModelForQuestionAnswering has its architectures in MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES.
    words = re.findall(r"[A-Z][a-z]+", role.removeprefix("Auto"))
    table = "_".join([*words, "mapping", "names"]).upper()
    if not (role.startswith("AutoModel") and hasattr(modeling_auto, role) and hasattr(modeling_auto, table)):
        raise InputError(
            f'There is no role {role!r}.{did_you_mean(role, [*KINDS, *vars(modeling_auto)])} Give "decoder", '
            '"encoder", "classifier", or an Auto class of transformers, such as "AutoModelForTokenClassification".'
        )
    return replace(CLASSIFIER, name=role, noun=f"model for {role}", auto_class=role, table=table, onnx_output=None)


def kind_of(config: "Config") -> ModelKind | None:
    """Returns a trained model's kind, or None if lmkiln has no use for it."""
    if role := getattr(config, "lmkiln_role", None):
        return kind_named(role)
    classes = config.architectures or ()
    if config.is_encoder_decoder:
        is_classifier = any(name.endswith("Classification") for name in classes)
        return ENCODER_DECODER if config.model_type in ENCODER_DECODER.architectures() and not is_classifier else None
    if any(name.endswith("ForSequenceClassification") for name in classes):
        return CLASSIFIER
    if any(name.endswith("ForTokenClassification") for name in classes):
        return TAGGER
    if config.model_type in replace(ENCODER, not_in=()).architectures():
        return DECODER if getattr(config, "is_decoder", False) else ENCODER
    return DECODER if config.model_type in DECODER.architectures() else None


def config_of_kind(place: str, kind: ModelKind) -> "Config":
    """Reads a trained model's config, and refuses a model that can't serve as this kind."""
    from lmkiln.models.configs import own_class_of, read_config

    config = read_config(place)
    actual = kind_of(config)
    takes_a_head = actual and not own_class_of(config) and config.model_type in kind.architectures()
    if actual != kind and not (kind.has_new_head and takes_a_head):
        noun = actual.noun if actual else "model"
        raise InputError(f"{place} is a {config.model_type} {noun}, but this needs {kind.wanted}.")
    return config
