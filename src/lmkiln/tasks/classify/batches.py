"""Prepares a classifier's data."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.example_data import row_sizes
from lmkiln.data.batching.length_groups import sampled_entries
from lmkiln.data.preparing.example_store import Examples
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.layouts import Layout
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.preparing.records import Records, survey_records
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.pairs import pair_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.classify.base_labels import classes_of_base, matched_with_base, matched_with_model
from lmkiln.tasks.classify.label_columns import LabelChoice
from lmkiln.tasks.classify.label_survey import LabelSurvey
from lmkiln.tasks.classify.labels import Labels, shown
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.tasks.classify.task import Classify, columns_of, labelled_batch, layout_for
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

_CELLS_SAMPLED = 1000
_ENTRIES_AT_ONCE = 10_000


class ClassifyBatches(ExampleBatches):
    """Reads tables with labels, and finds from them the classes or the scale of the scores."""

    task: Classify
    layout: Layout
    _is_of_version_1 = False  # Such a run goes on with the labels and the held-out rows that it began with.
    record_noun = "row"

    def prepare(self, preparation: Preparation) -> None:
        task = self.task
        reading = task.options.data
        corpus, valid_corpus = preparation.find()
        self._is_of_version_1 = bool(preparation.known and preparation.known.version == 1)
        choice = LabelChoice(reading.label, reading.label_kind == "multi", (), not self._is_of_version_1)
        records = LabelledRecords(corpus, choice)
        task.columns = records.first.texts
        columns = records.first.labels
        valid = LabelledRecords(valid_corpus, choice._replace(classes=columns), task.columns) if valid_corpus else None
        surveyed = survey_records(records, valid, self.reporter)
        if not surveyed.records:
            raise InputError(
                f"No row of {corpus.about} has both a text and a label in {columns[0]!r}. See --data.label."
            )
        survey = LabelSurvey(
            surveyed.labels, columns, reading.label_kind, self.reporter, records.place_of, records.cells
        )
        task.labels = self._labels_of(survey)
        self.layout = layout_for(task.labels)
        self._has_surveyed_all = len(surveyed.labels) <= MAX_CLASSES
        self.store(preparation, records, valid, surveyed)
        validates_on_new_texts = bool(valid or self.data.ledger.held_out)
        task.calibrates = validates_on_new_texts and not self._is_of_version_1
        self._tell_of_gaps(has_one_column=len(columns) == 1)

    def _labels_of(self, survey: LabelSurvey) -> Labels:
        if self._is_of_version_1:
            return survey.plain_labels(merges_spellings=False)
        base = classes_of_base(self.options.base)
        return matched_with_base(survey.labels(self.task.options.data.unlabelled, base), base, self.reporter)

    def _tell_of_gaps(self, has_one_column: bool) -> None:
        labels = self.task.labels
        if untrained := [labels.classes[number] for number in self._classes_lacking_in(self.data.store.examples())]:
            self.reporter.notice(f"Classes with no row to train on: {len(untrained):,} ({shown(untrained)}).")
        if labels.is_multi and (count := self.data.ledger.dropped.get("unlabelled")):
            self.reporter.notice(
                f"Rows dropped as unlabelled: {count:,}. For a text to which no label applies, write "
                + ("[] in its cell." if has_one_column else "0 in each label's column.")
            )

    def _classes_lacking_in(self, examples: Examples) -> list[int]:
        labels = self.task.labels
        is_seen = np.zeros(len(labels.classes), bool)
        for start in range(0, len(examples), _ENTRIES_AT_ONCE):
            if is_seen.all():
                break
            entries = examples.entries(np.arange(start, min(start + _ENTRIES_AT_ONCE, len(examples))))
            is_seen[examples.label_ids(entries).flat() if labels.is_multi else labels.typed(entries["label"])] = True
        return [int(number) for number in np.flatnonzero(~is_seen)]

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        """Gives a pair a separator, unless the head that is kept has learnt to do without."""
        if len(self.task.columns) == 1 or tokenizer.pair.middle:
            return tokenizer
        if self.task.labels.are_of_base:
            self.reporter.notice("The base model joins the texts of a pair with no separator, and goes on doing so.")
            return tokenizer
        self.reporter.notice(
            "The tokenizer has no separator for a pair of texts, so its end token is put between them."
        )
        return pair_tokenizer(tokenizer, self.reporter)

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        labels = Labels.of_model(config)
        choice = LabelChoice(self.options.data.label, labels.is_multi, labels.classes)
        records = LabelledRecords(corpus, choice, columns_of(config))
        self.task.labels = matched_with_model(labels, set(islice(records.cells(), _CELLS_SAMPLED)), self.reporter)
        self.task.columns = records.first.texts
        self.layout = layout_for(labels)
        return records

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        assert isinstance(records, LabelledRecords)
        self.task.place_of = records.place_of
        labels = self.task.labels
        details = [labels.is_multi, labels.has_vectors, labels.unlabelled]
        key = [labels.classes, details if any(details) else None]  # Plain labels keep the key that caches have.
        encoding = Encoding(self.task.examples, self.layout, key, keeps_texts="all" if for_validation else "held out")
        if for_validation or self._is_of_version_1 or self.options.valid:
            return encoding
        return replace(encoding, revised=partial(self._keeping_every_class, encoding))

    def _keeping_every_class(self, encoding: Encoding, kept: Examples) -> Encoding | None:
        """Returns an encoding that holds out no row of the classes that were held out whole, if there are any."""
        lacking = set(self._classes_lacking_in(kept))
        if not lacking:
            return None

        def has_one(record: Record) -> bool:
            return not lacking.isdisjoint(self.task.labels.numbers_in(record.label or "") or ())

        return replace(encoding, key=[*encoding.key, sorted(lacking)], is_never_held_out=has_one)

    def findings(self) -> Findings:
        return self.task.assessment.findings(self._texts) if self.task.assessment else Findings()

    def _texts(self, entries: np.ndarray) -> list[str]:
        """Returns validation texts as they were written, or else decoded."""
        pairs = zip(self.valid.written(entries), self.valid.texts(entries), strict=True)
        return [" | ".join(written or [self.task.decode(ids) for ids in sides if ids]) for written, sides in pairs]

    @cached_property
    def scores(self) -> Labels:
        """The scores' mean and deviation. The survey stops counting new labels, which misleads in a sorted table."""
        if self._has_surveyed_all:
            return self.task.labels
        values = np.concatenate([sampled_entries(group)["label"] for group in self.data.groups])
        return Labels((), float(values.mean()), float(values.std()) or self.task.labels.deviation)

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        return row_sizes(self.task.template.size, length, entries)

    def dry_batch(self, rows: int, length: int) -> Batch:
        task = self.task
        ids = Ragged.of(np.random.default_rng(0).integers(0, task.tokenizer.size, (rows, length)).tolist())
        labels = task.labels.stand_ins(rows)
        return labelled_batch(ids, Ragged.repeated([], rows), labels, task.template, task.tokenizer.pad_id, length)

    def validation_length(self, plan: Plan, step_length: int) -> int:
        """Validation texts may be longer than any in training, and are read as `predict` would read them."""
        return self.options.data.length or max(plan.block_length, min(plan.model.context, self.longest_default_row))

    def ledger(self, plan: Plan) -> dict[str, Any]:
        cut = self.data.longer_than(self.task.template.size, plan.block_length)
        return self.data.account() | self.data.truncation(cut, plan.block_length)
