"""Builds a classifier, and starts its output layer."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.data.batching.batch import Batch
from lmkiln.hub.names import locate
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.batch_source import EvalStep, Results
from lmkiln.tasks.card_code import with_pipeline
from lmkiln.tasks.classify.batches import ClassifyBatches
from lmkiln.tasks.classify.labels import Labels
from lmkiln.tasks.classify.task import Classify
from lmkiln.tasks.kinds import kind_of
from lmkiln.tasks.recipe import HEAD_TRAITS, NEW_HEAD_RATE_SCALE, Recipe
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config
    from lmkiln.models.forward.objective import Objective
    from lmkiln.tasks.classify.head import Softening

_MOST_OFFSET_WITHOUT_BIAS = 30  # In deviations of the scores. GPT-2 still learnt, slowly, at 24.
_MOST_OFFSET_IN_FP32 = 2**20  # There fp32's steps are up to an eighth of a deviation.


class ClassifyRecipe(Recipe):
    task: Classify
    batches: ClassifyBatches
    keeps_head = False  # Whether `model` left the base model's own output layer in place.
    _softening: "Softening | None" = None
    _untrained_output = 0.0  # What a new output layer gives. It depends on the model, which may have no bias.

    def traits(self) -> Traits:
        # Adapters raise every rate tenfold. A squared error diverges if its output layer's is raised again.
        has_raised_rate = bool(self.options.lora.rank) and not self.task.labels.classes
        return replace(
            HEAD_TRAITS,
            output_rate_scale=NEW_HEAD_RATE_SCALE if self.options.base and not has_raised_rate else 1,
            contexts=(self.batches.longest_default_row,) * 4,
            row_lengths=self.batches.data.row_lengths(self.task.template.size),
            freezes=True,
            solved_outputs=0 if self._has_base_labels() else len(self.task.labels.classes) or 1,
        )

    def _has_base_labels(self) -> bool:
        """Tells whether --base is a classifier of these very labels."""
        from lmkiln.models.configs import read_config

        if not self.options.base:
            return False
        base = read_config(locate(self.options.base, "model"))
        has_same_names = kind_of(base) == self.kind and base.id2label == self.config(None).id2label
        return has_same_names or self.task.labels.are_of_base

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.forward.bert import is_bert_like

        return bool(self.options.base) and is_bert_like(self.config(shape))

    def _scores(self, shape: Shape | None) -> Labels:
        """Runs of format version 1 took the scores' mean and deviation from the survey, and go on with those."""
        return self.batches.scores if shape and shape.has_standard_scores else self.task.labels

    def config(self, shape: Shape | None) -> "Config":
        config = super().config(shape)
        config.score_deviation = None if self.task.labels.classes else self._scores(shape).deviation
        return config

    def resolve_shape(self, shape: Shape) -> Shape:
        real = super().resolve_shape(shape)
        real.has_standard_scores = not self.task.labels.classes
        real.labels = self.task.labels.describe()
        return real

    def model(self, shape: Shape) -> "Model":
        from lmkiln.models.builder import output_layer
        from lmkiln.models.configs import read_config
        from lmkiln.tasks.classify.score_units import use_standard_units

        model = super().model(shape)
        output = output_layer(model).requires_grad_()
        base = read_config(locate(self.options.base, "model")) if self.options.base else None
        scores = self._scores(shape)
        self.keeps_head = self._has_base_labels()
        if self.keeps_head and shape.has_standard_scores:
            self.keeps_head = _has_like_units(base, output.bias, scores)
        if not self.keeps_head:
            output.weight.detach().zero_()
            if output.bias is not None:
                output.bias.detach().fill_(scores.mean)
        self._untrained_output = scores.mean if output.bias is not None else 0.0
        if shape.has_standard_scores:
            use_standard_units(output, *self._units(shape, has_bias=output.bias is not None))
        return model

    def _units(self, shape: Shape, has_bias: bool) -> tuple[float, float]:
        """Returns the offset and the scale that bring the scores to a size of about one."""
        mean = self.batches.scores.mean
        deviation = self.batches.scores.deviation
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
            self.task.reporter.notice(f"{about}, so a model's 32-bit numbers round them coarsely. Subtract {mean:.9g}.")
        return (mean, deviation) if has_bias else (0.0, math.hypot(mean, deviation))

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        from lmkiln.models.forward.bert import fast_encoder
        from lmkiln.models.freezing import head_modules, switch_off_dropout
        from lmkiln.tasks.classify.loss import ClassifierLoss, FastClassifierLoss

        if not (plan and plan.fine_tuning):
            return ClassifierLoss(model, plan.setup if plan else Setup())
        if plan.head_examples and self.options.model.dropout is None:
            switch_off_dropout(head_modules(model))  # Its noise would swamp the small differences that the head reads.
        if encoder := fast_encoder(model, plan.setup):
            return FastClassifierLoss(model, plan.setup, encoder, plan.model.frozen_layers)
        return ClassifierLoss(model, plan.setup)

    def teacher_objective(self, model: "Model", setup: Setup) -> "Objective":
        from lmkiln.models.forward.bert import fast_encoder
        from lmkiln.tasks.classify.loss import ClassifierLoss, FastClassifierLoss

        taught = Labels.of_model(model.config)
        labels = self.task.labels
        if (set(taught.classes), taught.is_multi) != (set(labels.classes), labels.is_multi):
            differing = sorted(set(taught.classes) ^ set(labels.classes))[:5]
            raise InputError(
                f"--teacher predicts {taught.describe()}, and the data has {labels.describe()}. Not in both: "
                f"{', '.join(differing) or 'none'}. Give a teacher that was trained on these labels."
            )
        encoder = fast_encoder(model, setup)
        return FastClassifierLoss(model, setup, encoder, frozen_layers=0) if encoder else ClassifierLoss(model, setup)

    def solve_head(self, objective: Any, plan: Plan, eval_step: EvalStep, has_time: Callable[[], bool]) -> None:
        from lmkiln.models.builder import output_layer
        from lmkiln.tasks.classify.head import solve_head

        has_bias = output_layer(objective.model).bias is not None
        units = self._units(plan.model, has_bias) if plan.model.has_standard_scores else None
        batches = self.batches.first_batches(plan, plan.head_examples)
        self._softening = solve_head(objective, eval_step, batches, has_time, units)

    def before_first_step(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.builder import output_layer

        if self._softening and plan.model.frozen_layers < plan.model.layers:
            self._softening.apply(output_layer(model))

    def untrained_metrics(self, plan: Plan) -> Metrics:
        """A new output layer gives every class the same chance, or every text the same score."""
        classes = len(self.task.labels.classes)
        deviation = self._scores(plan.model).deviation

        def eval_step(batch: Batch) -> tuple[float, np.ndarray]:
            outputs = np.full((len(batch.labels), classes or 1), self._untrained_output)
            if batch.is_multi_label:
                return outputs.size * math.log(2), outputs
            if classes:
                return len(outputs) * math.log(classes), outputs
            return float(np.square((outputs[:, 0] - batch.labels) / deviation).sum()), outputs

        results = Results(eval_step, self.batches.evaluation_batches(plan.block_length, plan.validation.tokens))
        scores = self.task.score(None, results)
        return {"loss": results.mean_loss(), **scores}

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        """The loss rises with mere overconfidence, so it only breaks ties."""
        labels = self.task.labels
        if not labels.classes:
            return (metrics["loss"],)
        if labels.is_multi:  # A few rare labels sway the macro mean, and the micro mean overlooks them.
            return (-metrics["macro_f1"] - metrics["micro_f1"], metrics["loss"])
        return (-metrics["matthews"], metrics["loss"])

    def selection_margin(self, metrics: Metrics) -> float:
        """Two models of a run disagree on about a tenth of the examples, and this is the standard error of that."""
        return math.sqrt(0.1 / metrics["examples"]) if self.task.labels.classes else 0.0

    def calibrate(self, model: "Model", calibration: dict[str, Any]) -> Metrics:
        from lmkiln.tasks.classify.calibrated_layer import calibrate_output_layer

        return calibrate_output_layer(model, **calibration)

    def usage(self, context: int) -> str:
        example = (
            '"A dog runs in the park."' if len(self.task.columns) == 1 else '{"text": "One.", "text_pair": "Another."}'
        )
        if not self.task.labels.is_multi:
            return with_pipeline("text-classification", context, f"print(model({example}, truncation=True))")
        use = (
            'thresholds = getattr(model.model.config, "label_thresholds", {})\n'
            f"scores = model([{example}], top_k=None, truncation=True)[0]\n"
            'print([each for each in scores if each["score"] > thresholds.get(each["label"], 0.5)])'
        )
        return with_pipeline("text-classification", context, use)


def _has_like_units(base: "Config", bias: Any, scores: Labels) -> bool:
    """Tells whether a base model's scores are near enough to these for its output layer to be a better start."""
    deviation = getattr(base, "score_deviation", None) or 1.0  # Published models' scores have about that size.
    offset = scores.mean if bias is None else bias.item()
    return 0.1 < deviation / scores.deviation < 10 and abs(offset - scores.mean) < 10 * scores.deviation
