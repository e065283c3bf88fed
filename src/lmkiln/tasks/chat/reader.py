"""Rows of a table as conversations."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from lmkiln.config.limits import MAX_TURNS
from lmkiln.config.options import ReadOptions
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.rows import Unusable, read_rows, refusal, text_of
from lmkiln.data.reading.sizes import TOO_MANY_VALUES, has_too_many_values
from lmkiln.data.reading.table import Table, open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.data.tokenizers.chat_template import Message
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for

_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input", "user")
_REPLIES = ("response", "output", "completion", "answer", "reply", "assistant")
_ROLES = {name: name for name in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}


class Conversations(CorpusRecords):
    """Yields a record for each conversation in a corpus."""

    @property
    def name(self) -> str:
        return name_for("conversations", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        corpus = self.corpus
        files = (read_conversations(file, corpus.options, corpus.reporter) for file in corpus.files)
        return islice(chain.from_iterable(files), corpus.options.limit)


def as_messages(record: Record) -> list[Message]:
    """Returns the conversation that a record holds. Its texts are the messages, and its label lists their roles."""
    return list(map(Message, (record.label or "").split(), record.texts))


def read_conversations(file: SourceFile, options: ReadOptions, reporter: Reporter) -> Iterator[Record]:
    """Yields a record for each row of the file."""
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} holds no conversations. Give JSON Lines with `messages`, or a table with a prompt and a "
            "response column; if it is one of those, say which with --data.format."
        )
    table, reading = open_table(file, options, reporter)
    read = _row_reader(table, options.column)
    for row in read_rows(file, reading, reporter):
        try:
            if row.damage:
                raise Unusable(row.damage)
            messages = read(row) if row.fields else []
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            yield Record((), dropped="damaged")
            continue
        replies = [
            number for number, each in enumerate(messages) if each.role == "assistant" and each.content.strip(BLANKS)
        ]
        if not replies:
            yield Record((), dropped="no_reply" if any(each.content.strip(BLANKS) for each in messages) else "empty")
        else:  # What follows the last reply teaches nothing.
            roles, texts = zip(*messages[: replies[-1] + 1], strict=True)
            yield Record(texts, " ".join(roles), file.source)


def holds_conversations(file: SourceFile, options: ReadOptions, reporter: Reporter) -> bool:
    """Tells whether the file's first row can be read as a conversation."""
    strict = options.model_copy(update={"skip_damaged": False})
    try:
        return next(read_conversations(file, strict, reporter), None) is not None
    except InputError:
        return False


def _row_reader(table: Table, given: str | None) -> Callable[[Row], list[Message]]:
    """Returns the function that reads a row's messages, from the columns `given` or else from the usual ones."""

    def first(names: tuple[str, ...]) -> str | None:
        return next((found for name in names for found in matching(name, table.names)), None)

    named = [table.named(part.strip(), "--data.column") for part in given.split(",")] if given else []
    listed = None
    if not named:
        listed = first(_LISTS)
    elif len(named) == 1:
        listed = named[0]
    if listed:
        return lambda row: messages_of(row.fields.get(listed))
    prompt, reply = named if len(named) == 2 else (first(_PROMPTS), first(_REPLIES))
    if not (prompt and reply) or len(named) > 2:
        fix = "Name a column of messages with --data.column, or two with --data.column PROMPT,RESPONSE."
        raise table.unclear("no columns plainly hold a conversation.", fix)
    further = None
    if not named and matching("instruction", [prompt]):  # Alpaca's format has the rest of a prompt in another column.
        further = first(("input", "context"))
    return partial(_exchange, first(("system", "system_prompt")), prompt, further, reply)


def _exchange(system: str | None, prompt: str, further: str | None, reply: str, row: Row) -> list[Message]:
    """Returns the messages of a row that has a prompt and a reply in the columns with these names."""
    if isinstance(row.fields.get(prompt), list):
        return messages_of(row.fields[prompt]) + messages_of(row.fields.get(reply))
    opening = _optional_text(row, system)
    more = _optional_text(row, further)
    asked = "\n\n".join(filter(str.strip, (text_of(row, prompt), more)))
    value = row.fields.get(reply)
    is_number = type(value) in (int, float) and value == value  # NaN marks an empty cell.
    answer = str(value) if is_number else text_of(row, reply)
    if not asked:
        return []
    turns = [Message("user", asked), Message("assistant", answer)]
    return [Message("system", opening), *turns] if opening.strip() else turns


def _optional_text(row: Row, column: str | None) -> str:
    return text_of(row, column) if column and column in row.fields else ""


def messages_of(value: Any) -> list[Message]:
    """Returns the messages in a list of dicts, or in the JSON of one, as a cell of a CSV file holds it."""
    if isinstance(value, str):
        if has_too_many_values(value):
            raise Unusable(TOO_MANY_VALUES)
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise Unusable('the messages must be a list of objects like {"role": "user", "content": "Hello"}')
    if len(value) > MAX_TURNS:
        raise Unusable(f"the conversation has more than the limit of {MAX_TURNS:,} turns")
    return list(map(_message, value))


def _message(fields: dict[str, Any]) -> Message:
    """Returns one message, from OpenAI's fields or ShareGPT's."""
    name = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    role = _ROLES.get(str(name).strip().lower())
    if not role:
        raise Unusable(f"the role {str(name)[:40]!r} is not system, user, assistant or tool")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or fields.get("tool_calls"):
        raise Unusable(f"a message of the {role} must have plain text as its content")
    return Message(role, text_of(Row({"content": content}, 0, ()), "content"))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
