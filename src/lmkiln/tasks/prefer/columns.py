"""Which columns of a table hold a preference, and how a row's cells become two conversations."""

from typing import Any, Literal, NamedTuple

from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.reading.table import Table
from lmkiln.data.reading.types import Row
from lmkiln.data.tokenizers.chat_messages import Message, Tool
from lmkiln.tasks.chat.columns import LISTS, PROMPTS, Columns, Conversation, RowReader
from lmkiln.tasks.chat.messages import messages_of, parsed
from lmkiln.util.events import Reporter

SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_CONTEXTS = ("input", "context")
_ADVICE = "Name the columns with --data.column PROMPT,CHOSEN,REJECTED."

# How a row gives its prompt: as messages, as text, or not apart from the replies, with which it makes whole texts.
Form = Literal["messages", "text", "whole texts"]


class Pair(NamedTuple):
    """Two continuations of a prompt. The chosen and the rejected one may each have several messages."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[Tool]
    form: Form


class PairColumns(NamedTuple):
    prompt: tuple[str, ...]  # The prompt's own, and any whose text follows it. There may be none.
    chosen: str
    rejected: str

    @classmethod
    def of(cls, table: Table, given: str | None) -> "PairColumns":
        """Returns the columns that the user gave, or else the usual ones."""

        def present(names: tuple[str, ...]) -> list[str]:
            return [found[0] for name in names if (found := matching(name, table.names))]

        if given:
            named = [table.named(part.strip(), "--data.column") for part in given.split(",")]
            if len(named) < 2 or len(set(named)) < len(named):
                raise table.unclear("a chosen and a rejected reply need a column each.", _ADVICE)
            return cls(tuple(named[:-2]), *named[-2:])
        sides = next((found for names in SIDES if len(found := present(names)) == 2), None)
        if not sides:
            raise table.unclear("no columns plainly hold a chosen and a rejected reply.", _ADVICE)
        prompt = present((*PROMPTS, *LISTS))[:1]
        return cls(tuple(dict.fromkeys(prompt + present(_CONTEXTS))), *sides)


class PairReader:
    """Reads each side of a row as `train chat` reads a conversation, with any system message, history and tools."""

    def __init__(self, columns: PairColumns, reporter: Reporter) -> None:
        self._columns = columns
        self._reporter = reporter
        self._prompt = columns.prompt[0] if columns.prompt else "prompt"
        as_chat = Columns(None, (self._prompt, *columns.prompt[1:]), columns.chosen, are_given=True)
        self._conversations = RowReader(as_chat, reporter, _ADVICE)

    def read(self, row: Row) -> Pair:
        """Returns the row's pair, whose prompt is all that its two conversations begin with. Raises Unusable."""
        columns = self._columns
        fields = dict(row.fields)
        sides = [_messages_or_text(_taken(fields, name)) for name in (columns.chosen, columns.rejected)]
        has_messages = any(isinstance(side, list) for side in sides)
        prompt = _messages_or_text(_taken(fields, self._prompt, is_needed=bool(columns.prompt) and not has_messages))
        if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's layout.
            fields["tools"] = prompt.get("tools")
            prompt = prompt["messages"]
        form: Form = "messages" if has_messages or isinstance(prompt, list) else "text"
        if form == "text" and not columns.prompt:
            form = "whole texts"
            prompt = "-"  # Without one, there would be no conversation. It is taken out below.

        (chosen, tools), (rejected, _) = (self._conversation(row._replace(fields=fields), prompt, x) for x in sides)
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        opening = chosen[: shared - 1] if form == "whole texts" else chosen[:shared]
        return Pair(opening, chosen[shared:], rejected[shared:], tools, form)

    def _conversation(self, row: Row, prompt: Any, side: Any) -> Conversation:
        if _has_its_own_prompt(side, prompt):
            if isinstance(prompt, str) and not any(prompt.strip() in each.content for each in messages_of(side)):
                self._reporter.left_out("Where a reply comes with its own prompt, the prompt's column is not used.")
            prompt = side[:-1]
            side = side[-1:]
        return self._conversations.read(
            row._replace(fields=row.fields | {self._prompt: prompt, self._columns.chosen: side})
        )


def _taken(fields: dict[str, Any], column: str, is_needed: bool = True) -> Any:
    """Removes a field, however the row spells its name, and returns its value."""
    if found := matching(column, fields):
        return fields.pop(found[0])
    if is_needed:
        raise Unusable(f"the record has no field {column!r} (--data.column chooses another)")
    return None


def _messages_or_text(value: Any) -> Any:
    """Returns a list for one message or several, even as JSON in a cell. Any other JSON is a reply's text."""
    found = parsed(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    if isinstance(found, dict) and isinstance(found.get("messages"), list):
        return found
    items = found if isinstance(found, list) else [found]
    if items and all(isinstance(each, dict) and ("role" in each or "from" in each) for each in items):
        return items
    return value


def _has_its_own_prompt(side: Any, prompt: Any) -> bool:
    """Tells whether a side is a whole conversation, which a prompt's column can only repeat the start of."""
    if not isinstance(side, list) or len(side) < 2:
        return False
    if isinstance(prompt, list) and prompt:
        return bool(side[0] == prompt[0])
    return not prompt or messages_of(side[:1])[0].role != "assistant"
