"""A decoder's replies, through its chat template."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_messages import Message, Tool
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.models.builder import quiet_transformers
from lmkiln.models.generation.decoder import Decoder, continue_ids
from lmkiln.tasks.chat.messages import messages_of, tools_of
from lmkiln.tasks.commands import Prompt
from lmkiln.util.errors import InputError

LONGEST_REPLY = 512  # Unless --max-new-tokens is given.
_PROMPT_SHARE = 0.75  # Old turns are left out until the prompt takes no more of the context than this.


class ChatReplier:
    """Answers prompts or conversations, and counts those that it has to cut."""

    def __init__(self, decoder: Decoder, chat_format: ChatFormat, options: GenerateOptions) -> None:
        self._decoder = decoder
        self._format = chat_format
        self._tools = _read_tools(options.tools) if options.tools else []
        self._options = options.model_copy(update={"max_new_tokens": options.max_new_tokens or LONGEST_REPLY})
        self.cut_prompts = 0

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Returns the ids that a reply follows. The oldest turns go first, when a conversation outgrows the context."""
        try:
            messages = [Message("user", prompt)] if isinstance(prompt, str) else messages_of(list(prompt))
            if not messages:
                raise Unusable("it has no messages")
            if self._options.system is not None and messages[0].role != "system":
                messages.insert(0, Message("system", self._options.system))
            ids = self._newest_turns(messages)
        except Unusable as error:
            raise InputError(f"This conversation can't be used: {error}.") from None
        self.cut_prompts += len(ids) >= self._decoder.context
        return ids

    def _newest_turns(self, messages: list[Message]) -> list[int]:
        """Leaves out the fewest exchanges that make room for a reply, but never the system message or the last."""
        context = self._decoder.context
        first = int(messages[0].role == "system")

        @cache
        def ids_from(start: int) -> list[int]:
            return self._format.prompt_ids(messages[:first] + messages[start:], context, self._tools)

        def fits(start: int) -> bool:
            return len(ids_from(start)) <= _PROMPT_SHARE * context

        # An exchange with a tool's call and result has more than two messages.
        starts = [number for number, message in enumerate(messages) if number == first or message.role == "user"]
        if not starts or fits(first):
            return ids_from(first)
        return ids_from(starts[bisect_left(starts[:-1], True, key=fits)])

    def replies(self, prompts: Sequence[Prompt]) -> list[str]:
        found = continue_ids(self._decoder, list(map(self.prompt_ids, prompts)), self._options)
        return list(map(self._text, found))

    def _text(self, ids: list[int]) -> str:
        """Some templates mark a call with special tokens, which whoever parses it needs."""
        return self._decoder.tokenizer.decode(ids, keep_special=bool(self._tools)).strip()

    def stream(self, prompt: Prompt, show: Callable[[str], None]) -> str:
        """Returns the reply, and shows each piece of it as it is written."""
        ids: list[int] = []
        shown = 0

        def on_token(row: int, token: int) -> None:
            nonlocal shown
            ids.append(token)
            # A letter of which only some bytes have come waits for the rest.
            text = self._decoder.tokenizer.decode(ids).lstrip().rstrip("\N{REPLACEMENT CHARACTER}")
            show(text[shown:])
            shown = max(shown, len(text))

        options = self._options.model_copy(update={"beams": None})
        with quiet_transformers():
            (reply,) = continue_ids(self._decoder, [self.prompt_ids(prompt)], options, on_token)
        return self._text(reply)


def _read_tools(place: str) -> list[Tool]:
    try:
        return tools_of(Path(place).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, Unusable) as error:
        raise InputError(f"--tools {place} must be a JSON file with a list of tools' definitions: {error}.") from None
