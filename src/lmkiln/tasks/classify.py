"""Predicting a class or a real-valued score, for a text or a pair of texts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.data.example_store import Examples
from lmkiln.data.grouping import GroupedExamples, sampled_entries
from lmkiln.data.labels import Labels
from lmkiln.data.preparation import Preparation
from lmkiln.data.prepared_examples import PreparedExamples, row_sizes
from lmkiln.data.ragged import Ragged, columns_before, in_template, joined
from lmkiln.data.records import LabelledRecords, survey_records
from lmkiln.data.rows import Batch, share_of
from lmkiln.data.tokenizer import Template, TextTokenizer
from lmkiln.errors import InputError
from lmkiln.hub import locate
from lmkiln.scoring.labels import class_metrics, score_metrics
from lmkiln.tasks.base import Assess, Metrics, Task

if TYPE_CHECKING:
    from lmkiln.models.building import Model
    from lmkiln.models.configs import Config
    from lmkiln.models.objective import Objective

LONGEST_DEFAULT_ROW = 512
_MOST_OFFSET_WITHOUT_BIAS = 30  # In deviations of the scores.
_MOST_OFFSET_IN_FP32 = 2**20  # There fp32's steps are up to an eighth of a deviation.


class Classify(Task):
    role = "classifier"
    next_command = "predict {} --input FILE"
    data: PreparedExamples
    _untrained_output = 0.0  # What a new output layer gives. It depends on the model, which may have no bias.

    def prepare(self, preparation: Preparation) -> PreparedExamples:
        reading = self.options.data
        corpus, valid_corpus = preparation.find()
        records = LabelledRecords(corpus, reading.label)
        self._columns, label = records.columns()
        valid = LabelledRecords(valid_corpus, reading.label, trained_on=self._columns) if valid_corpus else None
        surveyed = survey_records(records, valid, self.reporter)
        if not surveyed.records:
            raise InputError(f"No row of {corpus.about} has both a text and a label in {label!r}. See --data.label.")
        self._labels = Labels.of(surveyed.labels, label or "", reading.label_kind, self.reporter, records.place_of)
        self._has_surveyed_all = len(surveyed.labels) <= MAX_CLASSES
        basis = preparation.basis([corpus], valid.corpora if valid else [], surveyed, self.role)
        self._template = template_for(basis.tokenizer, len(self._columns))
        return PreparedExamples(preparation, basis, records, valid, surveyed, labels=self._labels)

    @cached_property
    def _scores(self) -> Labels:
        """The scores' mean and deviation. The survey stops counting new labels, which misleads in a sorted table."""
        if self._has_surveyed_all:
            return self._labels
        values = np.concatenate([sampled_entries(group)["label"] for group in self.data.groups])
        return Labels((), float(values.mean()), float(values.std()) or self._labels.deviation)

    def _examples(self, plan: Plan) -> GroupedExamples:
        return self.data.grouped(plan, partial(row_sizes, self._template.size, plan.block_length))

    def traits(self) -> Traits:
        # Adapters raise every rate tenfold. A squared error diverges if its output layer's is raised again.
        has_raised_rate = bool(self.options.lora.rank) and not self._labels.classes
        return Traits(
            arch="modernbert",
            head_size=32,
            output_share=0.0,
            signal=0.1,
            rates=(0.003, 0.05, 0.003, 0.003),
            tuning_rates=(0.006, 0.12, 0.0004, 0.001),
            batch_scale=0.5,
            output_rate_scale=10 if self.options.base and not has_raised_rate else 1,
            contexts=(LONGEST_DEFAULT_ROW,) * 4,
            keeps_best=True,
            row_lengths=self.data.row_lengths(self._template.size),
        )

    def config(self, shape: Shape | None) -> "Config":
        config, names = super().config(shape), self._labels.classes or ("score",)
        config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self._labels.classes else "regression"
        config.pad_token_id = self.data.tokenizer.pad_id  # A decoder finds each row's last token by it.
        config.text_columns = list(self._columns)
        scores = self._scores if shape and shape.has_standard_scores else self._labels
        config.score_deviation = None if self._labels.classes else scores.deviation
        return config

    def settle(self, shape: Shape) -> Shape:
        return super().settle(shape).model_copy(update={"has_standard_scores": not self._labels.classes})

    def has_fused_kernels(self, shape: Shape) -> bool:
        return False

    def model(self, shape: Shape) -> "Model":
        from lmkiln.models.building import output_layer
        from lmkiln.models.configs import read_config, role_of
        from lmkiln.models.score_units import use_standard_units

        model = super().model(shape)
        output = output_layer(model).requires_grad_()
        base = read_config(locate(self.options.base, "model")) if self.options.base else None
        scores = self._scores if shape.has_standard_scores else self._labels
        keeps_head = base is not None and role_of(base) == "classifier" and base.id2label == model.config.id2label
        if keeps_head and shape.has_standard_scores:
            keeps_head = _has_like_units(base, output.bias, scores)
        if not keeps_head:
            output.weight.detach().zero_()
            if output.bias is not None:
                output.bias.detach().fill_(scores.mean)
        self._untrained_output = scores.mean if output.bias is not None else 0.0
        if shape.has_standard_scores:
            use_standard_units(output, *self._units(shape, has_bias=output.bias is not None))
        return model

    def _units(self, shape: Shape, has_bias: bool) -> tuple[float, float]:
        """The offset and the scale that bring the scores to a size of about one."""
        mean = self._scores.mean
        deviation = self._scores.deviation
        about = f"The scores lie around {mean:.9g}, with a deviation of only {deviation:.3g}"
        if not has_bias and abs(mean) > _MOST_OFFSET_WITHOUT_BIAS * deviation:
            raise InputError(
                f"{about}, and the output layer of a {shape.arch} model has no bias to hold such an offset.\n"
                f"Subtract {mean:.9g} from the scores, or train an encoder, such as BERT or lmkiln's default."
            )
        if abs(mean) > 8 * _MOST_OFFSET_IN_FP32 * deviation:
            raise InputError(
                f"{about}: a model's 32-bit numbers can't tell them apart.\nSubtract {mean:.9g} from them."
            )
        if abs(mean) > _MOST_OFFSET_IN_FP32 * deviation:
            self.reporter.notice(f"{about}, so a model's 32-bit numbers round them coarsely. Subtract {mean:.9g}.")
        return (mean, deviation) if has_bias else (0.0, math.hypot(mean, deviation))

    def objective(self, model: "Model", plan: Plan) -> "Objective":
        from lmkiln.models.classifier_loss import ClassifierLoss

        return ClassifierLoss(model, plan.setup)

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self._examples(plan).per_epoch

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        return self._examples(plan).in_batch(position)

    def _rank_batch(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        entries = self._examples(plan).entries(position, blocks, share_of(blocks, rank, ranks))
        return self._batch(self.data.groups[0], entries, length)

    def _batch(self, examples: Examples, entries: np.ndarray, length: int) -> Batch:
        labels = typed_labels(entries["label"], self._labels)
        return _batch_of_sides(*examples.sides(entries), labels, self._template, self.data.tokenizer, length)

    def rehearsal_batch(self, rows: int, length: int) -> Batch:
        ids = np.random.default_rng(0).integers(0, self.data.tokenizer.size, (rows, length)).tolist()
        labels = typed_labels(np.full(rows, self._labels.mean), self._labels)
        return labelled_batch([(row, []) for row in ids], labels, self._template, self.data.tokenizer, length)

    def _validation_batches(self, tokens: int, length: int) -> Iterator[Batch]:
        for entries in self.data.validation_entries(tokens, partial(row_sizes, self._template.size, length)):
            yield self._batch(self.data.valid, entries, length)

    def validate(self, assess: Assess, model: "Model", plan: Plan, length: int) -> Metrics:
        length = self.options.data.length or max(plan.block_length, min(plan.model.context, LONGEST_DEFAULT_ROW))
        return classifier_metrics(assess, self._validation_batches(plan.validation.tokens, length))

    def untrained_metrics(self, plan: Plan) -> Metrics:
        """A new output layer gives every class the same chance, or every text the same score."""
        classes = len(self._labels.classes)
        deviation = (self._scores if plan.model.has_standard_scores else self._labels).deviation

        def assess(batch: Batch) -> tuple[float, np.ndarray]:
            outputs = np.full((len(batch.labels), classes or 1), self._untrained_output)
            if classes:
                return len(outputs) * math.log(classes), outputs
            return float(np.square((outputs[:, 0] - batch.labels) / deviation).sum()), outputs

        return classifier_metrics(assess, self._validation_batches(plan.validation.tokens, plan.block_length))

    def badness(self, metrics: Metrics) -> tuple[float, ...]:
        """The loss rises with mere overconfidence, so it only breaks ties."""
        return (-metrics["matthews"], metrics["loss"]) if self._labels.classes else (metrics["loss"],)

    def sample(self, model: "Model") -> str:
        from lmkiln.models.classifier_loss import ClassifierLoss
        from lmkiln.models.objective import assess

        valid, lines = self.data.valid, []
        entries = valid.entries(np.unique(np.arange(3) * len(valid) // 3))
        batch = self._batch(valid, entries, min(128, self.options.data.length or self.options.model.context or 128))
        _, logits = assess(ClassifierLoss(model, Setup()), self.reporter, batch)
        for texts, row in zip(valid.texts(entries), logits, strict=True):
            text = " | ".join(" ".join(self.data.tokenizer.decode(ids).split())[:80] for ids in texts if ids)
            lines.append(f"{label_of(row, self._labels)}: {text}")
        return "\n".join(lines)

    def usage(self) -> str:
        example = '"An example."' if len(self._columns) == 1 else '{"text": "One.", "text_pair": "Another."}'
        return self._with_pipeline(f"print(model({example}))")

    def account(self, plan: Plan) -> dict[str, Any]:
        cut = self.data.longer_than(self._template.size, plan.block_length)
        return self.data.account() | self.data.truncation(cut, plan.block_length)


def _has_like_units(base: "Config", bias: Any, scores: Labels) -> bool:
    """Whether a base model's scores are near enough to these for its output layer to be a better start than none."""
    deviation = getattr(base, "score_deviation", None) or 1.0  # Published models' scores have about that size.
    offset = scores.mean if bias is None else bias.item()
    return 0.1 < deviation / scores.deviation < 10 and abs(offset - scores.mean) < 10 * scores.deviation


def template_for(tokenizer: TextTokenizer, texts: int) -> Template:
    return tokenizer.pair if texts == 2 else tokenizer.single


def typed_labels(values: np.ndarray, labels: Labels) -> np.ndarray:
    return values.astype(np.int64 if labels.classes else np.float32)


def label_of(logits: np.ndarray, labels: Labels) -> str:
    """The class's name, or the score with all the digits that fp32 holds, which one with an offset needs."""
    return labels.classes[logits.argmax()] if labels.classes else str(np.float32(logits[0]))


def labelled_batch(
    texts: Sequence[tuple[list[int], list[int]]],
    labels: np.ndarray,
    template: Template,
    tokenizer: TextTokenizer,
    length: int,
) -> Batch:
    first, second = map(Ragged.of, zip(*texts, strict=True))
    return _batch_of_sides(first, second, labels, template, tokenizer, length)


def _batch_of_sides(
    first: Ragged, second: Ragged, labels: np.ndarray, template: Template, tokenizer: TextTokenizer, length: int
) -> Batch:
    opening, first, *rest = in_template(template, first, second, length)
    ids, lengths = joined([opening, first, *rest], tokenizer.pad_id)
    real = columns_before(lengths, ids.shape[1])
    in_first = columns_before(opening.lengths + first.lengths + template.first_type_middle, ids.shape[1])
    extra = {"attention_mask": real * 1, "token_type_ids": (real & ~in_first) * template.second_type}
    return Batch(ids, labels, np.zeros_like(ids), extra, int(lengths.sum()))


def classifier_metrics(assess: Assess, batches: Iterable[Batch]) -> Metrics:
    total, outputs, predicted, right = 0.0, 1, [], []
    for batch in batches:
        loss, logits = assess(batch)
        total, outputs = total + loss, logits.shape[1]
        predicted.append(logits.argmax(1) if outputs > 1 else logits[:, 0])
        right.append(batch.labels)
    both = np.concatenate(predicted), np.concatenate(right)
    scores = class_metrics(*both, outputs) if outputs > 1 else score_metrics(*both)
    return {"loss": total / len(both[0]), **scores, "examples": len(both[0])}
