"""Chooses a new tokenizer's size from the budget as written, the kind of device and the amount of text.

Nothing here is timed, because a timing would make the prepared data vary.
"""

from lmkiln.config.hardware import Hardware
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import format_bytes, parse_duration
from lmkiln.devices.expected_hardware import expected_hardware
from lmkiln.planning.scaling import ANCHOR_BATCH, ANCHOR_TOKENS, FEWEST_STEPS, MANY_PASSES, power_of_two

_CHARACTERS_PER_TOKEN = 3.5  # An estimate, since there is no tokenizer yet.
_COUNTING_REPAYS_FROM_TOKENS = 3e5  # An estimate: a shorter run can't afford to count a large vocabulary.
_MOST_COUNTED_OFF_CPU = 4096  # An accelerator's softmax is not sampled, so a larger one slows each step.


def vocabulary_size(
    options: TrainOptions, characters: int, can_be_counted: bool = False, counted_size: int = 0
) -> tuple[int, str]:
    """Returns the size and the reason. `counted_size` suits the task's new models that start from counts."""
    tokens, hardware = _expected_tokens(options, characters)
    by_budget = power_of_two(2048 * (tokens / ANCHOR_TOKENS) ** 0.42, 1024, 32768)
    by_text = power_of_two(1.2 * characters**0.5, 512, 32768)
    has_own_start = not (options.optimizer.lr or options.model.arch)  # Either gives the stock initialisation.
    if counted_size and can_be_counted and has_own_start and tokens >= _COUNTING_REPAYS_FROM_TOKENS:
        # Counting learns rare tokens from all of the text, and a sampled softmax makes them cost nothing.
        is_sampled = hardware.kind == "cpu" and not (options.teacher or options.model.set)
        by_budget = max(by_budget, counted_size if is_sampled else _MOST_COUNTED_OFF_CPU)
        if is_sampled and tokens <= MANY_PASSES * characters / _CHARACTERS_PER_TOKEN:
            by_text = min(32768, 2 * by_text)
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
