"""Has a model that is being trained reply to a few prompts, within a time limit."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from lmkiln.models.builder import Model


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
    is_late = False

    def stops_here(row: int, _token: int) -> bool:
        """All rows stop at the same token. One that stopped sooner would be padded, and seem to have ended itself."""
        nonlocal is_late
        if not row:
            is_late = not has_time()
        return is_late

    replies = []
    for ids in decoder.extend(windows, count, GenerateOptions(greedy=True), stops_here):
        end = next((number for number, token in enumerate(ids) if token in decoder.stops), None)
        replies.append(Reply(ids[:end], end is not None))
    return replies
