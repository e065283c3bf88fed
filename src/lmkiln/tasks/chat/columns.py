"""Which columns of a table hold a conversation, and how a row's cells become its messages and tools."""

from functools import lru_cache
from typing import Any, NamedTuple

from lmkiln.data.reading.columns import matching, simplified
from lmkiln.data.reading.rows import Unusable, text_of
from lmkiln.data.reading.table import Table
from lmkiln.data.reading.types import Row
from lmkiln.data.reading.unused_fields import UnusedFields
from lmkiln.data.tokenizers.chat_messages import Message, Tool
from lmkiln.tasks.chat.messages import (
    MESSAGE_FIELDS,
    REASONING,
    as_json,
    messages_of,
    parsed,
    tools_of,
    version_1_messages,
    weight_of,
)
from lmkiln.util.events import Reporter

LISTS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "input", "user")
REPLIES = ("response", "output", "completion", "answer", "reply", "assistant")
_SYSTEMS = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_HISTORIES = ("history", "chat_history")
_CONTEXTS = ("input", "context", "contexts", "passage", "documents")
_REASONINGS = (*REASONING, "rationale", "cot", "complex_cot")
_ADVICE = "Name the columns with --data.column PROMPT,CONTEXT,RESPONSE, or move the text into a message."


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool]


class Columns(NamedTuple):
    """Names a column of messages, or else the columns that make the user's turn and the one of the reply."""

    messages: str | None = None
    prompt: tuple[str, ...] = ()
    reply: str = ""
    are_given: bool = False  # Then no other column is taken for context or reasoning.

    @classmethod
    def of(cls, table: Table, given: str | None) -> "Columns":
        """Returns the columns that the user gave, or else the usual ones."""
        named = [table.named(part.strip(), "--data.column") for part in given.split(",")] if given else []
        if len(named) > 1:
            return cls(None, tuple(named[:-1]), named[-1], are_given=True)
        if named:
            return cls(named[0], are_given=True)
        if listed := _first(table, LISTS):
            return cls(listed)
        prompt = _first(table, PROMPTS)
        reply = _first(table, REPLIES)
        if not (prompt and reply):
            fix = "Name a column of messages with --data.column, or two with --data.column PROMPT,RESPONSE."
            raise table.unclear("no columns plainly hold a conversation.", fix)
        return cls(None, (prompt,), reply)


def _first(table: Table, names: tuple[str, ...]) -> str | None:
    return next((found for name in names for found in matching(name, table.names)), None)


