"""Conversations as ids, through a tokenizer's chat template, and where among those the replies lie."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from lmkiln.config.limits import MAX_CONTEXT
from lmkiln.data.tokenizers.chat_messages import PROBE_QUESTION, PROBE_THOUGHT, THOUGHT_END, Message, Tool
from lmkiln.data.tokenizers.chat_renderer import Renderer
from lmkiln.data.tokenizers.chat_replies import ReplyFinder, Span
from lmkiln.data.tokenizers.long_texts import enough_of
from lmkiln.data.tokenizers.tokenizer import TextTokenizer, loaded_backend
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json

__all__ = ["FIRST_TEMPLATE", "REPLY_END", "ROLE_TOKENS", "START", "TEMPLATE", "ChatFormat", "Message", "template_of"]

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
REPLY_END = "<|end|>"
# Unless it is given --jinja, llama.cpp writes any template that has these tokens as Phi-3's. So this is laid out alike.
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message['role'] + '|>\\n' + message['content'] + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# Models of format version 1 have this one, and keep it.
FIRST_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
START = "{{ bos_token }}"  # It comes before TEMPLATE for a tokenizer that has a start token.


def template_of(folder: Path) -> str | None:
    """Returns the chat template in a tokenizer's folder, if it has one."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    found = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}.get("default")
    template: str | None = found
    return template


class ChatFormat:
    """Encodes conversations with a tokenizer's chat template, and tells the reporter what that leaves out.

    With `is_version_1`, replies are found as they were for runs of that format version.
    """

    def __init__(self, tokenizer: TextTokenizer, reporter: Reporter | None = None, is_version_1: bool = False) -> None:
        self._reporter = reporter or Reporter()
        self._is_version_1 = is_version_1
        template = template_of(tokenizer.folder)
        config = read_json(tokenizer.folder / "tokenizer_config.json")
        variables: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.name = name_for(template, variables)
        # With the first template both versions give the same, and share what is cached.
        if not is_version_1 and template not in (FIRST_TEMPLATE, START + FIRST_TEMPLATE):
            self.name = name_for(self.name, "from the generation prompt")
        self._backend: Tokenizer = loaded_backend(tokenizer.folder / "tokenizer.json")
        self._backend.post_processor = None  # It would trim the offsets.
        added = self._backend.get_added_tokens_decoder()
        special = {number: token for number, token in added.items() if token.special}
        self.renderer = Renderer(template, variables, {token.content: number for number, token in special.items()})
        self._finder = ReplyFinder(self.renderer)
        disguises = self.renderer.disguises
        self._backend.add_tokens(
            [
                AddedToken(disguises[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
                for x in special.values()
            ]
        )
        self._real_ids = {self._backend.token_to_id(disguises[x.content]): number for number, x in special.items()}

    def _encode(self, text: str) -> tuple[Encoding, list[int]]:
        """Returns the encoding of a rendered text, and its ids with the real special tokens put back."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding, [self._real_ids.get(number, number) for number in encoding.ids]

    def _ids(self, text: str) -> list[int]:
        return self._encode(text)[1]

    def prompt_ids(self, messages: Sequence[Message], count: int, tools: Sequence[Tool] = ()) -> list[int]:
        """Returns the last `count` ids of the conversation, ready for a reply."""
        text = self.renderer.render(self._with_reasoning_placed(messages), tools, to_reply=True)
        if tools and not _holds(text, _sign_of(tools[0])):
            self._reporter.left_out("The model's chat template leaves out the definitions of tools.")
        return self._ids(enough_of(text, count, self._ids, from_end=True))[-count:]

    def encode(
        self, messages: Sequence[Message], count: int = MAX_CONTEXT, tools: Sequence[Tool] = ()
    ) -> tuple[list[int], list[Span]]:
        """Returns the first `count` ids, and where among them each reply that gets a loss lies, with its end token.

        If there are such replies past those ids, the first of them gets an empty span at the end.
        """
        text, places = self._text_and_replies(messages, count, tools)
        kept = enough_of(text, count, self._ids)
        encoding, ids = self._encode(kept)
        stops = [stop for _, stop in encoding.offsets]
        is_special = [number in self._real_ids for number in encoding.ids]
        spans = []
        first = 0
        for start, end in places:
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

    def _text_and_replies(
        self, messages: Sequence[Message], count: int, tools: Sequence[Tool]
    ) -> tuple[str, Iterator[Span]]:
        """Returns the rendered text, and where in it the replies that get a loss lie."""
        if self._is_version_1:
            text = self.renderer.render(messages)
            return text, self._finder.content_places(messages, tools, text)
        # Each message takes a token or more, so those after this reply can't matter.
        last = next((n for n in range(count, len(messages)) if messages[n].is_target), len(messages))
        given = self._with_reasoning_placed(messages[: last + 1])
        written = given
        text = self.renderer.render(written, tools)
        if not _holds(text, given[-1].thought_and_answer()[0]):
            # Some templates are made for prompts alone, and delete all reasoning. So its end is hidden from them.
            reply = given[-1].with_inline_reasoning()
            content = reply.content.replace(THOUGHT_END, self.renderer.hidden(THOUGHT_END))
            written = [*given[:-1], reply._replace(content=content)]
            text = self.renderer.render(written, tools)
        for part in _left_out(text, given, tools):
            self._reporter.left_out(f"The model's chat template leaves out or rewrites {part}.")
        replies = (message for message in written if message.role == "assistant")
        places = zip(replies, self._finder.places(written, tools, text), strict=True)
        return text, (place for reply, place in places if reply.is_target)

    def _with_reasoning_placed(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Moves reasoning into the replies' text, unless the template has a place of its own for it."""
        if any(message.reasoning for message in messages) and not self._has_place_for_reasoning:
            return [message.with_inline_reasoning() for message in messages]
        return messages

    @cached_property
    def _has_place_for_reasoning(self) -> bool:
        return PROBE_THOUGHT.reasoning in self.renderer.probe([PROBE_QUESTION, PROBE_THOUGHT])

    @cached_property
    def reply_end(self) -> int:
        """The id of the special token that ends a reply."""
        ids, spans = self.encode([Message("user", "a"), Message("assistant", "b")])
        return ids[spans[0][1] - 1]

    @property
    def stops(self) -> list[int]:
        """The ids that end a reply. Some templates end one that calls a tool with another token."""
        return list(dict.fromkeys([self.reply_end, *self._finder.stops]))


def _holds(text: str, part: str) -> bool:
    """Tells whether the text has this part, perhaps trimmed or written as JSON."""
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def _sign_of(tool: Tool) -> str:
    """Returns text that shows that a tool is defined. Its name alone could come from a call."""
    description = str(tool["function"].get("description") or "").strip()
    return description.partition("\n")[0] or str(tool["function"]["name"])


def _left_out(text: str, messages: Sequence[Message], tools: Sequence[Tool]) -> list[str]:
    """Returns words for each kind of the conversation's parts that the rendered text lacks."""
    parts = [("the definitions of tools", _sign_of(tool)) for tool in tools]
    for number, message in enumerate(messages, 1):
        thought, answer = message.thought_and_answer()
        parts.append(
            ("the reasoning of replies" if number == len(messages) else "the reasoning of earlier replies", thought)
        )
        parts.append((f"text of {message.role} messages", answer))
        parts += [("tool calls", call.name) for call in message.calls]
    missing: list[str] = []
    for kind, part in parts:
        if kind not in missing and not _holds(text, part):
            missing.append(kind)
    return missing
