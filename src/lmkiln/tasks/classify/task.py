"""The classify task: its examples, its rows and its metrics."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.config.plan import Plan, Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.example_data import row_sizes
from lmkiln.data.batching.length_groups import sampled_entries
from lmkiln.data.preparing.example_writer import Encoding, encoded_texts
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.ragged import Ragged, columns_before, in_template, joined
from lmkiln.data.preparing.records import Records, survey_records
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.tokenizer import Template, TextTokenizer
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.classify.labels import Labels, PlaceFinder
from lmkiln.tasks.classify.metrics import class_metrics, score_metrics
from lmkiln.tasks.classify.options import ClassifyOptions
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

_LONGEST_SAMPLE = 128


class Classify(ExampleTask):
    """Makes an example of each text or pair, with its class's number or its score."""

    role = "classifier"
    options: ClassifyOptions
    # The batch source sets these from the data, or from a finished model.
    labels: Labels
    columns: Sequence[str]
    place_of: PlaceFinder

    @property
    def template(self) -> Template:
        return template_for(self.tokenizer, len(self.columns))

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        for record, texts in zip(records, encoded_texts(records, self.tokenizer), strict=True):
            yield [{**texts, "label": self.labels.value(record.label or "", self.place_of)}] if texts else "empty"

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        labels = self.labels.typed(examples.entries["label"])
        return labelled_batch(examples.first, examples.second, labels, self.template, self.tokenizer.pad_id, length)

    def configure(self, config: "Config") -> None:
        names = self.labels.classes or ("score",)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.labels.classes else "regression"
        config.pad_token_id = self.tokenizer.pad_id  # A decoder finds each row's last token by it.
        config.text_columns = list(self.columns)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        classes = len(self.labels.classes)
        predicted = []
        right = []
        for result in results:
            predicted.append(result.outputs.argmax(1) if classes else result.outputs[:, 0])
            right.append(result.batch.labels)
        both = (np.concatenate(predicted), np.concatenate(right))
        scores = class_metrics(*both, classes) if classes else score_metrics(*both)
        return {**scores, "examples": len(both[0])}

    def sample(self, model: "Model") -> str:
        from lmkiln.models.forward.objective import eval_step
        from lmkiln.tasks.classify.loss import ClassifierLoss

        valid = self.data.valid
        entries = valid.entries(np.unique(np.arange(3) * len(valid) // 3))
        length = min(_LONGEST_SAMPLE, self.options.data.length or self.options.model.context or _LONGEST_SAMPLE)
        batch = self.collate(valid.listed(entries, ClassifyBatches.layout), [], length)
        _, logits = eval_step(ClassifierLoss(model, Setup()), self.reporter, batch)
        lines = []
        for texts, row in zip(valid.texts(entries), logits, strict=True):
            text = " | ".join(" ".join(self.decode(ids).split())[:80] for ids in texts if ids)
            lines.append(f"{self.labels.predicted(row)}: {text}")
        return "\n".join(lines)


class ClassifyBatches(ExampleBatches):
    """Reads tables with labels, and finds from them the classes or the scale of the scores."""

    task: Classify
    layout = TwoRuns()
    record_noun = "row"

    def prepare(self, preparation: Preparation) -> None:
        task = self.task
        reading = task.options.data
        corpus, valid_corpus = preparation.find()
        records = LabelledRecords(corpus, reading.label)
        task.columns, label = records.columns()
        valid = LabelledRecords(valid_corpus, reading.label, trained_on=task.columns) if valid_corpus else None
        surveyed = survey_records(records, valid, self.reporter)
        if not surveyed.records:
            raise InputError(f"No row of {corpus.about} has both a text and a label in {label!r}. See --data.label.")
        task.labels = Labels.of(surveyed.labels, label or "", reading.label_kind, self.reporter, records.place_of)
        self._has_surveyed_all = len(surveyed.labels) <= MAX_CLASSES
        self.store(preparation, records, valid, surveyed)

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        records = LabelledRecords(corpus, self.options.data.label, trained_on=columns_of(config))
        self.task.labels = labels_of(config)
        self.task.columns, _ = records.columns()
        return records

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        assert isinstance(records, LabelledRecords)
        self.task.place_of = records.place_of
        return Encoding(self.task.examples, self.layout, [self.task.labels.classes, None])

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
        labels = task.labels.typed(np.full(rows, task.labels.mean))
        return labelled_batch(ids, Ragged.repeated([], rows), labels, task.template, task.tokenizer.pad_id, length)

    def validation_length(self, plan: Plan, step_length: int) -> int:
        """Validation texts may be longer than any in training, and are read as `predict` would read them."""
        return self.options.data.length or max(plan.block_length, min(plan.model.context, self.longest_default_row))

    def ledger(self, plan: Plan) -> dict[str, Any]:
        cut = self.data.longer_than(self.task.template.size, plan.block_length)
        return self.data.account() | self.data.truncation(cut, plan.block_length)


def labels_of(config: "Config") -> Labels:
    """Returns a trained model's labels. One with a single output gives a score."""
    if config.problem_type == "multi_label_classification":
        raise InputError("This model gives a text several labels at once. lmkiln handles one label or one score.")
    if config.num_labels == 1:
        return Labels(())
    return Labels(tuple(config.id2label[number] for number in range(config.num_labels)))


def columns_of(config: "Config") -> list[str]:
    """Returns the text columns that the model was trained on, if lmkiln trained it."""
    return list(getattr(config, "text_columns", ()))


def template_for(tokenizer: TextTokenizer, texts: int) -> Template:
    return tokenizer.pair if texts == 2 else tokenizer.single


def labelled_batch(
    first: Ragged, second: Ragged, labels: np.ndarray, template: Template, pad_id: int, length: int
) -> Batch:
    """Returns padded rows of the texts in the tokenizer's template, cut to `length`."""
    opening, first, *rest = in_template(template, first, second, length)
    ids, lengths = joined([opening, first, *rest], pad_id)
    is_real = columns_before(lengths, ids.shape[1])
    is_in_first = columns_before(opening.lengths + first.lengths + template.first_type_middle, ids.shape[1])
    extra = {"attention_mask": is_real * 1, "token_type_ids": (is_real & ~is_in_first) * template.second_type}
    return Batch(ids, labels, np.zeros_like(ids), extra, int(lengths.sum()))