@lru_cache(maxsize=256)
def _present(wanted: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Returns those of a row's names that are wanted, in the order in which they are."""
    return [name for each in wanted for name in names if simplified(name) == each]


class RowReader:
    """Reads rows as conversations. Each row is searched for the optional fields, since only a few may have them."""

    def __init__(self, columns: Columns, reporter: Reporter, advice: str = _ADVICE) -> None:
        self._columns = columns
        self._reporter = reporter
        self._main = [columns.messages] if columns.messages else [*columns.prompt, columns.reply]
        self._contexts = () if columns.are_given else _CONTEXTS
        self._reasonings = () if columns.are_given or columns.messages else _REASONINGS
        used = [*self._main, *_SYSTEMS, *_TOOLS, *_HISTORIES, *self._contexts, *self._reasonings]
        self._unused = UnusedFields(used, reporter, advice)
        self._unused_in_messages = UnusedFields(MESSAGE_FIELDS, reporter, "It is a field of a message.")

    def read(self, row: Row) -> Conversation:
        """Returns the row's conversation. Raises Unusable."""
        self._unused.see(row.fields)
        columns = self._columns
        if columns.messages:
            messages = self._messages(row.fields.get(columns.messages))
            # Some data sets repeat a turn in a column of its own.
            new = [x for x in self._texts(row, self._contexts) if not any(x in each.content for each in messages)]
            messages = _with_context(messages, new)
        else:
            messages = self._exchange(row)
        if not messages:
            return Conversation([], [])
        first = int(messages[0].role == "system")
        earlier = [message for name in self._optional(row, _HISTORIES) for message in self._history(row.fields[name])]
        messages[first:first] = earlier
        if system := self._texts(row, _SYSTEMS):
            opening = [messages.pop(0).content] if messages[0].role == "system" else []
            messages.insert(0, Message("system", _joined(*dict.fromkeys([*system, *opening]))))
        tools = [tool for name in self._optional(row, _TOOLS) for tool in tools_of(row.fields[name])]
        return Conversation(messages, tools)

    def _messages(self, value: Any) -> list[Message]:
        return messages_of(value, self._see_message)

    def _see_message(self, fields: dict[str, Any]) -> None:
        self._unused_in_messages.see(fields)
        if weight_of(fields) not in (0, 1):
            self._reporter.left_out("A message's weight can be 0 or 1. Any other counts as 1.")

    def _optional(self, row: Row, wanted: tuple[str, ...]) -> list[str]:
        return [name for name in _present(wanted, tuple(row.fields)) if name not in self._main]

    def _texts(self, row: Row, wanted: tuple[str, ...]) -> list[str]:
        """Returns the texts of the row's optional fields with these names, without the blank ones."""
        return [text for name in self._optional(row, wanted) if (text := _cell_text(row, name)).strip()]

    def _exchange(self, row: Row) -> list[Message]:
        """Returns the messages of a row that has a prompt and a reply."""
        first, *others = self._columns.prompt
        reply = self._columns.reply
        if isinstance(row.fields.get(first), list):
            messages = self._messages(row.fields[first])
        else:
            messages = [Message("user", _joined(text_of(row, first)))]
        further = [_cell_text(row, name) for name in others]
        if isinstance(row.fields.get(reply), list):
            replies = self._messages(row.fields[reply])
        else:
            replies = [Message("assistant", _answer(row, reply))]
        if (reasoning := self._texts(row, self._reasonings)) and replies:
            replies[0] = replies[0]._replace(reasoning=_joined(*dict.fromkeys([*reasoning, replies[0].reasoning])))
        messages = _with_context(messages, [*further, *self._texts(row, self._contexts)])
        return messages + replies if any(message.content for message in messages) else []

    def _history(self, value: Any) -> list[Message]:
        """Returns earlier turns, which are messages, or pairs of a prompt and its reply."""
        value = parsed(value)
        if not value or value != value:  # NaN marks an empty cell.
            return []
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            turns = (zip(("user", "assistant"), pair, strict=True) for pair in value)
            value = [{"role": role, "content": content} for turn in turns for role, content in turn]
        if isinstance(value, str):  # It is a transcript, whose turns can't be told apart.
            return [Message("user", text_of(Row({"history": value}, 0, ()), "history"))]
        return self._messages(value)


def _with_context(messages: list[Message], texts: list[str]) -> list[Message]:
    """Returns the messages with these texts after the user's first."""
    if not (messages and any(map(str.strip, texts))):
        return messages
    first = next((number for number, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        return [Message("user", _joined(*texts)), *messages]
    return [*messages[:first], Message("user", _joined(messages[first].content, *texts)), *messages[first + 1 :]]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(str.strip, texts))


def _cell_text(row: Row, column: str) -> str:
    """Returns the text of a cell that may be missing, or hold a number, several passages or an object."""
    value = row.fields.get(column)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return text_of(Row({column: _joined(*value)}, 0, ()), column)
    if isinstance(value, list | dict | bool):
        return as_json(value)
    return _answer(row, column) if column in row.fields else ""


def _answer(row: Row, column: str) -> str:
    value = row.fields.get(column)
    is_number = type(value) in (int, float) and value == value  # NaN marks an empty cell.
    return str(value) if is_number else text_of(row, column)


def version_1_conversation(table: Table, columns: Columns, row: Row) -> Conversation:
    """Returns a row's conversation as runs of format version 1 read it, without most of the optional fields."""

    def optional(*names: str) -> str:
        column = _first(table, names)
        return text_of(row, column) if column and column in row.fields else ""

    if columns.messages:
        return Conversation(version_1_messages(row.fields.get(columns.messages)), [])
    if len(columns.prompt) > 1:
        raise Unusable("this run began before lmkiln read more than two columns")
    (prompt,) = columns.prompt
    if isinstance(row.fields.get(prompt), list):
        asked, answered = (version_1_messages(row.fields.get(name)) for name in (prompt, columns.reply))
        return Conversation(asked + answered, [])
    system = optional("system", "system_prompt")
    further = optional("input", "context") if not columns.are_given and matching("instruction", [prompt]) else ""
    question = _joined(text_of(row, prompt), further)
    messages = [Message("user", question), Message("assistant", _answer(row, columns.reply))]
    if system.strip():
        messages.insert(0, Message("system", system))
    return Conversation(messages if question else [], [])
