"""How a model learns a new template, and what the report shows of a chat model."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.tokenizers.chat_template import REPLY_END, ROLE_TOKENS, ChatFormat, template_of
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.scoring.findings import Cell, Section
from lmkiln.tasks.chat.samples import Exchange, RepliesRecipe
from lmkiln.tasks.chat.task import Chat, ChatBatches
from lmkiln.tasks.chat.tool_calls import CallChecker, CallScores
from lmkiln.tasks.recipe import with_pipeline
from lmkiln.tasks.review import Allowance, Review

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

# Estimates: 100 calls give a share to within about ten points, and their prompts are long.
_MOST_CALLS = 100
_CONVERSATIONS_SEARCHED = 500
_TIME_FOR_CALLS = Allowance(share=0.04, most_seconds=60)


class ChatRecipe(RepliesRecipe):
    task: Chat
    batches: ChatBatches
    chats = True
    _call_scores = CallScores()

    @property
    def format(self) -> ChatFormat:
        return self.task.format

    def traits(self) -> Traits:
        """The batch's scale is an estimate, whose result benchmarks/chat.py measures."""
        lengths = self.batches.data.row_lengths(-1)
        return Traits(contexts=(self.task.length,) * 4, batch_scale=0.5, row_lengths=lengths, packs_examples=True)

    def model(self, shape: Shape) -> "Model":
        model = super().model(shape)
        model.generation_config.eos_token_id = list(dict.fromkeys([*self.format.stops, self.task.end_id]))
        return model

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        """A trained model already knows how to end a text and how to start a line, so new tokens start like those."""
        from lmkiln.models.token_starts import start_like

        task = self.task
        base = self.options.named_tokenizer
        if not (self.options.base and base):
            return
        if not template_of(named_tokenizer(base, task.reporter).folder):
            start_like(model, task.token_id(REPLY_END), [task.end_id])
            for role, token in ROLE_TOKENS.items():
                start_like(model, task.token_id(token), task.encode(f"\n{role.title()}:"))

    def exchanges(self, count: int) -> Iterator[Exchange]:
        return (exchanges[0] for exchanges in self.batches.exchanges(count))

    def review_seconds(self, budget_seconds: float) -> float:
        return super().review_seconds(budget_seconds) + self.batches.has_tools * _TIME_FOR_CALLS.seconds(budget_seconds)

    def sections(self, model: "Model", review: Review) -> list[Section]:
        (replies,) = super().sections(model, review)
        prompt, *_, reply, _ = replies.rows[0]
        self.task.final_sample = f"{' '.join(str(prompt).split())[-200:]}\n  > {reply}"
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

    def usage(self) -> str:
        return with_pipeline(
            "text-generation",
            'messages = [{"role": "user", "content": "A dog runs in the park."}]\n'
            'print(model(messages, max_new_tokens=60, do_sample=False)[0]["generated_text"][-1]["content"])',
        )
