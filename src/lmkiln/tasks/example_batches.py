"""Batches of examples, for an `ExampleTask`."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch, share_of
from lmkiln.data.batching.example_data import PreparedExamples
from lmkiln.data.batching.length_groups import GroupedExamples, sampled_entries, spaced_batches
from lmkiln.data.preparing.example_store import Examples
from lmkiln.data.preparing.example_writer import Encoding, stored_examples
from lmkiln.data.preparing.layouts import ExampleList, Layout, NamedArrays
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey, TableRecords, survey_records
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.unused_fields import WatchedFields, name_unused
from lmkiln.data.tokenizers.factory import extended_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.hub.names import locate
from lmkiln.tasks.base import VALIDATION_KEY, Example, ExampleTask, Key, Metrics
from lmkiln.tasks.batch_source import BatchSource, Results, nothing_to_evaluate
from lmkiln.tasks.kinds import config_of_kind
from lmkiln.util.errors import InputError
from lmkiln.util.files import checksum, name_for

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

EVALUATION_BATCH_TOKENS = 2048
_RECORDS_TRIED = 100


class ExampleBatches(BatchSource):
    """Stores what the task's `examples` makes of each record, groups that by length, and calls its `collate`."""

    task: ExampleTask
    data: PreparedExamples
    valid: Examples
    layout: Layout
    sorts_by_length = True
    record_noun = "record"

    def records(self, corpus: Corpus) -> Records:
        raise NotImplementedError

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        """Returns how records become stored examples."""
        return Encoding(self.task.examples, self.layout)

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        """Returns the tokens that each example takes in a batch whose rows are cut at `length`: [examples, sides]."""
        return np.asarray(entries["first"][:, None])

    def prepare(self, preparation: Preparation) -> None:
        corpus, valid_corpus = preparation.find()
        records = self.records(corpus)
        valid = self.records(valid_corpus) if valid_corpus else None
        self.store(preparation, records, valid, survey_records(records, valid, self.reporter))

    def store(self, preparation: Preparation, records: Records, valid: Records | None, surveyed: RecordSurvey) -> None:
        """Makes the tokenizer, and stores the examples."""
        valid_corpora = valid.corpora if valid else []
        basis = preparation.basis(records.corpora, valid_corpora, surveyed, self.kind.tokenizer, self.extend_tokenizer)
        self.task.tokenizer = basis.tokenizer
        self.before_encoding(records)
        self.data = PreparedExamples(preparation, basis, records, valid, surveyed, self.encoding)
        self.valid = self.data.valid

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        return extended_tokenizer(tokenizer, self.task.special_tokens, self.reporter)

    def before_encoding(self, records: Records) -> None:
        """Gives the task what its `examples` needs, now that there is a tokenizer."""

    def default_length(self) -> int:
        """Returns the length that was asked for, or else as much as the model takes, up to a limit."""
        options = self.options
        if given := options.data.length or options.model.context:
            return int(given)
        if not options.base:
            return self.longest_default_row
        from lmkiln.models.configs import base_config, context_of

        place = locate(options.base, "model")
        config = base_config(config_of_kind(place, self.kind), place, self.kind, options.model)
        return min(context_of(config), self.longest_default_row)

    def ordered(self, plan: Plan) -> GroupedExamples:
        return self.data.grouped(plan, partial(self.sizes, plan.block_length), self.sorts_by_length)

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self.ordered(plan).per_epoch

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        return self.ordered(plan).in_batch(position)

    def step_size(self, plan: Plan, position: int) -> float:
        """An example that is longer than a batch makes a step by itself."""
        if plan.block_length <= plan.batch_tokens:
            return 1.0
        first = self.ordered(plan).entries(position, 1)
        return max(1.0, float(self.sizes(plan.block_length, first).sum()) / plan.batch_tokens)

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        mine = share_of(blocks, rank, ranks)
        entries = self.ordered(plan).entries(position, blocks, mine)
        keys = self.keys(position + mine.start + np.arange(len(entries)))
        return self.collate(self.data.groups[0].listed(entries, self.layout), keys, length)

    def collate(self, examples: ExampleList, keys: Sequence[Key] | np.ndarray, length: int) -> Batch:
        return self.task.collate(examples, keys, length)  # type: ignore[arg-type]

    def open_for_evaluation(self, corpus: Corpus, config: "Config", length: int) -> None:
        self.task.length = length
        records = self.records_to_evaluate(corpus, config)
        encoding = self.encoding(records, for_validation=True)
        store = stored_examples(records, self.task.tokenizer, CleanOptions(), 0.0, encoding, self.reporter)
        self.valid = store.examples()
        if not len(self.valid):
            raise nothing_to_evaluate(corpus, store.ledger)
        if store.ledger.dropped:
            self.reporter.notice(f"Not every {self.record_noun} is scored: {store.ledger.describe()}.")

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        """Returns the records for a finished model, and gives the task what it needs from that model's config."""
        return self.records(corpus)

    def evaluation_entries(self, length: int, most_tokens: int | None) -> Iterator[np.ndarray]:
        count = math.ceil(len(self.valid) * most_tokens / self.data.valid_tokens) if most_tokens else None
        return spaced_batches(self.valid, count, partial(self.sizes, length), EVALUATION_BATCH_TOKENS)

    def evaluation_batches(self, length: int, most_tokens: int | None) -> Iterator[tuple[ExampleList, Batch]]:
        for entries in self.evaluation_entries(length, most_tokens):
            examples = self.valid.listed(entries, self.layout, for_evaluation=True)
            keys = [(VALIDATION_KEY, start) for start in entries["start"].tolist()]
            yield examples, self.collate(examples, keys, length)

    def score(self, model: "Model", results: Results) -> Metrics:
        return self.task.score(model, results)

    def counts(self, results: Results) -> Metrics:
        return {"examples": len(self.valid)}


