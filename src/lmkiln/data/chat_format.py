"""Conversations as ids, through a tokenizer's chat template. Only the template can write a special token."""

import re
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from lmkiln.data.reading.conversations import Message
from lmkiln.data.reading.tables import Unusable
from lmkiln.data.tokenizer import TextTokenizer, loaded_backend
from lmkiln.errors import InputError
from lmkiln.files import name_for, read_json

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
REPLY_END = "<|end|>"
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
Span = tuple[int, int]


def template_of(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    found = read_json(folder / "tokenizer_config.json").get("chat_template")
    return {each["name"]: each["template"] for each in found}.get("default") if isinstance(found, list) else found


def _shared_start(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda end: one[: end + 1] != other[: end + 1])


class ChatFormat:
    """Special tokens get secret spellings, which only those that the template wrote are given."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._template, config = template_of(tokenizer.folder), read_json(tokenizer.folder / "tokenizer_config.json")
        self._variables: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.name = name_for(self._template, self._variables)
        self._backend: Tokenizer = loaded_backend(tokenizer.folder / "tokenizer.json")
        self._backend.post_processor = None  # It would trim the offsets.
        special = {n: x for n, x in self._backend.get_added_tokens_decoder().items() if x.special}
        self._secret = secret = uuid.uuid4().hex
        self._disguises = {token.content: f"[{secret}:{number}]" for number, token in special.items()}
        self._backend.add_tokens(
            [
                AddedToken(self._disguises[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
                for x in special.values()
            ]
        )
        self._real_ids = {
            self._backend.token_to_id(self._disguises[x.content]): number for number, x in special.items()
        }
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._disguises, key=len, reverse=True))) or "(?!)")

    def _render(self, messages: Sequence[Message], to_reply: bool = False) -> str:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        def broken(match: re.Match[str]) -> str:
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
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding, [self._real_ids.get(number, number) for number in encoding.ids]

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._render(messages, to_reply=True))[1]

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], list[Span]]:
        """The ids, and where among them each reply lies, with its end token."""
        text, spans = self._render(messages), []
        encoding, ids = self._encode(text)
        offsets, is_special = encoding.offsets, [number in self._real_ids for number in encoding.ids]
        for number in (n for n, message in enumerate(messages) if message.role == "assistant"):
            # The reply is whatever changes when its text does.
            other = self._render([*messages[:number], Message("assistant", "\ue000"), *messages[number + 1 :]])
            start = _shared_start(text, other)
            end = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
            first = next((n for n, (_, stop) in enumerate(offsets) if stop > start), len(ids))
            last = next((n for n in range(first, len(ids)) if is_special[n] and offsets[n][1] > end), None)
            if last is None:
                raise InputError(
                    "The model's chat template ends a reply with no special token, so a model could not learn to "
                    "stop. Give a --tokenizer with another template, or with none."
                )
            spans.append((first, last + 1))
        return ids, spans

    @cached_property
    def reply_end(self) -> int:
        ids, spans = self.encode([Message("user", "a"), Message("assistant", "b")])
        return ids[spans[0][1] - 1]
