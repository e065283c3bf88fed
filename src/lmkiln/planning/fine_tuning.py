"""Chooses how a trained model spends a short budget: on solving for its head, on its upper layers, or on them all.

benchmarks/classifier_race.py measures what these rules give.
"""

import math
from dataclasses import dataclass

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import FineTuning, Shape, Traits
from lmkiln.config.units import parse_duration
from lmkiln.planning.scaling import MANY_PASSES
from lmkiln.planning.shapes import flops_per_token, model_save_seconds
from lmkiln.util.errors import InputError

# From either of these, counted as if every layer were trained, the lower layers repay their cost. They are estimates.
_MANY_EXAMPLES = 20_000
_ENOUGH_PASSES = 4
_FEWEST_TUNED_TOKENS = 20_000  # About forty steps. Fewer do less for the model than more examples do for its head.
_FEWEST_TUNED_PASSES = 2  # With fewer, the last layer alone did better on held-out rows of banking77.
_HEAD_EXAMPLES_PER_OUTPUT = 128
_MOST_HEAD_EXAMPLES = 20_000
_SOLVING_SHARE = 0.92  # Of a time budget. The rest is for validating.
_FIT_FLOPS_PER_WEIGHT = 200  # Of the head, for each example: some 50 passes of L-BFGS.
_MOST_KEPT_BYTES = 2**29
_USUAL_TUNED_TOKENS = 500_000  # A briefer run takes higher rates.
_MOST_RATE_SCALE = 2.0
# With eight examples a class, the lower rates gained a point on held-out rows of banking77.
_FEW_EXAMPLES_PER_OUTPUT = 32
_FEW_EXAMPLES_RATE_SCALE = 0.5


@dataclass(frozen=True)
class FineTuningRules:
    """In its methods, `tokens` is how many the budget buys for a model of the given shape."""

    options: TrainOptions
    traits: Traits
    data_tokens: int
    reasons: dict[str, str]

    @property
    def _examples(self) -> int:
        return sum((self.traits.row_lengths or {}).values()) or self.data_tokens

    @property
    def _example_tokens(self) -> float:
        rows = self.traits.row_lengths or {1: self.data_tokens}
        return sum(length * count for length, count in rows.items()) / self._examples

    @property
    def _useful_head_examples(self) -> int:
        """How many examples the head is solved on, where steps follow."""
        return min(self._examples, _HEAD_EXAMPLES_PER_OUTPUT * max(2, self.traits.solved_outputs), _MOST_HEAD_EXAMPLES)

    def frozen_layers(self, shape: Shape, tokens: float) -> int:
        """Returns how many of the lowest layers to leave as they are. `shape` has none frozen yet."""
        given = self.options.freeze
        layers = shape.layers + shape.decoder_layers
        if isinstance(given, str):
            self.reasons["frozen"] = "given"
            return 0
        if given is not None:
            has_head = not self.traits.output_share
            most = layers if has_head else layers - 1
            if given > most:
                raise InputError(f"--freeze {given} is too many for a model of {layers} layers. The most is {most}.")
            self.reasons["frozen"] = "given"
            return given
        is_short = tokens < min(_MANY_EXAMPLES * self._example_tokens, _ENOUGH_PASSES * self.data_tokens)
        if not (self.traits.freezes and is_short and parse_duration(self.options.budget).is_time):
            return 0
        # A frozen pass costs a third of a trained one, and one through half of the layers two thirds.
        solved_tokens = self._useful_head_examples * self._example_tokens
        tuned_tokens = (3 * tokens - solved_tokens) / 2
        if self.traits.solved_outputs:
            has_few_steps = tuned_tokens < _FEWEST_TUNED_TOKENS
            if has_few_steps and 3 * tokens < self.data_tokens:
                self.reasons["frozen"] = "so short a budget does most for the head alone"
                return layers
            solves_on_most = 2 * solved_tokens > self.data_tokens
            if has_few_steps or (solves_on_most and tuned_tokens < _FEWEST_TUNED_PASSES * self.data_tokens):
                self.reasons["frozen"] = "once the data has been through the others, the last layer costs little"
                return layers - 1
        self.reasons["frozen"] = "a short budget does more with more steps of the upper layers"
        return shape.layers // 2

    def frozen_parts(self, shape: Shape) -> list[str]:
        """Returns the parts that --freeze names, if it gives no number."""
        given = self.options.freeze
        if not isinstance(given, str):
            return []
        if given != "embeddings" and not shape.decoder_layers:
            raise InputError(
                f"--freeze {given} is for an encoder-decoder. For this model, give embeddings, or a number of its "
                f"{shape.layers} layers."
            )
        return given.split(",")

    def plan(self, shape: Shape, tokens: float) -> FineTuning:
        """Returns the remaining choices, once the shape says how many layers are frozen."""
        examples = tokens / self._example_tokens
        passes = examples / self._examples
        tuning = FineTuning(has_dropout=passes > MANY_PASSES or self.options.model.dropout is not None)
        if not tuning.has_dropout:
            self.reasons["regularise"] = "no dropout, as few examples repeat"
        if self.traits.solved_outputs:
            self.reasons["head"] = "fitted to the frozen model's features, before the first step"
            tuning.head_examples = self._useful_head_examples
            tuning.head_seconds = self._head_seconds(shape)
            if self._is_head_alone(shape):  # The clock ends it. The speed was only measured roughly.
                tuning.head_examples = min(self._examples, math.ceil(2 * examples))
        if shape.frozen_layers:
            wanted = self._examples if passes > 1 else tuning.head_examples
            tuning.kept_examples = min(wanted, int(_MOST_KEPT_BYTES / (4 * shape.width * self._example_tokens)))
        return tuning

    def rate_scale(self, shape: Shape, tokens: float) -> float:
        """Returns the factor for the usual rates of a published model."""
        if self._is_head_alone(shape):
            return 0.1  # The head is at its best already.
        if shape.began_tuned or self.options.lora.rank:
            return 1.0
        if tokens > MANY_PASSES * self.data_tokens:  # It is the data that is short, and not the time.
            has_few = self._examples < _FEW_EXAMPLES_PER_OUTPUT * self.traits.solved_outputs
            return _FEW_EXAMPLES_RATE_SCALE if has_few else 1.0
        return float(min(_MOST_RATE_SCALE, max(1.0, (_USUAL_TUNED_TOKENS / tokens) ** 0.5)))

    def _is_head_alone(self, shape: Shape) -> bool:
        return self.options.freeze is None and shape.frozen_layers == shape.layers

    def _head_seconds(self, shape: Shape) -> float | None:
        """Returns the time at which the pass over the head's examples must end, to leave time for the fit."""
        budget = parse_duration(self.options.budget)
        if not budget.is_time:
            return None
        frozen = shape.model_copy(update={"frozen_layers": shape.layers})
        passing = self._example_tokens * flops_per_token(frozen, self._example_tokens)
        fitting = _FIT_FLOPS_PER_WEIGHT * shape.width * self.traits.solved_outputs
        return (_SOLVING_SHARE * budget.amount - model_save_seconds(shape)) * passing / (passing + fitting)