class OwnExampleBatches(ExampleBatches):
    """Serves a user's own task, whose records are the rows of any table and whose arrays have any shapes."""

    def records(self, corpus: Corpus) -> Records:
        if self.kind.is_encoder_decoder:
            raise InputError(f"{type(self.task).__name__}.role can't be an encoder-decoder. See `train seq2seq`.")
        return TableRecords(corpus)

    def before_encoding(self, records: Records) -> None:
        self.task.length = self.default_length()
        self.layout = NamedArrays(self.task.length, self.task.tokenizer.size)

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        self.layout = NamedArrays(self.task.length, self.task.tokenizer.size)
        return self.records(corpus)

    def _cache_key(self, records: Records) -> str:
        """Names the task's examples for the cache, by its code and by what that makes of the first records.

        The code alone would miss a change in a module, a file or an option that it reads.
        """
        first = list(islice((record for record in records if not record.dropped), _RECORDS_TRIED))
        made = []
        for examples in self._examples(WatchedFields(), first):
            packed = [] if isinstance(examples, str) else [self.layout.pack(x, np.dtype("<u4")) for x in examples]
            made.append([[ids.tolist(), others.tolist()] for ids, others, _ in packed])
        return name_for(type(self.task).__name__, _code_checksums(type(self.task)), self.task.length, made)

    def _examples(self, fields: WatchedFields, records: Sequence[Record]) -> list[list[Example] | str]:
        made = list(self.task.examples([fields.watch(record.fields or {}) for record in records]))
        if len(made) != len(records) or not all(isinstance(each, list | str) for each in made):
            raise InputError(
                f"{type(self.task).__name__}.examples must yield once for each record: a list of its examples, "
                "or a word that says why it is dropped."
            )
        return made

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        fields = WatchedFields()
        advice = f"{type(self.task).__name__}.examples decides what is read."
        return Encoding(
            partial(self._examples, fields),
            self.layout,
            key=["own", self._cache_key(records)],
            content_texts=None,
            name_left_out=lambda: name_unused(fields.unused(), advice, self.reporter),
        )

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """A user's `collate` may combine examples, so it is given them all, and the rank takes its share afterwards."""
        whole = super().batch_for_rank(plan, position, blocks, length, 0, 1)
        if ranks == 1 or self.task.has_batch_loss:
            return whole.share_with_whole(rank, ranks)
        return self._with_divisor(whole.share(rank, ranks))

    def collate(self, examples: ExampleList, keys: Sequence[Key] | np.ndarray, length: int) -> Batch:
        batch = super().collate(examples, keys, length)
        together = self.task.rows_together
        if (
            not isinstance(batch, Batch)
            or len({len(x) for x in (batch.input_ids, batch.labels, *batch.extra.values())}) > 1
        ):
            raise InputError(
                f"{type(self.task).__name__}.collate must return a Batch whose arrays have equally many rows."
            )
        batch = replace(
            batch,
            text_tokens=int(examples.first.lengths.sum()),
            rows_together=together or len(batch.labels),
            can_be_padded=self._can_be_padded(batch),
        )
        return self._with_divisor(batch)

    def _can_be_padded(self, batch: Batch) -> bool:
        """Tells whether the task lets its batches be padded to a few shapes, and raises if this one can't be."""
        task = self.task
        if not task.can_be_padded:
            return False
        shape = batch.input_ids.shape
        fit = all(array.ndim == 1 or array.shape[:2] == shape for array in (batch.labels, *batch.extra.values()))
        if not fit or len(shape) != 2 or batch.labels.ndim > 2 or task.rows_together != 1 or task.has_batch_loss:
            raise InputError(
                f"{type(task).__name__}.can_be_padded needs rows whose losses stand alone, and arrays that have an "
                "entry for each row or for each token."
            )
        return True

    def _with_divisor(self, batch: Batch) -> Batch:
        return replace(batch, loss_divisor=int(self.task.loss_divisor(batch)) if len(batch.labels) else 0)

    def dry_batch(self, rows: int, length: int) -> Batch:
        """Only the task knows what its arrays may hold, so this repeats the real example that is nearest in size."""
        examples = self.data.groups[0]
        entries = sampled_entries(examples)
        nearest = entries[[np.abs(entries["first"] - length).argmin()] * rows]
        return self.collate(examples.listed(nearest, self.layout), [(VALIDATION_KEY, n) for n in range(rows)], length)


def _code_checksums(task: type) -> list[Any]:
    """A class from a notebook has no file, so its `examples` is known by its bytecode."""
    found: list[Any] = []
    for parent in task.__mro__:
        if code := getattr(vars(parent).get("examples"), "__code__", None):
            found.append(code.co_code.hex())
        with suppress(OSError, TypeError):
            if not parent.__module__.startswith("lmkiln."):
                found.append(checksum(Path(inspect.getfile(parent))))
    return found
