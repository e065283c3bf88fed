"""Checks whether a model, given the prompt of a held-out tool call, writes one that parses and names the right tool."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_messages import PROBE_CALL, PROBE_QUESTION, PROBE_TOOL, THOUGHT_END
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.chat.samples import Exchange, greedy_replies

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

# These two bound a batch's memory.
_MOST_PROMPTS = 16
_MOST_PROMPT_TOKENS = 8192
_SPARE_TOKENS = 32  # A model may write twice as much as the longest call in its batch, and this much more.


class CallSyntax:
    """Parses calls as a template writes them, which it learns from one call that the template has written."""

    def __init__(self, written: str) -> None:
        opening, _, rest = written.rpartition(THOUGHT_END)[2].partition(PROBE_CALL.calls[0].name)
        words = map(re.escape, re.findall(r"\w+|\S", opening))
        self._call = re.compile(r"\s*".join(words) + r"""\s*([^\s"'<>(){}\[\],]+)""")
        self._is_json = "{" in opening  # The name is inside an object, as in {"name": ..., "arguments": ...}.
        self._has_json_arguments = bool(re.search(r'\{\s*"probe_key"', rest))
        self._closing = "".join(re.findall(r"<[^<>]+>$", rest.rstrip()))

    def names(self, reply: str) -> list[str]:
        """Returns the tools that a reply calls, or none if any of its calls doesn't parse."""
        reply = reply.rpartition(THOUGHT_END)[2]
        calls = list(self._call.finditer(reply))
        ends = [*(call.start() for call in calls[1:]), len(reply)]
        is_sound = all(self._parses(call[0], reply[call.end() : end]) for call, end in zip(calls, ends, strict=False))
        return [call[1] for call in calls] if is_sound else []

    def _parses(self, opening: str, rest: str) -> bool:
        """Tells whether what follows a call's name has its arguments, and whatever closes a call."""
        if not (self._is_json or self._has_json_arguments):
            return self._closing in rest
        text = opening[opening.rfind("{") :] + rest if self._is_json else "".join(rest.partition("{")[1:])
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return False
        has_arguments = not self._is_json or any(isinstance(each, dict) for each in value.values())
        return has_arguments and self._closing in text[end:]


@dataclass
class CallScores:
    """Counts replies in the data that call tools, by what the model wrote in their place."""

    checked: int = 0
    parsed: int = 0
    right: int = 0  # These parse too.

    def metrics(self) -> dict[str, float]:
        if not self.checked:
            return {}
        return {
            "tool_calls_checked": self.checked,
            "tool_calls_parsed": self.parsed / self.checked,
            "tool_calls_right": self.right / self.checked,
        }


class CallChecker:
    """Finds the exchanges whose reply is a call, and has a model answer their prompts."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        chat_format = ChatFormat(tokenizer)  # One that gives no notices about the probe.
        self._stops = chat_format.stops
        self._syntax = None
        try:
            ids, ((start, end),) = chat_format.encode([PROBE_QUESTION, PROBE_CALL], tools=[PROBE_TOOL])
        except Unusable:
            return
        written = self._text(ids[start : end - 1])
        if PROBE_CALL.calls[0].name in written:
            self._syntax = CallSyntax(written)

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, keep_special=True)

    def names(self, reply: list[int]) -> list[str]:
        return self._syntax.names(self._text(reply)) if self._syntax else []

    def calls_among(self, exchanges: Iterable[Exchange]) -> Iterator[Exchange]:
        return (exchange for exchange in exchanges if self.names(exchange.reply))

    def scores(
        self, model: "Model", calls: Iterable[Exchange], room: float, has_time: Callable[[], bool]
    ) -> CallScores:
        """Checks the calls in batches of at most `room` tokens of prompts, until the time is up."""
        scores = CallScores()
        for batch in _batches(calls, min(room, _MOST_PROMPT_TOKENS)):
            if not has_time():
                break
            if len(batch[0].prompt) > 2 * room:  # Reading this prompt alone would take too long.
                continue
            count = 2 * max(len(exchange.reply) for exchange in batch) + _SPARE_TOKENS
            prompts = [exchange.prompt for exchange in batch]
            replies = greedy_replies(model, self._tokenizer, self._stops, prompts, count, has_time)
            if not (has_time() or all(reply.has_ended for reply in replies)):
                break  # To count only those that ended in time would favour the model.
            for exchange, reply in zip(batch, replies, strict=True):
                names = self.names(reply.ids)
                scores.checked += 1
                scores.parsed += bool(names)
                scores.right += sorted(names) == sorted(self.names(exchange.reply))
        return scores


def _batches(exchanges: Iterable[Exchange], room: float) -> Iterator[list[Exchange]]:
    """Yields the exchanges in order, in batches whose padded prompts fit the room, or else alone."""
    batch: list[Exchange] = []
    for exchange in exchanges:
        longest = max(len(each.prompt) for each in [*batch, exchange])
        if batch and (len(batch) == _MOST_PROMPTS or longest * (len(batch) + 1) > room):
            yield batch
            batch = []
        batch.append(exchange)
    if batch:
        yield batch
