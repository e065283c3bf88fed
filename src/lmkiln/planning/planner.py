"""The rules that derive a plan from the budget, the amount of text and the machine's speed.

Everything follows from one number: how many tokens the budget buys. docs/training.md states each rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lmkiln.config.hardware import Hardware
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import PassLimit, Plan, Rates, Schedule, Setup, Shape, Stage, Traits, Validation
from lmkiln.config.units import Duration, format_bytes, format_count, parse_duration
from lmkiln.devices.expected_hardware import expected_hardware
from lmkiln.planning.repeats import most_passes
from lmkiln.planning.shapes import distance_from_size, matrix_parameters, new_shape
from lmkiln.util.errors import InputError
from lmkiln.util.own_code import short

_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
_ANCHOR_TOKENS, _ANCHOR_BATCH, _ANCHOR_WIDTH = 2.5e6, 2048, 128  # Where the rates were tuned.
_MANY_PASSES = 2.5
_LARGEST_COUNTED_VOCABULARY = 4096  # The cost grows with its square, and holds up the first step.
_SHORT_ROWS_SHARE = 0.7
_BRIEF_RUN_TOKENS = 2.2e6  # From here, a new decoder's batch holds 16 rows of 256.
_SHORTEST_PACKED_ROW = 256
_RAMP_SHARE, _RAMP_STAGES = 0.6, 12
_FEWEST_STEPS = 1000  # A batch grows to keep a device busy only while about this many are left.


def _power_of_two(value: float, lowest: int, highest: int) -> int:
    return int(min(highest, max(lowest, 2 ** round(math.log2(max(1, value))))))


def _rounded(passes: float) -> str:
    return f"{passes:.2g}" if passes < 10 else f"{passes:,.0f}"


def vocabulary_size(options: TrainOptions, characters: int, counts_repay: bool = False) -> tuple[int, str]:
    """From the budget as written, the kind of device and the amount of text. A timing would vary the prepared data."""
    budget, hardware = parse_duration(options.budget), Hardware("cpu")
    if budget.is_time:
        hardware = expected_hardware(options)
        tokens = hardware.tokens_in(budget.amount)
    elif budget.unit == "steps":
        if not options.batch_tokens and budget.amount > _FEWEST_STEPS:
            hardware = expected_hardware(options)
        tokens = budget.amount * (options.batch_tokens or max(_ANCHOR_BATCH, hardware.busy_batch))
    else:
        tokens = budget.amount * (characters / 3.5 if budget.unit == "epochs" else 1)
    by_budget = _power_of_two(2048 * (tokens / _ANCHOR_TOKENS) ** 0.42, 1024, 32768)
    is_counted = counts_repay and not (options.data.stream or options.data.weights or options.optimizer.lr)
    if is_counted and not options.model.arch and tokens >= 4e5:  # Counting pays for the rarer tokens.
        by_budget = max(by_budget, _LARGEST_COUNTED_VOCABULARY)
    by_text = _power_of_two(1.2 * characters**0.5, 512, 32768)
    if by_text < by_budget:
        return by_text, f"{format_bytes(characters)} of text would leave a larger one's tokens too rare"
    where = "" if hardware.kind == "cpu" else f" on {hardware.describe()}"
    return by_budget, f"a larger output layer would not repay its cost in {options.budget}{where}"


def flops_per_token(shape: Shape, length: float) -> float:
    return 6 * matrix_parameters(shape) + 6 * shape.layers * shape.width * length


@dataclass
class Planner:
    options: TrainOptions
    data_tokens: int
    vocab_size: int
    resolve_shape: Callable[[Shape], Shape]
    base: Shape | None = None
    efficient_batch: int = 0  # Below this, the device stands partly idle.
    traits: Traits = field(default_factory=Traits)
    valid_tokens: int | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def budget(self) -> Duration:
        return parse_duration(self.options.budget)

    def plan(self, setup: Setup, flops: float | None) -> Plan:
        """`flops` is all that a time budget buys. Other budgets don't use it."""
        shape = self._shape(flops)
        tokens = self._tokens(shape, flops)
        length = self._length(tokens)
        passes = tokens / self._epoch_tokens(length)
        bought = self._bought_tokens(shape, flops)
        batch = self._batch(tokens, length, busy_share=tokens / bought)
        longest = self.traits.longest_side or length
        if not self.base:
            shape.context = self.options.model.context or max(longest, self._default_length(tokens))
        shape.dropout = self._dropout(shape, passes)
        shape = self.resolve_shape(shape)
        if longest > shape.context:
            raise InputError(f"Rows of {longest} tokens are longer than the model's context of {shape.context}.")
        self.reasons["tokens"] = f"{_rounded(passes)} passes over {format_count(self.data_tokens)} tokens"
        counted = self._counted_tokens(shape, tokens, length)
        rates = self._rates(shape, batch, tokens / batch, passes, self.traits.counted_rate_scale if counted else 1)
        return Plan(
            task=short(self.options.task),
            expected_tokens=round(tokens),
            pass_limit=self._pass_limit(is_expected=tokens < bought),
            model=shape,
            bigram_tokens=counted,
            block_length=length,
            tokens_per_block=self._tokens_per_block(length),
            weighs_tokens=True,
            stages=self._ramped(self._stages(shape, batch, length, passes), length),
            optimizer=rates,
            schedule=self._schedule(shape, rates, is_counted=counted > 0),
            label_smoothing=self._smoothing(passes),
            validation=self._validation(shape, tokens, passes, is_limited=tokens < bought),
            setup=setup,
            reasons=self.reasons,
        )

    def _tokens_per_block(self, length: int) -> float:
        rows = self.traits.row_lengths
        return self._epoch_tokens(length) / sum(rows.values()) if rows else length

    def _epoch_tokens(self, length: int) -> int:
        rows = self.traits.row_lengths
        return sum(min(each, length) * count for each, count in rows.items()) if rows else self.data_tokens

    def _pass_limit(self, is_expected: bool = False) -> PassLimit | None:
        """Other budgets get one too, for a time that they may be resumed with."""
        if self.options.data.stream:  # Its length is a guess, which can be far too low.
            return None
        passes = most_passes(self.options, self.traits, self.data_tokens, self.base)
        return PassLimit(passes=passes, is_expected=is_expected)

    def _tokens(self, shape: Shape, flops: float | None) -> float:
        tokens = self._bought_tokens(shape, flops)
        if self.budget.is_time and (limit := self._pass_limit()):
            for _ in range(2):  # Fewer tokens may mean shorter rows, which cut long examples.
                tokens = min(tokens, limit.passes * self._epoch_tokens(self._length(tokens)))
        return tokens

    def _bought_tokens(self, shape: Shape, flops: float | None) -> float:
        amount, unit = self.budget.amount, self.budget.unit
        if unit in ("tokens", "epochs"):
            return max(1, amount * (self._epoch_tokens(self._length(self.data_tokens)) if unit == "epochs" else 1))
        tokens = _ANCHOR_TOKENS
        for _ in range(12):  # The batch and the row length depend on the tokens in turn.
            length = self._length(tokens)
            per_token = flops_per_token(shape, self._tokens_per_block(length))
            tokens = flops / per_token if flops else amount * self._batch(tokens, length)
        return max(1, tokens)

    def _shape(self, flops: float | None) -> Shape:
        given = self.options.model
        if self.base:
            self.reasons["model"] = "from --base"
            return self.base.model_copy(update={"output_share": self.traits.output_share})
        shape_at = partial(new_shape, self.options, self.traits, self.vocab_size)
        widths = [given.width] if given.width else _WIDTHS
        if given.size:
            depths = [given.layers] if given.layers else range(1, 129)
            shapes = [shape_at(width, layers) for width in widths for layers in depths]
            self.reasons["model"] = f"the shape nearest to {format_count(given.size)} parameters"
            return min(shapes, key=lambda shape: distance_from_size(shape, given.size or 1))
        shapes = [shape_at(width, given.layers) for width in widths]
        affordable = [shape for shape in shapes if self._suits(shape, self._tokens(shape, flops))]
        shape = affordable[-1] if affordable else shapes[0]
        ratio = self._tokens(shape, flops) / matrix_parameters(shape)
        largest = f"the largest that this budget and text train well: {ratio:.2g} tokens a weight"
        self.reasons["model"] = "given" if given.width else largest if affordable else "the smallest shape"
        return shape

    def _suits(self, shape: Shape, tokens: float) -> bool:
        fitted = 0.75 * shape.output_share * shape.width * shape.vocab_size * self._repays_counting(shape, tokens)
        weights = (matrix_parameters(shape) - fitted) / self.traits.signal
        wanted_ratio = min(10, 1.9 * (tokens / _ANCHOR_TOKENS) ** 0.25)
        return tokens >= max(1.2, wanted_ratio) * weights and weights <= 6 * self.data_tokens

    def _repays_counting(self, shape: Shape, tokens: float) -> bool:
        is_quick = shape.vocab_size < 1.1 * _LARGEST_COUNTED_VOCABULARY and shape.width <= 256
        repaid = 120 * shape.vocab_size**2 * shape.width < 0.2 * tokens * flops_per_token(shape, 0)
        is_possible = self.traits.starts_from_counts and shape.initialisation == "tuned"
        return is_possible and is_quick and repaid and tokens <= _MANY_PASSES * self.data_tokens

    def _counted_tokens(self, shape: Shape, tokens: float, length: int) -> int:
        if not self._repays_counting(shape, tokens):
            return 0
        self.reasons["start"] = "counting relates the tokens sooner than steps would"
        most = 8e7 / self._tokens_per_block(length) if shape.decoder_layers else 16e6  # Pairs cost the square.
        return min(self.data_tokens, round(most))

    def _default_length(self, tokens: float) -> int:
        contexts = self.traits.contexts
        if self.base:
            return min(self.base.context, contexts[0 if tokens < 5e6 else 2])
        return contexts[sum(tokens >= limit for limit in (3e7, 3e8, 1e10))]

    def _brief_run_rows(self, tokens: float) -> int | None:
        is_brief = tokens < _BRIEF_RUN_TOKENS and tokens <= _MANY_PASSES * self.data_tokens
        return self.traits.brief_run_rows if is_brief else None

    def _length(self, tokens: float) -> int:
        options = self.options
        given = options.data.length or options.model.context
        wanted = self._brief_run_rows(tokens) or self._default_length(tokens)
        length = given or min(wanted, _power_of_two(self.data_tokens / 4, 16, 2**20))
        self.reasons["context"] = (
            "given" if options.model.context else "from --base" if self.base else "grows with the budget"
        )
        if rows := self.traits.row_lengths:
            least = _SHORTEST_PACKED_ROW if self.traits.packs_examples else 2
            return (
                max(rows) if self.traits.longest_side else min(given or self._default_length(tokens), max(least, *rows))
            )
        if options.batch_tokens and options.batch_tokens % length:
            sizes = range(min(length, options.batch_tokens), 0, -1)
            fitting = next(size for size in sizes if options.batch_tokens % size == 0)
            if fitting < min(8, options.batch_tokens):
                raise InputError(
                    f"--batch-tokens {options.batch_tokens} doesn't divide into rows. "
                    f"Give a multiple of {length}, or set --data.length."
                )
            return fitting
        return length

    def _batch(self, tokens: float, length: int, busy_share: float = 1.0) -> int:
        """A run that needs only a share of its time can let the device idle, and take more steps."""
        if self.options.batch_tokens:
            self.reasons["batch"] = "given"
            return self.options.batch_tokens
        scale, rows = self.traits.batch_scale, self.traits.row_lengths
        if self.options.batch_ramp:
            self.reasons["batch"] = f"given; it grows over the first {_RAMP_SHARE:.0%}"
            return max(1, self.options.batch_ramp[1] // length) * length
        efficient = min(busy_share * self.efficient_batch, tokens / _FEWEST_STEPS)
        useful = max(scale * _ANCHOR_BATCH * (tokens / _ANCHOR_TOKENS) ** 0.5, efficient)
        least = max(1024 * min(1, scale), 8 * self._tokens_per_block(length) if rows else 0)
        batch = _power_of_two(min(max(useful, least), self.data_tokens / 4), 1, 2**21)
        self.reasons["batch"] = "grows with the square root of the tokens"
        return batch if rows else max(1, batch // length) * length

    def _ramped(self, stages: list[Stage], length: int) -> list[Stage]:
        if not self.options.batch_ramp:
            return stages
        first, last = (max(1, tokens // length) for tokens in self.options.batch_ramp)
        steps = {
            _RAMP_SHARE * n / _RAMP_STAGES: first + (last - first) * n // _RAMP_STAGES for n in range(_RAMP_STAGES)
        }
        ramp = [Stage(start=start, tokens=blocks * length, length=stages[0].length) for start, blocks in steps.items()]
        return [*ramp, stages[0].model_copy(update={"start": _RAMP_SHARE}), *stages[1:]]

    def _stages(self, shape: Shape, batch: int, length: int, passes: float) -> list[Stage]:
        whole = Stage(start=0, tokens=batch, length=length)
        least = self.traits.short_rows or length
        cuts = [length // parts for parts in (4, 2) if length % parts == 0 and length // parts >= least]
        if self.traits.row_lengths:
            holding = "packed with examples" if self.traits.packs_examples else "one example a row,"
            self.reasons["rows"] = f"at most; {holding} of {self._tokens_per_block(length):.0f} on average"
        elif self.options.data.length:
            self.reasons["rows"] = "given"
        elif length == self.traits.brief_run_rows and length < shape.context:
            self.reasons["rows"] = "short, so that a small batch draws on more of the text"
        elif shape.initialisation != "tuned" or passes > _MANY_PASSES or not cuts:
            self.reasons["rows"] = "one length throughout"
        else:
            self.reasons["rows"] = f"short rows cost less, and do as well for the first {_SHORT_ROWS_SHARE:.0%}"
            short = whole.model_copy(update={"length": cuts[0]})
            return [short, whole.model_copy(update={"start": _SHORT_ROWS_SHARE})]
        return [whole]

    def _dropout(self, shape: Shape, passes: float) -> float:
        many = passes > _MANY_PASSES
        repeats = f"the text is seen {passes:.0f} times" if many else "little text repeats"
        self.reasons["regularise"] = "dropout as in --base" if self.base and not many else repeats
        if self.options.model.dropout is not None:
            return self.options.model.dropout
        if not many or (self.base and not self.traits.has_two_sides):
            return 0.0
        start = self.traits.dropout_from_passes
        return round(min(0.3, max(0, (0.05 if start <= 2 else 0.1) * math.log2(passes / start))), 2)

    def _smoothing(self, passes: float) -> float:
        if self.traits.label_smoothing is not None:
            return self.traits.label_smoothing
        return round(min(0.1, max(0, 0.1 * (passes - 1))), 2) if self.traits.smooths_labels else 0.0

    def _base_rate(self, shape: Shape) -> float:
        """Before scaling. It comes to about 5e-5 for BERT-base: narrow models have larger weights, and take more."""
        factor = 10 if self.options.lora.rank else 4 if shape.arch.endswith("t5") else 1  # T5's weights are larger too.
        return 1.5e-4 * max(1, 768 / shape.width) * factor

    def _rates(self, shape: Shape, batch: int, steps: float, passes: float, ends_scale: float) -> Rates:
        given = self.options.optimizer
        is_our_base = bool(self.base and shape.began_tuned and not self.options.lora.rank)
        name = given.name or ("adamw" if given.lr or (self.base and not is_our_base) else "muon")
        scale = (_ANCHOR_WIDTH / shape.width) ** 0.5 * (batch / _ANCHOR_BATCH) ** 0.15
        tuned = shape.initialisation == "tuned"
        if tuned or is_our_base:
            matrix, embedding, output, vector = self.traits.rates if tuned else self.traits.tuning_rates
            matrix = matrix if name == "muon" else matrix / 7.5
        else:
            adamw = self._base_rate(shape) if self.base else 3e-3
            matrix, embedding, output, vector = (3 * adamw if name == "muon" else adamw), adamw, adamw, adamw
        matrix = given.matrix_lr or given.lr or matrix * scale
        # Weight decay is set so that, at the peak rate, weights would shrink by this many e-folds over the run.
        folds = passes / _MANY_PASSES if passes > _MANY_PASSES else min(1.5, steps / 10_000)
        folds = 0 if self.base or given.lr else folds
        rates = Rates(
            name=name,
            matrix_lr=matrix,
            embedding_lr=given.embedding_lr or given.lr or embedding * scale * ends_scale,
            output_lr=given.output_lr or given.lr or output * scale * ends_scale * self.traits.output_rate_scale,
            vector_lr=given.lr or vector * scale,
            momentum=0.9 if batch < 32768 else 0.95,
            betas=(given.betas[0], given.betas[1]) if given.betas else (0.8 if tuned else 0.9, 0.95),
            weight_decay=min(0.2, folds / (matrix * steps)) if given.weight_decay is None else given.weight_decay,
            clip=given.clip if given.clip is not None else 0.0 if tuned and name == "muon" else 1.0,
            orthogonalising_rounds=3 if shape.width <= 256 else 5,
        )
        self.reasons["optimizer"] = (
            "given"
            if given.name or given.lr
            else "the usual choice for a trained model"
            if name == "adamw"
            else "orthogonal updates for the layers' matrices, AdamW for the rest"
        )
        self.reasons["rates"] = "matrix/embedding/output, " + ("given" if given.lr else "scaled to width and batch")
        return rates

    def _schedule(self, shape: Shape, rates: Rates, is_counted: bool) -> Schedule:
        given = self.options.schedule
        needs_warmup = shape.initialisation != "tuned" or rates.name == "adamw"
        warmup = given.warmup if given.warmup is not None else 0.03 if needs_warmup else self.traits.warmup
        name = given.name or "trapezoid"
        flat = 0.0 if name != "trapezoid" else 0.15 if is_counted else 0.4
        self.reasons["schedule"] = "given" if given.name else f"flat for {flat:.0%}, then to zero as the budget ends"
        return Schedule(name=name, warmup=warmup, flat=flat)

    def _validation(self, shape: Shape, tokens: float, passes: float, is_limited: bool) -> Validation:
        traits, many = self.traits, passes > _MANY_PASSES
        keep_best, decodes = many or traits.keeps_best, traits.validation_cost > 1
        least = max(1024, tokens / (10 if self.base else 4)) if self.budget.is_time else max(4096, tokens)
        sample = round(min(4e6, max(tokens / 100, min(32768, least))))
        if decodes:  # Five validations, with those of the start and the average, must fit a tenth of the budget.
            sample = round(min(1e5, max(256 if self.budget.is_time else 1024, tokens / 75 / traits.validation_cost)))
        cost = min(sample, self.valid_tokens or sample) * traits.validation_cost
        times = int((0.05 if keep_best else 0.013) * tokens / cost)
        self.reasons["validation"] = "a later model can be worse" if keep_best else "the same sample each time"
        # A run that the limit on passes ends has time to spare, and stopping sooner would leave it unannealed.
        patience = 6 if traits.has_two_sides and many and not is_limited else 0
        return Validation(
            tokens=sample,
            times=min(16, max(4 if many and not decodes else 2, times)) if keep_best else min(4, max(1, times)),
            keep_best=keep_best or bool(self.options.patience),
            averages=keep_best and traits.has_two_sides,
            patience=patience if self.options.patience is None else self.options.patience,
            cost=traits.validation_cost,
            tuning_share=traits.tuning_share,
            # For 16 trials. A narrow model's decoding costs far more than its arithmetic.
            tuning_tokens=round(min(1e5, max(sample, tokens * traits.tuning_share / 16 / max(0.7, 220 / shape.width)))),
        )
