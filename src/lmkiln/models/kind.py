"""Describes a kind of model, such as a decoder. The kinds themselves are declared in tasks/kinds.py."""

from dataclasses import dataclass

from lmkiln.data.tokenizers.needs import TokenizerNeeds


@dataclass(frozen=True)
class ModelKind:
    """Says how such a model is built, and what it needs of its tokenizer."""

    name: str  # It is stored in configs and exports.
    noun: str  # What messages call such a model.
    wanted: str  # What messages ask for when they were given another kind.
    auto_class: str  # The name of the transformers class that builds and loads it.
    table: str  # The name of transformers' table of the architectures that have such a class.
    tokenizer: TokenizerNeeds
    not_in: tuple[str, ...] = ()  # Tables whose architectures are of another kind, though `table` has them too.
    generates: bool = False
    is_encoder_decoder: bool = False
    has_new_head: bool = False  # Its output layer is not the vocabulary's, and is added to any other kind of model.
    onnx_output: str | None = None  # The stock model's output that an ONNX export gives, if it has one.

    def architectures(self) -> set[str]:
        """Returns the `model_type` of every stock model of this kind."""
        from transformers.models.auto import modeling_auto

        return set(getattr(modeling_auto, self.table)).difference(*(getattr(modeling_auto, x) for x in self.not_in))
