"""Limits how often a time budget may go through the data.

The limits are estimates. Only a new decoder's was tried: on 30 kB of text, 10, 20 and 40 passes did about as well.
"""

import math

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape, Traits

_FEWEST_STEPS = 100  # Even a handful of examples needs these.
_SMALL_BATCH = 1024


def most_passes(options: TrainOptions, traits: Traits, data_tokens: int, base: Shape | None) -> int:
    """Returns the number of passes after which more time would do no good."""
    for_new_model, for_large_base = _limits(traits)
    # A trained model with more weights than the data has tokens soon knows the data by heart.
    passes = for_large_base if base and base.parameters > data_tokens else for_new_model
    given_batch = options.batch_ramp[1] if options.batch_ramp else options.batch_tokens
    batch = given_batch or min(_SMALL_BATCH, data_tokens / 4)
    return max(passes, math.ceil(_FEWEST_STEPS * batch / data_tokens))


def _limits(traits: Traits) -> tuple[int, int]:
    """Returns the limit for a new model, and that for a large base."""
    if traits.has_two_sides:  # Pairs, or text with new noise in each pass, which then needs no smoothing.
        return (100, 20) if traits.smooths_labels else (200, 40)
    if not traits.output_share:  # One label for each example.
        return 20, 10
    if traits.output_share < 1:  # Each pass masks other tokens.
        return 200, 40
    return 20, 3
