"""How a model learns a new template, and how the report shows its replies before and after training."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from lmkiln.config.plan import Plan, Shape
from lmkiln.data.tokenizers.chat_messages import PROBE_QUESTION
from lmkiln.data.tokenizers.chat_replies import shared_start
from lmkiln.data.tokenizers.chat_template import REPLY_END, ROLE_TOKENS, template_of
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.scoring.findings import Cell, Section
from lmkiln.tasks.card_code import generation_limits, with_pipeline
from lmkiln.tasks.chat.replies_task import RepliesTask
from lmkiln.tasks.chat.samples import Exchange, Reply, greedy_replies
from lmkiln.tasks.recipe import Recipe
from lmkiln.tasks.review import Allowance, Review

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_SHOWN = 4
_CANDIDATES = 32
_REPLY_TOKENS = 64
_PROMPT_CHARACTERS = 600
# For each of the two rounds. These are estimates: the steps should keep nearly all of a short budget.
_TIME_FOR_TRAINED_MODEL = Allowance(share=0.02, most_seconds=15)
_TIME_FOR_NEW_MODEL = Allowance(share=0.01, most_seconds=5)  # A short budget makes it small.


class RepliesRecipe(Recipe):
    """The base of a recipe whose model replies: through a template if it `chats`, or else by continuing the prompt."""

    task: RepliesTask

    @cached_property
    def _stops(self) -> list[int]:
        return self.task.format.stops if self.chats else [self.task.end_id]

    def model(self, shape: Shape) -> "Model":
        model = super().model(shape)
        if self.chats:
            model.generation_config.eos_token_id = list(dict.fromkeys([*self._stops, self.task.end_id]))
        return model

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        """A trained model already knows how to end a text and how to start a line, so new tokens start like those."""
        from lmkiln.models.token_starts import start_like

        task = self.task
        base = self.options.named_tokenizer
        if not (self.chats and self.options.base and base):
            return
        if not template_of(named_tokenizer(base, task.reporter).folder):
            start_like(model, task.token_id(REPLY_END), [task.end_id])
            for role, token in ROLE_TOKENS.items():
                start_like(model, task.token_id(token), task.encode(f"\n{role.title()}:"))

    def exchanges(self, count: int) -> Iterator[Exchange]:
        """Yields the first exchange of about this many conversations from all over the validation data."""
        raise NotImplementedError

    @property
    def _allowance(self) -> Allowance:
        return _TIME_FOR_TRAINED_MODEL if self.options.base else _TIME_FOR_NEW_MODEL

    def review_seconds(self, budget_seconds: float) -> float:
        return self._allowance.seconds(budget_seconds)

    def outputs(self, model: "Model", review: Review) -> dict[str, str]:
        return {prompt: reply for prompt, reply, _ in self._replies(model, review)}

    def sections(self, model: "Model", review: Review) -> list[Section]:
        found = self._replies(model, review)
        prompt, reply, _ = found[0]
        self.task.final_sample = f"{' '.join(prompt.split())[-200:]}\n  > {reply}"
        title = "Replies to validation prompts"
        if not review.before:  # A new model had nothing to say.
            return [Section(title=title, columns=["Prompt", "Reply", "In the data"], rows=list(map(list, found)))]
        rows: list[list[Cell]] = [
            [prompt, review.before.get(prompt, ""), reply, wanted] for prompt, reply, wanted in found
        ]
        return [Section(title=title, columns=["Prompt", "Before", "After", "In the data"], rows=rows)]

    def _replies(self, model: "Model", review: Review) -> list[tuple[str, str, str]]:
        """Returns the text of each chosen prompt, of the model's reply and of the data's."""
        chosen = self._chosen(review.prompt_tokens(self._allowance))
        prompts = [exchange.prompt for exchange in chosen]
        has_time = review.timer(self._allowance)
        replies = greedy_replies(model, self.task.tokenizer, self._stops, prompts, _REPLY_TOKENS, has_time)
        return [
            (self._prompt_text(prompt), self._text(reply), self._text(self._start_of(wanted)))
            for (prompt, wanted), reply in zip(chosen, replies, strict=True)
        ]

    def _chosen(self, room: float) -> list[Exchange]:
        """Returns a few of the shorter prompts, which are quick to answer and to read. Padded, they fit the room."""
        distinct = {tuple(exchange.prompt): exchange for exchange in islice(self.exchanges(_CANDIDATES), _CANDIDATES)}
        by_length = sorted(distinct.values(), key=lambda exchange: len(exchange.prompt))
        chosen = by_length[:: max(1, len(by_length) // (2 * _SHOWN))][:_SHOWN]
        while len(chosen) > 1 and len(chosen) * len(chosen[-1].prompt) > room:
            chosen.pop()
        return chosen

    def _start_of(self, reply: list[int]) -> Reply:
        has_ended = bool(reply) and reply[-1] in self._stops and len(reply) <= _REPLY_TOKENS
        return Reply(reply[:-1] if has_ended else reply[:_REPLY_TOKENS], has_ended)

    def _text(self, reply: Reply) -> str:
        text = self.task.tokenizer.decode(reply.ids, keep_special=True).strip()
        return text if reply.has_ended else f"{text} …"

    def _prompt_text(self, ids: list[int]) -> str:
        """Returns the end of a prompt, without what the template puts around every one."""
        usual = self.task.format.prompt_ids([PROBE_QUESTION], len(ids) + 1000) if self.chats else []
        opening = shared_start(ids, usual)
        closing = shared_start(ids[opening:][::-1], usual[::-1])
        text = self.task.tokenizer.decode(ids[opening : len(ids) - closing], keep_special=True).strip()
        return text if len(text) <= _PROMPT_CHARACTERS else f"… {text[-_PROMPT_CHARACTERS:]}"

    def usage(self, context: int) -> str:
        if not self.chats:
            return super().usage(context)
        return with_pipeline(
            "text-generation",
            context,
            'messages = [{"role": "user", "content": "A dog runs in the park."}]\n'
            f"output = model(messages, {generation_limits(context)}, do_sample=False)\n"
            'print(output[0]["generated_text"][-1]["content"])',
        )
