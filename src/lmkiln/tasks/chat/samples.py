"""Shows a few validation prompts in the report, with the replies before and after training side by side."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.tokenizers.chat_messages import PROBE_QUESTION
from lmkiln.data.tokenizers.chat_replies import shared_start
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.scoring.findings import Cell, Section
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


class Exchange(NamedTuple):
    """The ids up to the end of a generation prompt, and those of the data's reply, with its end token."""

    prompt: list[int]
    reply: list[int]


class Reply(NamedTuple):
    ids: list[int]  # Without the end token.
    has_ended: bool


def greedy_replies(
    model: "Model",
    tokenizer: TextTokenizer,
    stops: Sequence[int],
    prompts: Sequence[list[int]],
    count: int,
    has_time: Callable[[], bool],
) -> list[Reply]:
    """Writes up to `count` tokens for all the prompts in one batch, and asks after each whether to go on."""
    from lmkiln.models.generation.decoder import StockDecoder

    decoder = StockDecoder(model, tokenizer)
    decoder.stops.update(stops)
    count = min(count, decoder.context - min(max(map(len, prompts)), decoder.context // 2))
    windows = [prompt[count - decoder.context :] for prompt in prompts]
    replies = []
    for ids in decoder.extend(windows, count, GenerateOptions(greedy=True), lambda _: not has_time()):
        end = next((number for number, token in enumerate(ids) if token in decoder.stops), None)
        replies.append(Reply(ids[:end], end is not None))
    return replies


class RepliesRecipe(Recipe):
    """The base of a recipe whose model replies through a chat template. It has to give `format` and `exchanges`."""

    @property
    def format(self) -> ChatFormat:
        raise NotImplementedError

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
        replies = greedy_replies(model, self.task.tokenizer, self.format.stops, prompts, _REPLY_TOKENS, has_time)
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
        has_ended = bool(reply) and reply[-1] in self.format.stops and len(reply) <= _REPLY_TOKENS
        return Reply(reply[:-1] if has_ended else reply[:_REPLY_TOKENS], has_ended)

    def _text(self, reply: Reply) -> str:
        text = self.task.tokenizer.decode(reply.ids, keep_special=True).strip()
        return text if reply.has_ended else f"{text} …"

    def _prompt_text(self, ids: list[int]) -> str:
        """Returns the end of a prompt, without what the template puts around every one."""
        usual = self.format.prompt_ids([PROBE_QUESTION], len(ids) + 1000)
        opening = shared_start(ids, usual)
        closing = shared_start(ids[opening:][::-1], usual[::-1])
        text = self.task.tokenizer.decode(ids[opening : len(ids) - closing], keep_special=True).strip()
        return text if len(text) <= _PROMPT_CHARACTERS else f"… {text[-_PROMPT_CHARACTERS:]}"
