"""The masked task: its rows, its metrics, and how a new encoder starts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan, Traits
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.batching.blocks import TokenBlocks, blocks_of_share, random_batch
from lmkiln.data.batching.example_data import row_sizes
from lmkiln.data.preparing.example_writer import encoded_texts
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import PlainRecords, survey_records
from lmkiln.data.reading import Record
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.base import VALIDATION_KEY, Example, ExampleTask, Key, Metrics, Result, Task
from lmkiln.tasks.batch_source import BatchSource, Results, room_for_text
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.tasks.masked.masks import VALIDATION_RATE, Masker
from lmkiln.tasks.masked.options import MaskedOptions
from lmkiln.tasks.recipe import ENCODER_TRAITS, Recipe
from lmkiln.tasks.text_batches import TextBatches
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_RATE_FOR_A_NEW_MODEL = 0.3  # It is judged by the encoder's race in benchmarks/race.py.
_LONGEST_SAMPLE = 40


class Masked(Task, ExampleTask):
    """Packed text goes through `rows`. With --data.no-pack, records go through `examples` and `collate`."""

    role = "encoder"
    options: MaskedOptions

    @cached_property
    def added_tokens(self) -> int:  # type: ignore[override]
        return self.tokenizer.single.size

    @cached_property
    def masker(self) -> Masker:
        """A trained model goes on as it most likely began. A new one learns faster from more masks."""
        given = self.options.mask
        rate = given.rate or (VALIDATION_RATE if self.options.base else _RATE_FOR_A_NEW_MODEL)
        masked, swapped, _ = map(int, (given.split or ("80/10/10" if self.options.base else "100/0/0")).split("/"))
        return Masker(self.tokenizer, rate, (masked / 100, swapped / 100), given.whole_word)

    @cached_property
    def validation_masker(self) -> Masker:
        """It ignores the options, so that the losses of different runs can be compared."""
        return Masker(self.tokenizer)

    def rows(self, blocks: list[np.ndarray], keys: list[Key], length: int) -> Batch:
        return self.masker.packed([block[1:] for block in blocks], keys, length)

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        return ([example] if example else "empty" for example in encoded_texts(records, self.tokenizer))

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        masker = self.validation_masker if examples.for_evaluation else self.masker
        return masker.one_a_row(examples.first, keys, length)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        right = 0
        masks = 0
        for result in results:
            right += int(np.count_nonzero(result.outputs))
            masks += result.batch.targets
        if not masks:
            raise InputError("The data to evaluate holds only special or unknown tokens, so none can be masked.")
        return {"accuracy": right / masks}

    def sample(self, model: "Model") -> str:
        from lmkiln.tasks.masked.mask_filler import fill_masks

        tokenizer = self.tokenizer
        length = min(_LONGEST_SAMPLE, self.options.data.length or self.options.model.context or _LONGEST_SAMPLE)
        row = self._first_validation_row(length).tolist()
        kept = [token for token in row if token == tokenizer.mask_id or token not in tokenizer.special_ids]
        filled = fill_masks(model, tokenizer, [kept])[0][0]
        texts = (tokenizer.decode(kept, keep_special=True), tokenizer.decode(filled))
        return "\n".join(" ".join(text.split()) for text in texts)

    def _first_validation_row(self, length: int) -> np.ndarray:
        first = np.array([0])
        valid = self.data.valid
        if self.options.data.pack:
            block = TokenBlocks(valid, room_for_text(length, self.added_tokens), self.data.separator).take(first)
            batch = self.validation_masker.packed(block[:, 1:], [(VALIDATION_KEY, 0)], length)
        else:
            entries = valid.entries(first)
            keys = [(VALIDATION_KEY, int(entries["start"][0]))]
            batch = self.validation_masker.one_a_row(valid.sides(entries)[0], keys, length)
        return np.asarray(batch.input_ids[0])


def masked_batches(task: Masked) -> BatchSource:
    return _PackedBatches(task) if task.options.data.pack else _RecordBatches(task)


class _PackedBatches(TextBatches):
    """Batches packed text, which is the default."""

    task: Masked

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """Each row comes from one block, so a rank reads only the blocks of its own rows."""
        if type(self.task).rows is not Masked.rows:
            return super().batch_for_rank(plan, position, blocks, length, rank, ranks)
        rows_each = math.ceil(self.room(plan.block_length) / self.room(length))
        positions, part = blocks_of_share(position, blocks, rows_each, rank, ranks)
        ids = self.blocks(plan.block_length).take(positions)
        return self.task.masker.packed(ids[:, 1:], self.keys(positions), length, part)

    def dry_batch(self, rows: int, length: int) -> Batch:
        return _dry_batch(self.task, rows, length)

    def validation_length(self, plan: Plan, step_length: int) -> int:
        return plan.block_length

    def evaluation_rows(self, blocks: Sequence[np.ndarray], keys: list[Key], length: int) -> Batch:
        return self.task.validation_masker.packed([block[1:] for block in blocks], keys, length)

    def score(self, model: "Model", results: Results) -> Metrics:
        return self.task.score(model, results)

    def counts(self, results: Results) -> Metrics:
        return {"masks": results.targets}


class _RecordBatches(ExampleBatches):
    """Batches one record a row, for --data.no-pack."""

    task: Masked
    layout = TwoRuns()

    def prepare(self, preparation: Preparation) -> None:
        reading = self.options.data
        if "documents" not in reading.model_fields_set:
            reading = reading.model_copy(update={"documents": "line"})
        corpus, valid_corpus = preparation.find(reading)
        records = PlainRecords(corpus)
        valid = PlainRecords(valid_corpus) if valid_corpus else None
        self.store(preparation, records, valid, survey_records(records, valid, self.reporter))

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        return tokenizer

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        return row_sizes(self.task.added_tokens, length, entries)

    def dry_batch(self, rows: int, length: int) -> Batch:
        batch = _dry_batch(self.task, rows, length)
        return replace(batch, extra={"attention_mask": 1 * (batch.starts == 0)})

    def ledger(self, plan: Plan) -> dict[str, Any]:
        cut = self.data.longer_than(self.task.added_tokens, plan.block_length)
        return self.data.account() | self.data.truncation(cut, plan.block_length)


def _dry_batch(task: Masked, rows: int, length: int) -> Batch:
    batch = random_batch(rows, length, task.tokenizer.size)
    batch.labels[:, int(length * task.masker.rate) + 1 :] = NO_TARGET
    return batch


class MaskedRecipe(Recipe):
    task: Masked
    batches: _PackedBatches | _RecordBatches

    def traits(self) -> Traits:
        """These numbers are judged together, by the encoder's race in benchmarks/race.py."""
        added = self.task.added_tokens
        traits = replace(
            ENCODER_TRAITS,
            output_share=self.task.masker.rate,
            signal=0.5,
            counted_signal=0.7,
            counted_rate_scales=(0.5, 0.09, 0.11),
            short_rows=None if added else 32,  # Special tokens would take more of a cut block's room.
        )
        if isinstance(self.batches, _RecordBatches):
            return replace(traits, row_lengths=self.batches.data.row_lengths(added))
        if not self.batches.data.can_be_counted:
            return traits
        return replace(traits, starts_from_counts=True, samples_per_width=4 if self.may_sample_softmax else 0)

    def target_counts(self, plan: Plan) -> np.ndarray:
        assert isinstance(self.batches, _PackedBatches)
        return self.batches.data.token_counts(plan.model.vocab_size)

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.counted_start import start_encoder

        if plan.bigram_tokens and isinstance(self.batches, _PackedBatches):
            passages = self.batches.data.passages(plan.bigram_tokens)
            start_encoder(model, passages, self.options.seed)
