"""Conversations as text, through a chat template. Only the template can write a special token."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_messages import Message, Tool

_LONGEST_REASON = 300


class Renderer:
    """Applies a template, and gives the special tokens that it wrote secret spellings.

    So a message that spells a special token stays text.
    """

    def __init__(self, template: str | None, variables: dict[str, Any], special: Mapping[str, int]) -> None:
        self.template = template
        self._variables = variables
        self.secret = uuid.uuid4().hex
        self.disguises = {spelling: f"[{self.secret}:{number}]" for spelling, number in special.items()}
        self.special_token = re.compile(rf"\[{self.secret}:(\d+)\]")  # It finds a disguise, whose group is the id.
        longest_first = sorted(special, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # With none, nothing matches.

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), to_reply: bool = False) -> str:
        """Returns the template's text, with the generation prompt if `to_reply`. Raises Unusable if it refuses."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            text = render_jinja_template(
                [self._protected([message.as_dict() for message in messages])],
                tools=self._protected(list(tools)) or None,
                chat_template=self.template,
                add_generation_prompt=to_reply,
                **self._variables,
            )[0][0]
        # A template that doesn't expect a value fails as Python does, for instance when it adds a dict to a string.
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise Unusable(f"the model's chat template refuses it ({str(error)[:_LONGEST_REASON]})") from None
        return self._spellings.sub(lambda match: self.disguises[match[0]], text).replace(f"({self.secret})", "")

    def probe(self, messages: Sequence[Message], tools: Sequence[Tool] = (), to_reply: bool = False) -> str:
        """Returns the template's text, or an empty one if it refuses."""
        try:
            return self.render(messages, tools, to_reply)
        except Unusable:
            return ""

    def hidden(self, spelling: str) -> str:
        """Returns a spelling split in two, so that the template doesn't know it. Rendering mends it."""
        return f"{spelling[0]}({self.secret}){spelling[1:]}"

    def _protected(self, value: Any) -> Any:
        """Returns a JSON value in which the spellings of special tokens are hidden."""
        if isinstance(value, str):
            return self._spellings.sub(lambda match: self.hidden(match[0]), value)
        if isinstance(value, dict):
            return {self._protected(name): self._protected(each) for name, each in value.items()}
        return list(map(self._protected, value)) if isinstance(value, list) else value
