"""The classify task: its examples, its rows and its metrics."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.data.preparing.example_writer import encoded_texts
from lmkiln.data.preparing.layouts import ExampleList, LabelLists, Layout, TwoRuns
from lmkiln.data.preparing.ragged import Ragged, columns_before, in_template, joined
from lmkiln.data.reading import Record
from lmkiln.data.tokenizers.tokenizer import Template, TextTokenizer
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.classify.assessment import Assessment
from lmkiln.tasks.classify.labels import Labels, PlaceFinder
from lmkiln.tasks.classify.metrics import score_metrics
from lmkiln.tasks.classify.options import ClassifyOptions

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

_LONGEST_SAMPLE = 128


class Classify(ExampleTask):
    """Makes an example of each text or pair, with its class's number, its classes' numbers or its score."""

    role = "classifier"
    options: ClassifyOptions
    # The batch source sets these from the data, or from a finished model.
    labels: Labels
    columns: Sequence[str]
    place_of: PlaceFinder
    calibrates = False
    assessment: Assessment | None = None  # Of the latest results that were scored, if the labels are classes.

    @property
    def template(self) -> Template:
        return template_for(self.tokenizer, len(self.columns))

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        for record, texts in zip(records, encoded_texts(records, self.tokenizer), strict=True):
            if not texts:
                yield "empty"
            elif (label := self.labels.value(record.label or "", self.place_of)) is None:
                yield "unlabelled"
            else:
                yield [{**texts, "label": label}]

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        if (ids := examples.label_ids) is None:
            labels = self.labels.typed(examples.entries["label"])
        else:
            labels = self.labels.stand_ins(len(examples))
            labels[np.repeat(np.arange(len(ids)), ids.lengths), ids.flat()] = 1
        return labelled_batch(examples.first, examples.second, labels, self.template, self.tokenizer.pad_id, length)

    def configure(self, config: "Config") -> None:
        self.labels.configure(config)
        config.pad_token_id = self.tokenizer.pad_id  # A decoder finds each row's last token by it.
        config.text_columns = list(self.columns)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        if self.labels.classes:
            self.assessment = Assessment(self.labels, results, self.calibrates, _has_bias(model))
            return self.assessment.metrics()
        pairs = [(result.outputs[:, 0], result.batch.labels) for result in results]
        predicted, right = map(np.concatenate, zip(*pairs, strict=True))
        return {**score_metrics(predicted, right), "examples": len(right)}

    def sample(self, model: "Model") -> str:
        from lmkiln.models.forward.objective import eval_step
        from lmkiln.tasks.classify.loss import ClassifierLoss

        valid = self.data.valid
        entries = valid.entries(np.unique(np.arange(3) * len(valid) // 3))
        length = min(_LONGEST_SAMPLE, self.options.data.length or self.options.model.context or _LONGEST_SAMPLE)
        batch = self.collate(valid.listed(entries, layout_for(self.labels)), [], length)
        _, logits = eval_step(ClassifierLoss(model, Setup()), self.reporter, batch)
        labels = Labels.of_model(model.config)  # Once it is calibrated, the config may have thresholds.
        lines = []
        for texts, row in zip(valid.texts(entries), logits, strict=True):
            text = " | ".join(" ".join(self.decode(ids).split())[:80] for ids in texts if ids)
            lines.append(f"{labels.predicted(row) or '(none)'}: {text}")
        return "\n".join(lines)


def layout_for(labels: Labels) -> Layout:
    return LabelLists() if labels.is_multi else TwoRuns()


def _has_bias(model: "Model | None") -> bool:
    from lmkiln.models.builder import output_layer

    return model is not None and output_layer(model).bias is not None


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
    return Batch(ids, labels, np.zeros_like(ids), extra, int(lengths.sum()), is_multi_label=labels.ndim == 2)
