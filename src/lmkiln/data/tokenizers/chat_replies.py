"""Finds the replies in a conversation's rendered text, for any template.

A reply starts where the generation prompt would end, because all that follows is the model's to write. It ends before
the special token that stops the model.
"""

import re
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from lmkiln.data.tokenizers.chat_messages import (
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_REPLY,
    PROBE_RESULT,
    PROBE_SYSTEM,
    PROBE_THOUGHT,
    PROBE_TOOL,
    Message,
    Tool,
)
from lmkiln.data.tokenizers.chat_renderer import Renderer

Span = tuple[int, int]
_STAND_IN = "\ue000"  # A private-use character, which takes a reply's place.
_PROBES = {  # For each role, a conversation that ends with it.
    "system": [PROBE_SYSTEM],
    "user": [PROBE_QUESTION],
    "assistant": [PROBE_QUESTION, PROBE_REPLY],
    "tool": [PROBE_QUESTION, PROBE_CALL, PROBE_RESULT],
}


class _Bridge(NamedTuple):
    """The text between a message and the reply to it, in pieces: special tokens, tags, words and other characters."""

    pieces: list[str]
    anchors: list[int]  # The special tokens among them by which to find it, the best first.


class ReplyFinder:
    """Finds the end of each message by rendering it with a mark there, and goes on from that to the next reply."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._mark = str(uuid.uuid4().int)  # Digits survive a template's escaping and changes of case.
        self._marks = re.compile(self._mark + r"(\d{9})")
        self._bridge = cache(self._find_bridge)

    def places(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> Iterator[Span]:
        """Yields where each of the assistant's messages starts and ends in the text."""
        ends = self._message_ends(messages, tools, text)
        places = []
        for number, message in enumerate(messages):
            if message.role != "assistant":
                continue
            previous = messages[number - 1]
            is_in_order = ends.get(number - 1, len(text) + 1) <= ends.get(number, -1)
            if not (is_in_order and self._bridge(previous.role).pieces):
                return self.content_places(messages, tools, text)
            start = self._prompt_end(text, previous, ends[number - 1], ends[number])
            if message.calls:
                ends[number] = self._call_end(text, ends[number], ends.get(number + 1, len(text)))
            places.append((start, ends[number]))
        return iter(places)

    def _message_ends(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> dict[int, int]:
        """Returns where each message's content or first call's name ends, or nothing if marks disturb the template."""
        marked = self._renderer.probe([self._marked(each, number) for number, each in enumerate(messages)], tools)
        pieces = self._marks.split(marked)
        if "".join(pieces[::2]) != text:
            return {}
        ends: dict[int, int] = {}
        place = 0
        for piece, number in zip(pieces[:-1:2], pieces[1::2], strict=True):
            place += len(piece)
            ends.setdefault(int(number), place)
        return ends

    def _marked(self, message: Message, number: int) -> Message:
        mark = f"{self._mark}{number:09}"
        if message.calls:
            first, *others = message.calls
            return message._replace(calls=(first._replace(name=first.name + mark), *others))
        end = len(message.content.rstrip())  # A template may trim what follows.
        return message._replace(content=message.content[:end] + mark + message.content[end:])

    def _prompt_end(self, text: str, message: Message, place: int, limit: int) -> int:
        """Returns where the generation prompt ends, after this message, which ends at `place`.

        Some prompts open a thought that the finished reply doesn't have. Then as much counts as the text holds.
        """
        pieces, anchors = self._bridge(message.role)
        for anchor in anchors:
            if (found := text.find(pieces[anchor], place, limit)) >= 0:
                return _after(pieces[anchor:], text, found, limit)
        own_space = message.content[len(message.content.rstrip()) :]  # Unless it was trimmed, the bridge follows it.
        return max(_after(pieces, text, place, limit), _after([own_space, *pieces], text, place, limit))

    def _find_bridge(self, role: str) -> _Bridge:
        """Returns what the template writes after a message of this role, when a reply is to follow."""
        renderer = self._renderer
        *earlier, last = _PROBES[role]
        messages = [*earlier, last._replace(content=self._mark)]
        piece = re.compile(rf"{renderer.special_token.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)

        def pieces_after(to_reply: bool) -> list[str]:
            after = renderer.probe(messages, to_reply=to_reply).partition(self._mark)[2]
            return [match[0] for match in piece.finditer(after)]

        pieces = pieces_after(to_reply=True)
        opening = shared_start(pieces, pieces_after(to_reply=False))
        special = [number for number, each in enumerate(pieces) if renderer.special_token.fullmatch(each)]
        before = bisect_left(special, opening)
        return _Bridge(pieces, special[: before + 1][::-1])

    def _call_end(self, text: str, place: int, limit: int) -> int:
        """Returns where the token that ends a reply with calls begins. The calls may hold other special tokens."""
        tokens = self._renderer.special_token.finditer(text, place, limit)
        return next((token.start() for token in tokens if int(token[1]) in self.stops), place)

    @cached_property
    def stops(self) -> list[int]:
        """The ids of the tokens that end a reply. The first is that of a plain one."""
        renderer = self._renderer

        def tokens_after(word: str, *messages: Message) -> list[int]:
            after = renderer.probe([PROBE_QUESTION, *messages], [PROBE_TOOL] * bool(messages[0].calls))
            return list(map(int, renderer.special_token.findall(after.partition(word)[2])))

        stops = tokens_after(PROBE_REPLY.content, PROBE_REPLY)[:1]
        # A template may end earlier replies with another token than the last. It is no stop if it ends thoughts too.
        earlier = tokens_after(PROBE_REPLY.content, PROBE_REPLY, PROBE_QUESTION)[:1]
        if earlier != stops and earlier != tokens_after(PROBE_THOUGHT.reasoning, PROBE_THOUGHT)[:1]:
            stops += earlier
        after_call = tokens_after("probe_value", PROBE_CALL)
        return stops if set(stops) & set(after_call) else stops + after_call[-1:]

    def content_places(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> Iterator[Span]:
        """Yields where each reply's own text lies, without what the template puts before it.

        Runs of format version 1 go by this, and so does a conversation whose marks can't be followed.
        """
        numbers = [number for number, message in enumerate(messages) if message.role == "assistant"]
        found = self._copied_replies(messages, tools, text)
        yield from found
        for number in numbers[len(found) :]:
            # A reply that the template rewrites is whatever changes when its text does.
            changed = [*messages[:number], Message("assistant", _STAND_IN), *messages[number + 1 :]]
            other = self._renderer.render(changed, tools)
            start = shared_start(text, other)
            yield start, len(text) - shared_start(text[start:][::-1], other[start:][::-1])

    def _copied_replies(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> list[Span]:
        """Finds the replies with one more rendering, for as long as the template only copies or trims them."""
        mark = _STAND_IN + self._mark
        replies = [message.content for message in messages if message.role == "assistant"]
        marked = [Message(each.role, mark) if each.role == "assistant" else each for each in messages]
        opening, *gaps = self._renderer.render(marked, tools).split(mark)
        if len(gaps) != len(replies) or not text.startswith(opening):
            return []
        places = []
        start = len(opening)
        for reply, gap in zip(replies, gaps, strict=True):
            written = next((form for form in (reply, reply.strip()) if text.startswith(form + gap, start)), None)
            if written is None:
                break
            places.append((start, start + len(written)))
            start += len(written) + len(gap)
        return places


def _after(pieces: list[str], text: str, place: int, limit: int) -> int:
    """Returns where the text, read from `place`, stops following these pieces."""
    for piece in pieces:
        if not text.startswith(piece, place, limit):
            break
        place += len(piece)
    return place


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the common prefix of two texts, or of two lists."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda end: one[: end + 1] != other[: end + 1])
