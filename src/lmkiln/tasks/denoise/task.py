"""The denoise task. It is the seq2seq task, with a source and a target made from each text that has no target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lmkiln.config.plan import Traits
from lmkiln.data.preparing.layouts import ExampleList
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.preparing.records import Records
from lmkiln.data.tokenizers.frames import Framing
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.data.tokenizers.trainer import MASK_TOKEN
from lmkiln.data.tokenizers.words import Words
from lmkiln.tasks.base import VALIDATION_KEY, Key
from lmkiln.tasks.denoise.noise import SENTINELS, Infilling, SpanCorruption
from lmkiln.tasks.denoise.options import DenoiseOptions
from lmkiln.tasks.seq2seq.batches import Seq2SeqBatches
from lmkiln.tasks.seq2seq.reader import Part, PartFinder
from lmkiln.tasks.seq2seq.recipe import Seq2SeqRecipe
from lmkiln.tasks.seq2seq.task import Seq2Seq

# The share of the text that is hidden and a span's mean length, as T5 and mBART were trained.
_SPAN_CORRUPTION = (0.15, 3.0)
_INFILLING = (0.35, 3.5)
_DEFAULT_LENGTH = 256


class Denoise(Seq2Seq):
    """Noises each text anew whenever it is batched."""

    options: DenoiseOptions  # type: ignore[assignment]

    @property
    def documents(self) -> str:
        reading = self.options.data
        return reading.documents if "documents" in reading.model_fields_set else "line"

    def uses_sentinels(self, tokenizer: TextTokenizer) -> bool:
        """By default, a model goes on with the noise that it was trained with before."""
        if kind := self.options.noise.kind:
            return kind == "span"
        is_t5 = Framing.of(tokenizer.folder).family == "t5" or "t5" in (self.options.model.arch or "")
        return is_t5 or SENTINELS[0] in tokenizer.vocabulary()

    @cached_property
    def noise(self) -> Infilling | SpanCorruption:
        given = self.options.noise
        tokenizer = self.tokenizer
        if self.uses_sentinels(tokenizer):
            vocabulary = tokenizer.vocabulary()
            sentinels = [vocabulary[each if each in vocabulary else "▁" + each] for each in SENTINELS]
            rate, span = _SPAN_CORRUPTION
            return SpanCorruption(sentinels, given.rate or rate, given.span or span)
        assert tokenizer.mask_id is not None
        shuffle = self.documents != "line" if given.shuffle is None else given.shuffle
        rate, span = _INFILLING
        return Infilling(Words(tokenizer), tokenizer.mask_id, given.rate or rate, given.span or span, shuffle)

    def sides(self, examples: ExampleList, keys: Sequence[Key]) -> tuple[Ragged, Ragged]:
        pairs = []
        for number, (first, second) in enumerate(zip(examples.first.tolist(), examples.second.tolist(), strict=True)):
            key = (VALIDATION_KEY, *first[:8]) if examples.for_evaluation else tuple(map(int, keys[number]))
            pairs.append((first, second) if second else self.noise(first, key))
        return Ragged.of([source for source, _ in pairs]), Ragged.of([target for _, target in pairs])


class DenoiseBatches(Seq2SeqBatches):
    """Reads plain text by language, beside any pairs, and adds the tokens that the noise needs."""

    task: Denoise

    def parts(self, training: PartFinder, validation: PartFinder) -> tuple[list[Part], list[Part]]:
        options = self.options
        documents = self.task.documents
        valid = validation.aligned(options.valid_source, options.valid_target, options.valid_references)
        return (
            training.monolingual(options.data.sources, documents) + training.aligned(options.source, options.target),
            validation.monolingual(options.valid, documents) + valid,
        )

    def as_written(self, records: Records, valid: Records | None) -> tuple[Records, Records | None]:
        return records, valid

    def default_length(self) -> int:
        return _DEFAULT_LENGTH

    def special_tokens(self, tokenizer: TextTokenizer) -> list[str]:
        if not self.task.uses_sentinels(tokenizer):
            return [MASK_TOKEN] if tokenizer.mask_id is None else []
        vocabulary = tokenizer.vocabulary()  # mT5's are ordinary pieces, with a space before them.
        return [each for each in SENTINELS if each not in vocabulary and "▁" + each not in vocabulary]


class DenoiseRecipe(Seq2SeqRecipe):
    def traits(self) -> Traits:
        """Noise makes each pass new, and nothing is decoded unless there are pairs."""
        traits = super().traits()
        cost = traits.validation_cost if any(self.task.is_paired) else Traits().validation_cost
        return replace(traits, dropout_from_passes=10, smooths_labels=False, keeps_best=False, validation_cost=cost)
