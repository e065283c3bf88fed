"""Chooses how much data a validation reads, how often a run validates, and what it does with the results.

The numbers here are not tuned for quality. They bound the share of the budget that validating takes.
"""

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape, Traits, Validation
from lmkiln.config.units import parse_duration
from lmkiln.planning.scaling import MANY_PASSES
from lmkiln.planning.shapes import matrix_parameters

_PATIENCE = 6  # Validations with no better model. An estimate, for a run that validates up to 16 times.
_TUNING_TRIALS = 16


def plan_validation(
    options: TrainOptions,
    traits: Traits,
    shape: Shape,
    *,
    tokens: float,
    valid_tokens: int | None,
    passes: float,
    has_base: bool,
    is_limited: bool,
) -> tuple[Validation, str]:
    """Returns the choices and the reason. `is_limited` says that the limit on passes will end the run."""
    repeats_often = passes > MANY_PASSES
    keep_best = repeats_often or traits.keeps_best
    sample = _sample_tokens(options, traits, tokens, has_base)
    token_cost = traits.validation_cost
    if shape.sampled_tokens and not _decodes(traits):  # Validation goes through all of the output layer.
        token_cost *= matrix_parameters(shape.model_copy(update={"sampled_tokens": 0})) / matrix_parameters(shape)
        if parse_duration(options.budget).is_time:
            sample = min(sample, max(8192, round(0.015 * tokens / token_cost)))
    cost = min(sample, valid_tokens or sample) * token_cost
    if keep_best:
        fewest = 4 if repeats_often and not _decodes(traits) else 2
        times = min(16, max(fewest, int(0.05 * tokens / cost)))
    else:
        times = min(4, max(1, int(0.013 * tokens / cost)))
    if shape.frozen_layers and options.freeze is None and not repeats_often:
        times = 1  # The budget is short, and the last model is all but sure to be the best.

    patience = options.patience
    if patience is None:
        # A run that the limit on passes ends has time to spare, and stopping sooner would leave it unannealed.
        patience = _PATIENCE if traits.has_two_sides and repeats_often and not is_limited else 0

    decoding_cost = max(0.7, 220 / shape.width)  # A narrow model's decoding costs far more than its arithmetic.
    trial_tokens = tokens * traits.tuning_share / _TUNING_TRIALS / decoding_cost
    validation = Validation(
        tokens=sample,
        times=times,
        keep_best=keep_best or bool(options.patience),
        averages=keep_best and traits.has_two_sides,
        patience=patience,
        cost=traits.validation_cost,
        tuning_share=traits.tuning_share,
        tuning_tokens=round(min(1e5, max(sample, trial_tokens))),
    )
    return validation, "a later model can be worse" if keep_best else "the same sample each time"


def _decodes(traits: Traits) -> bool:
    """Tells whether validation generates text, which costs more than training on it."""
    return traits.validation_cost > 1


def _sample_tokens(options: TrainOptions, traits: Traits, tokens: float, has_base: bool) -> int:
    """Returns the most tokens that one validation reads."""
    is_timed = parse_duration(options.budget).is_time
    if _decodes(traits):  # Five validations, with those of the start and the average, must fit a tenth of the budget.
        least: float = 256 if is_timed else 1024
        return round(min(1e5, max(least, tokens / 75 / traits.validation_cost)))
    least = max(4096, tokens)
    if is_timed:
        least = max(512, tokens / 20) if has_base else max(1024, tokens / 4)
    return round(min(4e6, max(tokens / 100, min(32768, least))))
