"""Derives a plan from the budget, the amount of text and the machine's speed.

Everything follows from one number: how many tokens the budget buys. This module finds that number and the model that
suits it, and asks its neighbours for the rest. scaling.py says where the constants come from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import PassLimit, Plan, Setup, Shape, Traits
from lmkiln.config.units import Duration, format_count, parse_duration
from lmkiln.planning.batches import BatchRules
from lmkiln.planning.fine_tuning import FineTuningRules
from lmkiln.planning.optimization import OptimizationRules
from lmkiln.planning.repeats import most_passes
from lmkiln.planning.scaling import ANCHOR_TOKENS, MANY_PASSES
from lmkiln.planning.shapes import distance_from_size, flops_per_token, matrix_parameters, new_shape
from lmkiln.planning.validation import plan_validation
from lmkiln.util.errors import InputError
from lmkiln.util.own_code import short

_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
_MOST_TOKENS_PER_WEIGHT = 10  # For long runs. nanochat trains on 8 to 12.
_MOST_WEIGHTS_PER_DATA_TOKEN = 6  # An estimate of where a model only learns its data by heart.
# These four are estimates. Counting takes about as long as this much training, for each weight of the embedding.
_COUNTING_FLOPS_PER_WEIGHT = 5e4
_MOST_COUNTED_WEIGHTS = 2**24  # Counting holds up the first step.
_MOST_COUNTED_WEIGHTS_OFF_CPU = 1.1 * 2**20  # An accelerator would stand idle meanwhile.
_MOST_SAMPLED_SHARE = 0.3  # Of the vocabulary. Sampling more saves too little time to repay its noise.


@dataclass
class Planner:
    """Makes plans for one run. It needs no device and no model, so it can be asked again at another speed."""

    options: TrainOptions
    data_tokens: int
    vocab_size: int
    resolve_shape: Callable[[Shape], Shape]  # Completes a shape from its architecture's real config.
    base: Shape | None = None
    efficient_batch: int = 0  # Below this, the device stands partly idle.
    traits: Traits = field(default_factory=Traits)
    valid_tokens: int | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def budget(self) -> Duration:
        return parse_duration(self.options.budget)

    @cached_property
    def _batches(self) -> BatchRules:
        return BatchRules(self.options, self.traits, self.data_tokens, self.base, self.efficient_batch, self.reasons)

    def plan(self, setup: Setup, flops: float | None) -> Plan:
        """Returns the plan. `flops` is all that a time budget buys, and other budgets don't use it."""
        is_cpu = setup.device == "cpu"
        shape = self._shape(flops, is_cpu)
        tuning = FineTuningRules(self.options, self.traits, self.data_tokens, self.reasons)
        frozen_layers = tuning.frozen_layers(shape, self._bought_tokens(shape, flops)) if self.base else 0
        shape.frozen_layers = frozen_layers
        tokens = self._trained_tokens(shape, flops)
        bought = self._bought_tokens(shape, flops)
        is_limited = tokens < bought
        length = self._batches.row_length(tokens)
        batch = self._batches.batch_tokens(tokens, length, busy_share=tokens / bought)
        passes = tokens / self._batches.epoch_tokens(length)
        optimization = OptimizationRules(self.options, self.traits, self.base, passes, self.reasons)

        longest = self.traits.longest_side or length
        if not self.base:
            shape.context = self.options.model.context or max(longest, self._batches.default_length(tokens))
        shape.dropout = optimization.dropout()
        shape = self.resolve_shape(shape)
        shape.frozen_layers = frozen_layers
        shape.frozen_parts = tuning.frozen_parts(shape)
        fine_tuning = tuning.plan(shape, tokens) if self.base and self.traits.freezes else None
        if longest > shape.context:
            raise InputError(f"Rows of {longest} tokens are longer than the model's context of {shape.context}.")

        self.reasons["tokens"] = f"{_rounded(passes)} passes over {format_count(self.data_tokens)} tokens"
        counted = self._counted_tokens(shape, tokens, length, is_cpu)
        if shape.sampled_tokens:
            self.reasons["softmax"] = "all of the vocabulary would take most of a step; validation uses all"
        rate_scale = tuning.rate_scale(shape, tokens) if fine_tuning else 1.0
        rates = optimization.rates(shape, batch, tokens / batch, counted_tokens=counted, scale=rate_scale)
        stages = self._batches.stages(shape, batch, length, passes)
        schedule = optimization.schedule(shape, rates, is_counted=counted > 0)
        validation, self.reasons["validation"] = plan_validation(
            self.options,
            self.traits,
            shape,
            tokens=tokens,
            valid_tokens=self.valid_tokens,
            passes=passes,
            has_base=self.base is not None,
            is_limited=is_limited,
        )
        return Plan(
            task=short(self.options.task),
            expected_tokens=round(tokens),
            pass_limit=self._pass_limit(is_expected=is_limited),
            model=shape,
            bigram_tokens=counted,
            fine_tuning=fine_tuning,
            block_length=length,
            tokens_per_block=self._batches.tokens_per_block(length),
            weighs_tokens=True,
            stages=stages,
            optimizer=rates,
            schedule=schedule,
            label_smoothing=optimization.label_smoothing(),
            validation=validation,
            setup=setup,
            reasons=self.reasons,
        )

    def _bought_tokens(self, shape: Shape, flops: float | None) -> float:
        """Returns how many tokens the whole budget would train a model of this shape on."""
        budget = self.budget
        batches = self._batches
        if budget.unit == "tokens":
            return max(1, budget.amount)
        if budget.unit == "epochs":
            return max(1, budget.amount * batches.epoch_tokens(batches.row_length(self.data_tokens)))
        tokens = ANCHOR_TOKENS
        for _ in range(12):  # The batch and the row length depend on the tokens in turn.
            length = batches.row_length(tokens)
            if flops:
                tokens = flops / flops_per_token(shape, batches.tokens_per_block(length))
            else:
                tokens = budget.amount * batches.batch_tokens(tokens, length)
        return max(1, tokens)

    def _trained_tokens(self, shape: Shape, flops: float | None) -> float:
        """Returns the tokens that the budget buys, or fewer if the limit on passes ends a time budget sooner."""
        tokens = self._bought_tokens(shape, flops)
        if self.budget.is_time and (limit := self._pass_limit()):
            for _ in range(2):  # Fewer tokens may mean shorter rows, which cut long examples.
                tokens = min(tokens, limit.passes * self._batches.epoch_tokens(self._batches.row_length(tokens)))
        return tokens

    def _pass_limit(self, is_expected: bool = False) -> PassLimit | None:
        """Returns a time budget's limit on passes. Other budgets get one too, as they may be resumed with a time."""
        if self.options.data.stream:  # Its length is a guess, which can be far too low.
            return None
        passes = most_passes(self.options, self.traits, self.data_tokens, self.base)
        return PassLimit(passes=passes, is_expected=is_expected)

    def _shape(self, flops: float | None, is_cpu: bool) -> Shape:
        """Returns the base's shape, the one that was asked for, or the widest that the budget trains well."""
        given = self.options.model
        if self.base:
            self.reasons["model"] = "from --base"
            return self.base.model_copy(update={"output_share": self.traits.output_share})
        shape_at = partial(self._new_shape, is_cpu)
        widths = [given.width] if given.width else _WIDTHS
        if given.size:
            depths = [given.layers] if given.layers else range(1, 129)
            shapes = [shape_at(width, layers) for width in widths for layers in depths]
            self.reasons["model"] = f"the shape nearest to {format_count(given.size)} parameters"
            return min(shapes, key=partial(distance_from_size, size=given.size))

        shapes = [shape_at(width, given.layers) for width in widths]
        affordable = [shape for shape in shapes if self._trains_well(shape, flops, is_cpu)]
        shape = affordable[-1] if affordable else shapes[0]
        if given.width:
            self.reasons["model"] = "given"
        elif affordable:
            ratio = self._trained_tokens(shape, flops) / matrix_parameters(shape)
            self.reasons["model"] = f"the largest that this budget and text train well: {ratio:.2g} tokens a weight"
        else:
            self.reasons["model"] = "the smallest shape"
        return shape

    def _new_shape(self, is_cpu: bool, width: int, layers: int | None) -> Shape:
        """Returns the task's usual shape, with a sampled softmax where that pays.

        Only a CPU gains from one. An accelerator would have to wait to learn which targets were not drawn.
        """
        shape = new_shape(self.options, self.traits, self.vocab_size, width, layers)
        samples = self.traits.samples_per_width * shape.width
        if is_cpu and samples <= _MOST_SAMPLED_SHARE * self.vocab_size:
            shape.sampled_tokens = samples
        return shape

    def _trains_well(self, shape: Shape, flops: float | None, is_cpu: bool) -> bool:
        """Tells whether the run has enough tokens, and the data enough text, for so many weights."""
        tokens = self._trained_tokens(shape, flops)
        weights: float = matrix_parameters(shape)
        signal = self.traits.signal
        if self._repays_counting(shape, tokens, is_cpu):
            signal = self.traits.counted_signal or signal
            if not shape.sampled_tokens:  # An output layer that is fitted to counts has less left to learn.
                weights -= 0.75 * shape.output_share * shape.width * shape.vocab_size
        weights /= signal
        tokens_per_weight = max(1.2, min(_MOST_TOKENS_PER_WEIGHT, 1.9 * (tokens / ANCHOR_TOKENS) ** 0.25))
        return tokens >= tokens_per_weight * weights and weights <= _MOST_WEIGHTS_PER_DATA_TOKEN * self.data_tokens

    def _repays_counting(self, shape: Shape, tokens: float, is_cpu: bool) -> bool:
        """Tells whether the model should start from counts of neighbouring tokens."""
        is_possible = self.traits.starts_from_counts and shape.initialisation == "tuned"
        weights = shape.vocab_size * shape.width
        is_quick = weights <= (_MOST_COUNTED_WEIGHTS if is_cpu else _MOST_COUNTED_WEIGHTS_OFF_CPU)
        is_cheap = _COUNTING_FLOPS_PER_WEIGHT * weights < 0.25 * tokens * flops_per_token(shape, 0)
        # Steps over text that repeats soon learn all that its counts say. A translator is slow to find its alignments.
        says_more = tokens <= MANY_PASSES * self.data_tokens or self.traits.has_two_sides
        return is_possible and is_quick and is_cheap and says_more

    def _counted_tokens(self, shape: Shape, tokens: float, length: int, is_cpu: bool) -> int:
        """Returns how many of the data's tokens are counted for the model's start, which may be none."""
        if not self._repays_counting(shape, tokens, is_cpu):
            return 0
        self.reasons["start"] = "counting relates the tokens sooner than steps would"
        # These bound the time that counting takes. A pair of texts costs the square of its length.
        most = 8e7 / self._batches.tokens_per_block(length) if shape.decoder_layers else 16e6
        return min(self.data_tokens, round(most))


def _rounded(passes: float) -> str:
    return f"{passes:.2g}" if passes < 10 else f"{passes:,.0f}"
