"""What a recipe is given to try its model out for the report, within a small part of a time budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# Reading a prompt's token costs a third of training on one. Half of an allowance is left for writing.
_PROMPT_TOKENS_PER_TRAINED_TOKEN = 1.5


class Allowance(NamedTuple):
    """How much of a time budget something may take."""

    share: float
    most_seconds: float

    def seconds(self, budget_seconds: float) -> float:
        return min(self.share * budget_seconds, self.most_seconds)


@dataclass(frozen=True)
class Review:
    """Every rank gets the same answers from it, and must ask at the same points."""

    before: dict[str, str]  # What the recipe's `outputs` gave before the first step.
    budget_seconds: float | None  # A budget in other units sets no limit.
    expected_tokens: float  # How many the plan expects the run to train on.
    now: Callable[[], float]

    def timer(self, allowance: Allowance) -> Callable[[], bool]:
        """Starts the allowance, and returns a function that tells whether both it and the budget have time left."""
        budget = self.budget_seconds
        end = min(self.now() + allowance.seconds(budget), budget) if budget else math.inf
        return lambda: self.now() < end

    def prompt_tokens(self, allowance: Allowance) -> float:
        """Returns how many tokens of prompts one batch may have. Reading them can't be cut short."""
        if not self.budget_seconds:
            return math.inf
        share = allowance.seconds(self.budget_seconds) / self.budget_seconds
        return _PROMPT_TOKENS_PER_TRAINED_TOKEN * share * self.expected_tokens
