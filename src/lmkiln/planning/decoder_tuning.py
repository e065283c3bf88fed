"""The rates for tuning a published decoder whose weights' size is known.

They were chosen in short runs of SmolLM2-135M-Instruct, whose result benchmarks/tuning_race.py measures. How they
change with the model, the batch and the steps is an extrapolation, which gives 7B models about their customary rates.
"""

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Rates, Shape

# These are shares of the weights' size, for the anchor's run.
_ADAPTER_RATE = 0.010  # Muon's.
_WHOLE_RATE = 6e-4  # AdamW's.
_ANCHOR_STEPS = 100
_ANCHOR_BATCH = 256
_ANCHOR_WIDTH = 576
_FEWEST_STEPS = 20  # A run of fewer takes the rates of one of so many.
_MOST_BRIEF_STEPS = 300
_BRIEF_MOMENTUM = 0.8  # In a brief run the gradient turns quickly.


def suited_to_weights(
    usual: Rates, options: TrainOptions, shape: Shape, weight_size: float, batch: int, steps: float
) -> Rates | None:
    """Returns rates in proportion to the weights, or None if the user has chosen the optimizer or its main rate."""
    given = options.optimizer
    if given.name or given.lr or given.matrix_lr:
        return None
    scale = weight_size * (batch / _ANCHOR_BATCH * _ANCHOR_STEPS / max(steps, _FEWEST_STEPS)) ** 0.25
    rates = usual.model_copy()
    if steps <= _MOST_BRIEF_STEPS:
        rates.momentum = _BRIEF_MOMENTUM
        rates.betas = rates.betas if given.betas else (_BRIEF_MOMENTUM, rates.betas[1])
    if options.lora.rank:
        # Muon moves all of an adapter's directions alike. It also moves the tall matrix, which starts at zero, several
        # times as fast as the wide one, which is what LoRA+ (Hayou et al., 2024) recommends.
        rates.name = "muon"
        rates.matrix_lr = _ADAPTER_RATE * scale
    else:
        rates.matrix_lr = rates.vector_lr = _WHOLE_RATE * scale * (_ANCHOR_WIDTH / shape.width) ** 0.5
        rates.embedding_lr = given.embedding_lr or rates.matrix_lr
        rates.output_lr = given.output_lr or rates.matrix_lr
    return rates
