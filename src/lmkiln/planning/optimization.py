"""Chooses the optimizer, its rates, the schedule and the regularisation."""

import math
from dataclasses import dataclass
from typing import Literal

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Rates, Schedule, Shape, Traits
from lmkiln.planning.decoder_tuning import suited_to_weights
from lmkiln.planning.scaling import ANCHOR_BATCH, ANCHOR_WIDTH, MANY_PASSES

# benchmarks/sweep.py checks a new decoder's rates and dropout. These are estimates around that.
_MUON_TO_ADAMW_RATE = 7.5  # How much higher Muon's rate is, for a model with lmkiln's initialisation.
_STOCK_RATE = 3e-3  # AdamW's, for a new model with the stock initialisation.
_WARMUP_SHARE = 0.03
_FLAT_SHARE = 0.4
_FLAT_SHARE_AFTER_COUNTING = 0.15
_SMALL_SHARE_OF_COUNTED = 0.08  # Up to here, a task's rates after counting are at their lowest.


@dataclass(frozen=True)
class OptimizationRules:
    """`passes` is how often the run sees its data. Each choice is explained in `reasons`."""

    options: TrainOptions
    traits: Traits
    base: Shape | None
    passes: float
    reasons: dict[str, str]

    def dropout(self) -> float:
        """Returns a rate that grows as the data repeats more often."""
        repeats_often = self.passes > MANY_PASSES
        if repeats_often:
            self.reasons["regularise"] = f"the text is seen {self.passes:.0f} times"
        elif self.base:
            self.reasons["regularise"] = "dropout as in --base"
        else:
            self.reasons["regularise"] = "little text repeats"

        if self.options.model.dropout is not None:
            return self.options.model.dropout
        if not repeats_often or (self.base and not self.traits.has_two_sides):
            return 0.0
        start = self.traits.dropout_from_passes
        per_doubling = 0.05 if start <= 2 else 0.1
        return round(min(0.3, max(0, per_doubling * math.log2(self.passes / start))), 2)

    def label_smoothing(self) -> float:
        """Returns the given value, or one that rises to 0.1 during the second pass, for a task that uses any."""
        if self.traits.label_smoothing is not None:
            return self.traits.label_smoothing
        if not self.traits.smooths_labels:
            return 0.0
        return round(min(0.1, max(0, 0.1 * (self.passes - 1))), 2)

    def rates(self, shape: Shape, batch: int, steps: float, counted_tokens: int, scale: float = 1.0) -> Rates:
        """Returns the optimizer's settings, with rates that weren't given times `scale`.

        `counted_tokens` is how much text the model's start is counted from, if any.
        """
        given = self.options.optimizer
        is_tuned = shape.initialisation == "tuned"
        is_sampled = shape.sampled_tokens > 0
        name = self._optimizer_name(shape)
        self.reasons["rates"] = "matrix/embedding/output, " + ("given" if given.lr else "scaled to width and batch")

        matrix, embedding, output, vector = self._unscaled_rates(shape, name)
        scale *= (ANCHOR_WIDTH / shape.width) ** 0.5 * (batch / ANCHOR_BATCH) ** 0.15
        if counted_tokens:
            matrix_scale, embedding_scale, output_scale = self._counted_scales(batch * steps / counted_tokens)
            matrix *= matrix_scale
            embedding *= embedding_scale
            output *= output_scale
        matrix_lr = given.matrix_lr or given.lr or matrix * scale
        betas = given.betas or (0.8 if is_tuned else 0.9, 0.95)
        clip = given.clip
        if clip is None:
            clip = 0.0 if is_tuned and name == "muon" else 1.0
        rates = Rates(
            name=name,
            matrix_lr=matrix_lr,
            embedding_lr=given.embedding_lr or given.lr or embedding * scale,
            output_lr=given.output_lr or given.lr or output * scale * self.traits.output_rate_scale,
            vector_lr=given.lr or vector * scale,
            momentum=0.9 if batch < 32768 else 0.95,
            betas=(betas[0], betas[1]),
            weight_decay=self._weight_decay(matrix_lr, steps),
            clip=clip,
            orthogonalising_rounds=3 if shape.width <= 256 else 5,
            # AdamW that was asked for by name or by rate is the plain one.
            updates_used_rows=is_sampled or (bool(self.base) and not (shape.began_tuned or given.name or given.lr)),
            updates_used_output_rows=is_sampled,
        )
        size = self.traits.weight_size
        if size and (suited := suited_to_weights(rates, self.options, shape, size, batch, steps)):
            self.reasons["rates"] = f"matrix/embedding/output, scaled to the steps and to weights of about {size:g}"
            if suited.name == "muon":
                self.reasons["optimizer"] = "orthogonal updates for the adapters"
            return suited
        return rates

    def _counted_scales(self, trained_share: float) -> list[float]:
        """Returns what lowers the rates, so that steps over a share of the counted text don't undo what it taught."""
        growth = max(1, self.traits.signal * trained_share / _SMALL_SHARE_OF_COUNTED) ** 0.5
        return [min(1, growth * scale) for scale in self.traits.counted_rate_scales]

    def _is_our_base(self, shape: Shape) -> bool:
        """Tells whether all the weights of a model that lmkiln initialised are being trained further."""
        return bool(self.base and shape.began_tuned and not self.options.lora.rank)

    def _optimizer_name(self, shape: Shape) -> Literal["muon", "adamw"]:
        given = self.options.optimizer
        if given.name or given.lr:
            self.reasons["optimizer"] = "given"
            return given.name or "adamw"
        if self.base and not self._is_our_base(shape):
            self.reasons["optimizer"] = "the usual choice for a trained model"
            return "adamw"
        self.reasons["optimizer"] = "orthogonal updates for the layers' matrices, AdamW for the rest"
        return "muon"

    def _unscaled_rates(self, shape: Shape, name: str) -> tuple[float, float, float, float]:
        """Returns the rates of the matrices, embedding, output layer and vectors, at the anchor's width and batch."""
        is_tuned = shape.initialisation == "tuned"
        if is_tuned or self._is_our_base(shape):
            matrix, embedding, output, vector = self.traits.rates if is_tuned else self.traits.tuning_rates
            if name != "muon":
                matrix /= _MUON_TO_ADAMW_RATE
            return matrix, embedding, output, vector
        rate = self._fine_tuning_rate(shape) if self.base else _STOCK_RATE
        matrix = 3 * rate if name == "muon" else rate
        return matrix, rate, rate, rate

    def _fine_tuning_rate(self, shape: Shape) -> float:
        """Returns AdamW's unscaled rate for a published model. Narrow models have larger weights, and take more.

        Once scaled, it comes to about 5e-5 for BERT-base, which is the default of the transformers Trainer.
        """
        rate = 1.5e-4 * max(1, 768 / shape.width)
        if self.options.lora.rank:
            return rate * 10
        if shape.arch.endswith("t5"):  # T5's weights are larger too.
            return rate * 4
        return rate

    def _weight_decay(self, matrix_lr: float, steps: float) -> float:
        """Returns the decay that would, at the peak rate, shrink weights by some e-folds over the run."""
        given = self.options.optimizer
        if given.weight_decay is not None:
            return given.weight_decay
        if self.base or given.lr:
            return 0.0
        folds = self.passes / MANY_PASSES if self.passes > MANY_PASSES else min(1.5, steps / 10_000)
        return min(0.2, folds / (matrix_lr * steps))

    def schedule(self, shape: Shape, rates: Rates, is_counted: bool) -> Schedule:
        """Returns the learning rate's schedule. By default it is flat, and then falls linearly to zero."""
        given = self.options.schedule
        warmup = given.warmup
        if warmup is None:
            needs_warmup = shape.initialisation != "tuned" or rates.name == "adamw"
            warmup = _WARMUP_SHARE if needs_warmup else self.traits.warmup
        name = given.name or "trapezoid"
        flat = 0.0
        if name == "trapezoid":
            flat = _FLAT_SHARE_AFTER_COUNTING if is_counted else _FLAT_SHARE
        self.reasons["schedule"] = "given" if given.name else f"flat for {flat:.0%}, then to zero as the budget ends"
        return Schedule(name=name, warmup=warmup, flat=flat)
