"""Prepares pairs in any number of directions, and batches them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.example_data import PreparedExamples
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey, survey_records
from lmkiln.data.reading import Record
from lmkiln.data.tokenizers.factory import framed_tokenizer
from lmkiln.data.tokenizers.frames import Direction, Framing
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.base import Example
from lmkiln.tasks.batch_source import room_for_text
from lmkiln.tasks.example_batches import EVALUATION_BATCH_TOKENS, ExampleBatches
from lmkiln.tasks.seq2seq.options import Seq2SeqOptions, check_pairs
from lmkiln.tasks.seq2seq.reader import ParallelRecords, Part, PartFinder, in_one_spelling
from lmkiln.tasks.seq2seq.rows import pair_batch, runs_of
from lmkiln.tasks.seq2seq.task import LAYOUT, Seq2Seq
from lmkiln.tasks.seq2seq.treebank import Detokenized, looks_tokenized
from lmkiln.util.errors import InputError

_TEMPERATURE = 5.0  # As in Arivazhagan et al. (2019), on massively multilingual translation.
_LONGEST_SENTENCE = 256
_LONGEST_DOCUMENT = 512


class Seq2SeqBatches(ExampleBatches):
    """Samples the directions by a temperature, and drops the pairs that don't fit."""

    task: Seq2Seq
    options: Seq2SeqOptions
    layout = LAYOUT

    def prepare(self, preparation: Preparation) -> None:
        task = self.task
        options = self.options
        check_pairs(options)  # For a user's own subclass, this is the first chance.
        records, valid = self._read(preparation)
        task.translates = all(map(_is_translation, self._directions))
        task.length = options.data.length or options.model.context or self.default_length()
        task.metric = options.metric or self.default_metric()
        temperature = options.data.temperature or _TEMPERATURE
        surveyed = survey_records(records, valid, self.reporter, temperature)
        languages = 2 if task.translates else 1  # Two languages share few words, and so need more tokens.
        extend = partial(self._with_frames, surveyed)
        valid_corpora = valid.corpora if valid else []
        basis = preparation.basis(
            records.corpora, valid_corpora, surveyed, self.kind.tokenizer, extend, languages, self.can_be_counted
        )
        task.tokenizer = basis.tokenizer
        task.frames = Framing.of(basis.tokenizer.folder).frames
        if [(frame.source, frame.target) for frame in task.frames] != self._directions:
            raise InputError("The data's languages are not those that this run began with. Give another --out.")
        room_for_text(task.length, int(task.frame_sizes.max()))
        weights = [size ** (1 / temperature) for size in surveyed.group_sizes] if len(self._directions) > 1 else None
        records = self.labelled(records)
        valid = self.labelled(valid) if valid else None
        self.data = PreparedExamples(preparation, basis, records, valid, surveyed, self.encoding, weights)
        self.valid = self.data.valid

    @property
    def can_be_counted(self) -> bool:
        """Whether counting which words go together would find their translations."""
        return self.task.translates and all(self.task.is_paired)

    def _read(self, preparation: Preparation) -> tuple[Records, Records | None]:
        options = self.options
        languages = (options.source_language or options.language, options.target_language or options.language)
        self.reporter.phase("finding the data", opaque=True)
        training, validation = (
            PartFinder(each, languages, self.reporter, preparation.first_reading, preparation.on_found)
            for each in preparation.readings()
        )
        parts, valid_parts = self.parts(training, validation)
        if not training.only_short:
            parts = in_one_spelling(parts)
        pairs = ParallelRecords(parts)
        self._directions = [direction for direction, _ in pairs.groups]
        self.task.is_paired = [is_paired for _, is_paired in pairs.groups]
        records, valid = self.as_written(pairs, ParallelRecords(valid_parts, pairs.groups) if valid_parts else None)
        preparation.check([*records.corpora, *(valid.corpora if valid else [])])
        return records, valid

    def parts(self, training: PartFinder, validation: PartFinder) -> tuple[list[Part], list[Part]]:
        """Returns the parts of the training data, and of the validation data."""
        options = self.options
        valid = validation.aligned(options.valid_source, options.valid_target, options.valid_references)
        return (
            training.tables(options.data.sources) + training.aligned(options.source, options.target),
            validation.tables(options.valid) + valid,
        )

    def as_written(self, records: Records, valid: Records | None) -> tuple[Records, Records | None]:
        """Undoes Penn Treebank tokenisation if asked to, and otherwise tells of any."""
        if self.options.data.detokenize:
            return Detokenized(records), Detokenized(valid) if valid and looks_tokenized(valid) else valid
        if looks_tokenized(records):
            self.reporter.notice(
                "The text looks tokenised as in the Penn Treebank (-LRB-, spaces before punctuation), and the "
                "model would write that way. --data.detokenize undoes it."
            )
        return records, valid

    def labelled(self, records: Records) -> Records:
        """Returns the records with a label for each pair, if the task has controls."""
        return records

    def default_length(self) -> int:
        return _LONGEST_SENTENCE if self.task.translates else _LONGEST_DOCUMENT

    def default_metric(self) -> str:
        return "bleu" if self.task.translates else "rouge"

    def special_tokens(self, tokenizer: TextTokenizer) -> list[str]:
        """Returns the tokens that the task needs added, beside language tags."""
        return []

    def _with_frames(self, surveyed: RecordSurvey, tokenizer: TextTokenizer) -> TextTokenizer:
        options = self.options
        special = self.special_tokens(tokenizer)
        return framed_tokenizer(
            tokenizer,
            self._directions,
            options.prefix,
            special,
            self.task.controls,
            options.add_vocab,
            surveyed,
            self.reporter,
        )

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        """Training drops the pairs that would teach something wrong. Validation keeps every one."""
        room = self.task.room
        limits = (room, tuple(map(_is_translation, self._directions)), not for_validation)
        return Encoding(
            self.task.examples if for_validation else self._examples_that_fit,
            self.layout,
            [() if self.task.controls else None, limits],
            keeps_texts="all" if for_validation else "held out",
            piece_length=room,
        )

    def _examples_that_fit(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """A summary's source may lose its end, but a translation would then no longer match."""
        room = self.task.room
        for record, examples in zip(records, self.task.examples(records), strict=True):
            target = 0 if isinstance(examples, str) else len(examples[0].get("second_ids", ()))
            if isinstance(examples, str) or not target:
                yield examples
                continue
            source = len(examples[0]["input_ids"])
            translates = _is_translation(self._directions[record.group])
            if target > room or (translates and source > room):
                yield "too_long"
            elif translates and max(source, target) > 4 * min(source, target) + 10:  # An estimate of misalignment.
                yield "unequal"
            else:
                yield examples

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        return self.task.sizes(entries)

    def dry_batch(self, rows: int, length: int) -> Batch:
        """The first source is one token short, so that the batch has padding, as real ones do."""
        task = self.task
        ids = np.random.default_rng(0).integers(0, task.tokenizer.size, (rows, max(2, length // 2 - 1))).tolist()
        pairs = [(task.frames[0], row[1:] if number == 0 else row, row) for number, row in enumerate(ids)]
        return pair_batch(pairs, task.tokenizer, task.length)

    def sample_of_validation(self, most_tokens: int | None) -> np.ndarray:
        """Returns the entries of an evenly spaced sample, sorted by length."""
        return np.concatenate(list(super().evaluation_entries(self.task.length, most_tokens)))

    def evaluation_entries(self, length: int, most_tokens: int | None) -> Iterator[np.ndarray]:
        """Each batch has one direction, so that each direction has a loss of its own."""
        entries = self.sample_of_validation(most_tokens)
        for group in np.unique(entries["group"]):
            in_group = entries[entries["group"] == group]
            sources, _ = self.task.sides(self.valid.listed(in_group, self.layout, for_evaluation=True), [])
            yield from (in_group[run] for run in runs_of(sources.lengths.tolist(), EVALUATION_BATCH_TOKENS))

    def ledger(self, plan: Plan) -> dict[str, Any]:
        room = self.task.length - int(self.task.frame_sizes[:, 0].max())
        cut = sum(count for (first, _), count in self.data.store.lengths.items() if first > room)
        return self.data.account() | self.data.truncation(cut, self.task.length)


def _is_translation(direction: Direction) -> bool:
    source, target = direction
    return bool(source and target and source != target)
