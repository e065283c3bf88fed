"""How a chat model is planned, and how the report checks its tool calls."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from lmkiln.config.plan import Traits
from lmkiln.hub.names import locate
from lmkiln.scoring.findings import Cell, Section
from lmkiln.tasks.chat.replies_recipe import RepliesRecipe
from lmkiln.tasks.chat.samples import Exchange
from lmkiln.tasks.chat.task import Chat, ChatBatches
from lmkiln.tasks.chat.tool_calls import CallChecker, CallScores
from lmkiln.tasks.review import Allowance, Review

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

# Estimates: 100 calls give a share to within about ten points, and their prompts are long.
_MOST_CALLS = 100
_CONVERSATIONS_SEARCHED = 500
_TIME_FOR_CALLS = Allowance(share=0.04, most_seconds=60)
_NARROWEST_PUBLISHED = 256  # Narrower models are toys, with more to learn than tuning would teach them.


class ChatRecipe(RepliesRecipe):
    task: Chat
    batches: ChatBatches
    chats = True
    _call_scores = CallScores()

    def traits(self) -> Traits:
        """The batch's scale is an estimate, whose result benchmarks/tuning_race.py measures."""
        lengths = self.batches.data.row_lengths(-1)
        return Traits(
            contexts=(self.task.length,) * 4,
            weight_size=self._weight_size,
            batch_scale=0.5,
            row_lengths=lengths,
            packs_examples=True,
        )

    @cached_property
    def _weight_size(self) -> float | None:
        """The size of the base's weights, if it is the kind of model that the rules for that were chosen on."""
        from lmkiln.models.forward.llama import is_llama_like
        from lmkiln.models.weight_size import weight_size

        if not self.options.base:
            return None
        base = self.base_shape()
        if base.began_tuned or base.width < _NARROWEST_PUBLISHED or not is_llama_like(self.config(None)):
            return None
        return weight_size(locate(self.options.base, "model"))

    def exchanges(self, count: int) -> Iterator[Exchange]:
        return (exchanges[0] for exchanges in self.batches.exchanges(count))

    def review_seconds(self, budget_seconds: float) -> float:
        return super().review_seconds(budget_seconds) + self.batches.has_tools * _TIME_FOR_CALLS.seconds(budget_seconds)

    def sections(self, model: "Model", review: Review) -> list[Section]:
        (replies,) = super().sections(model, review)
        return [replies, self._check_calls(model, review)] if self.batches.has_tools else [replies]

    def _check_calls(self, model: "Model", review: Review) -> Section:
        """Has the model answer the prompts of the validation data's tool calls, and tells the user how it did."""
        checker = CallChecker(self.task.tokenizer)
        exchanges = chain.from_iterable(self.batches.exchanges(_CONVERSATIONS_SEARCHED))
        calls = list(islice(checker.calls_among(exchanges), _MOST_CALLS))
        scores = checker.scores(model, calls, review.prompt_tokens(_TIME_FOR_CALLS), review.timer(_TIME_FOR_CALLS))
        self._call_scores = scores
        reporter = self.task.reporter
        if scores.checked < len(calls):
            reporter.notice(
                f"The budget had time to check {scores.checked} of {len(calls)} tool calls in the validation data. "
                "`lmkiln evaluate` checks all those of a file."
            )
        rows: list[list[Cell]] = []
        if scores.checked:
            parsed, right = (f"{count / scores.checked:.0%}" for count in (scores.parsed, scores.right))
            reporter.say(
                f"Of {scores.checked} tool calls in validation, {parsed} parse and {right} name the right tool."
            )
            rows = [[scores.checked, parsed, right]]
        return Section(title="Tool calls", columns=["Checked", "Parse", "Parse and name the right tool"], rows=rows)

    def results(self) -> dict[str, Any]:
        return {f"valid_{name}": value for name, value in self._call_scores.metrics().items()}
