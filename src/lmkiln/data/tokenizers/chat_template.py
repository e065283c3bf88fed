"""Conversations as ids, through a tokenizer's chat template. Only the template can write a special token."""

import re
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from lmkiln.config.limits import MAX_CONTEXT
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.long_texts import enough_of
from lmkiln.data.tokenizers.tokenizer import TextTokenizer, loaded_backend
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for, read_json

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
REPLY_END = "<|end|>"
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
Span = tuple[int, int]
_STAND_IN = "\ue000"  # A private-use character, which takes a reply's place.


class Message(NamedTuple):
    role: str
    content: str


def template_of(folder: Path) -> str | None:
    """Returns the chat template in a tokenizer's folder, if it has one."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    found = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}.get("default")
    template: str | None = found
    return template


def _shared_start(one: str, other: str) -> int:
    """Returns the length of the texts' common prefix."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda end: one[: end + 1] != other[: end + 1])


class ChatFormat:
    """Encodes conversations with a tokenizer's chat template.

    Special tokens get secret spellings, which only those that the template wrote are given. So a message that spells
    one stays text.
    """

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._template = template_of(tokenizer.folder)
        config = read_json(tokenizer.folder / "tokenizer_config.json")
        self._variables: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.name = name_for(self._template, self._variables)
        self._backend: Tokenizer = loaded_backend(tokenizer.folder / "tokenizer.json")
        self._backend.post_processor = None  # It would trim the offsets.
        added = self._backend.get_added_tokens_decoder()
        special = {number: token for number, token in added.items() if token.special}
        self._secret = uuid.uuid4().hex
        self._disguises = {token.content: f"[{self._secret}:{number}]" for number, token in special.items()}
        self._backend.add_tokens(
            [
                AddedToken(self._disguises[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
                for x in special.values()
            ]
        )
        self._real_ids = {
            self._backend.token_to_id(self._disguises[x.content]): number for number, x in special.items()
        }
        longest_first = sorted(self._disguises, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # With none, nothing matches.

    def _render(self, messages: Sequence[Message], to_reply: bool = False) -> str:
        """Returns the template's text, in which the special tokens that it wrote have their secret spellings."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        def broken(match: re.Match[str]) -> str:
            """Splits a spelling in a message, so that it isn't taken for the template's. It is mended below."""
            return f"{match[0][0]}({self._secret}){match[0][1:]}"

        turns = [{"role": role, "content": self._spellings.sub(broken, content)} for role, content in messages]
        try:
            text = render_jinja_template(
                [turns], chat_template=self._template, add_generation_prompt=to_reply, **self._variables
            )[0][0]
        except TemplateError as error:
            raise Unusable(f"the model's chat template refuses it ({error})") from None
        return self._spellings.sub(lambda match: self._disguises[match[0]], text).replace(f"({self._secret})", "")

    def _encode(self, text: str) -> tuple[Encoding, list[int]]:
        """Returns the encoding of a rendered text, and its ids with the real special tokens put back."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding, [self._real_ids.get(number, number) for number in encoding.ids]

    def _ids(self, text: str) -> list[int]:
        return self._encode(text)[1]

    def prompt_ids(self, messages: Sequence[Message], count: int) -> list[int]:
        """Returns the last `count` ids of the conversation, ready for a reply."""
        return self._ids(enough_of(self._render(messages, to_reply=True), count, self._ids, from_end=True))[-count:]

    def encode(self, messages: Sequence[Message], count: int = MAX_CONTEXT) -> tuple[list[int], list[Span]]:
        """Returns the first `count` ids, and where among them each reply lies, with its end token.

        If there are replies past those ids, the first of them gets an empty span at the end.
        """
        text = self._render(messages)
        kept = enough_of(text, count, self._ids)
        encoding, ids = self._encode(kept)
        stops = [stop for _, stop in encoding.offsets]
        is_special = [number in self._real_ids for number in encoding.ids]
        spans = []
        first = 0
        for start, end in self._reply_places(messages, text):
            first = next((n for n in range(first, len(ids)) if stops[n] > start), len(ids))
            last = next((n for n in range(first, len(ids)) if is_special[n] and stops[n] > end), None)
            if last is None and len(kept) == len(text):
                raise InputError(
                    "The model's chat template ends a reply with no special token, so a model could not learn to "
                    "stop. Give a --tokenizer with another template, or with none."
                )
            after = len(ids) if last is None else last + 1
            spans.append((min(first, count), min(after, count)))
            if first >= min(count, len(ids)):
                break
        return ids[:count], spans

    def _reply_places(self, messages: Sequence[Message], text: str) -> Iterator[Span]:
        """Yields where each reply starts and ends in the rendered text."""
        numbers = [number for number, message in enumerate(messages) if message.role == "assistant"]
        found = self._copied_replies(messages, text)
        yield from found
        for number in numbers[len(found) :]:
            # A reply that the template rewrites is whatever changes when its text does.
            other = self._render([*messages[:number], Message("assistant", _STAND_IN), *messages[number + 1 :]])
            start = _shared_start(text, other)
            yield start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])

    def _copied_replies(self, messages: Sequence[Message], text: str) -> list[Span]:
        """Finds the replies with one more rendering, for as long as the template only copies or trims them."""
        mark = _STAND_IN + self._secret
        replies = [message.content for message in messages if message.role == "assistant"]
        marked = [Message(role, mark if role == "assistant" else content) for role, content in messages]
        opening, *gaps = self._render(marked).split(mark)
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

    @cached_property
    def reply_end(self) -> int:
        """The id of the special token that ends a reply."""
        ids, spans = self.encode([Message("user", "a"), Message("assistant", "b")])
        return ids[spans[0][1] - 1]
