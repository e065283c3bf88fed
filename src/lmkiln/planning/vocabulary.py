"""Chooses a new tokenizer's size from the budget as written, the kind of device and the amount of text.

Nothing here is timed, because a timing would make the prepared data vary.
"""

from lmkiln.config.hardware import Hardware
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import format_bytes, parse_duration
from lmkiln.devices.expected_hardware import expected_hardware
from lmkiln.planning.scaling import ANCHOR_BATCH, ANCHOR_TOKENS, FEWEST_STEPS, LARGEST_COUNTED_VOCABULARY, power_of_two

_CHARACTERS_PER_TOKEN = 3.5  # An estimate, since there is no tokenizer yet.
_COUNTING_REPAYS_FROM_TOKENS = 4e5  # An estimate: a shorter run can't afford to count a large vocabulary.


def vocabulary_size(options: TrainOptions, characters: int, counts_repay: bool = False) -> tuple[int, str]:
    """Returns the size and the reason. `counts_repay` says that the task's new models start from counts."""
    tokens, hardware = _expected_tokens(options, characters)
    by_budget = power_of_two(2048 * (tokens / ANCHOR_TOKENS) ** 0.42, 1024, 32768)
    rules_out_counts = options.data.stream or options.data.weights or options.optimizer.lr or options.model.arch
    if counts_repay and not rules_out_counts and tokens >= _COUNTING_REPAYS_FROM_TOKENS:
        by_budget = max(by_budget, LARGEST_COUNTED_VOCABULARY)  # Counting pays for the rarer tokens.
    by_text = power_of_two(1.2 * characters**0.5, 512, 32768)
    if by_text < by_budget:
        return by_text, f"{format_bytes(characters)} of text would leave a larger one's tokens too rare"
    where = "" if hardware.kind == "cpu" else f" on {hardware.describe()}"
    return by_budget, f"a larger output layer would not repay its cost in {options.budget}{where}"


def _expected_tokens(options: TrainOptions, characters: int) -> tuple[float, Hardware]:
    """Returns how many tokens the run may train on, and the hardware that this assumes."""
    budget = parse_duration(options.budget)
    hardware = Hardware("cpu")
    if budget.is_time:
        hardware = expected_hardware(options)
        return hardware.tokens_in(budget.amount), hardware
    if budget.unit == "steps":
        if not options.batch_tokens and budget.amount > FEWEST_STEPS:
            hardware = expected_hardware(options)
        return budget.amount * (options.batch_tokens or max(ANCHOR_BATCH, hardware.busy_batch)), hardware
    if budget.unit == "epochs":
        return budget.amount * (characters / _CHARACTERS_PER_TOKEN), hardware
    return budget.amount, hardware
