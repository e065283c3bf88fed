"""Rows of a table as conversations."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from lmkiln.config.limits import MAX_TURNS
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.labelled import Table, open_table
from lmkiln.data.reading.sizes import TOO_MANY_VALUES, has_too_many_values
from lmkiln.data.reading.tables import Unusable, read_rows, refusal, text_of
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


@dataclass(frozen=True)
class Conversations:
    corpus: Corpus

    @property
    def corpora(self) -> Sequence[Corpus]:
        return [self.corpus]

    @property
    def name(self) -> str:
        return name_for("conversations", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        corpus = self.corpus
        files = (read_conversations(file, corpus.options, corpus.reporter) for file in corpus.files)
        return islice(chain.from_iterable(files), corpus.options.limit)


def as_messages(record: Record) -> list[Message]:
    """A conversation travels as a record whose label is its roles."""
    return list(map(Message, (record.label or "").split(), record.texts))


def read_conversations(file: SourceFile, options: ReadOptions, reporter: Reporter) -> Iterator[Record]:
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} holds no conversations. Give JSON Lines with `messages`, or a table with a prompt and a "
            "response column; if it is one of those, say which with --data.format."
        )
    table, reading = open_table(file, options, reporter)
    read = _reader(table, options.column)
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
    if file.format == "text" or file.holds_tokens:
        return False
    with suppress(InputError):
        return (
            next(read_conversations(file, options.model_copy(update={"skip_damaged": False}), reporter), None)
            is not None
        )
    return False


def _reader(table: Table, given: str | None) -> Callable[[Row], list[Message]]:
    def first(names: tuple[str, ...]) -> str | None:
        return next((found for name in names for found in matching(name, table.names)), None)

    fix = "Name a column of messages with --data.column, or two with --data.column PROMPT,RESPONSE."
    named = [table.named(part.strip(), "--data.column") for part in given.split(",")] if given else []
    if listed := named[0] if len(named) == 1 else None if named else first(_LISTS):
        return lambda row: messages_of(row.fields.get(listed))
    prompt, reply = named if len(named) == 2 else (first(_PROMPTS), first(_REPLIES))
    if not (prompt and reply) or len(named) > 2:
        raise table.unclear("no columns plainly hold a conversation.", fix)
    system = first(("system", "system_prompt"))
    further = None if named or not matching("instruction", [prompt]) else first(("input", "context"))

    def read(row: Row) -> list[Message]:
        if isinstance(row.fields.get(prompt), list):
            return messages_of(row.fields[prompt]) + messages_of(row.fields.get(reply))
        opening, more = (text_of(row, name) if name and name in row.fields else "" for name in (system, further))
        asked = "\n\n".join(filter(str.strip, (text_of(row, prompt), more)))
        answer = row.fields.get(reply)
        answer = str(answer) if type(answer) in (int, float) and answer == answer else text_of(row, reply)
        turns = [Message("user", asked), Message("assistant", answer)] if asked else []
        return [Message("system", opening)] * bool(opening.strip() and turns) + turns

    return read


def messages_of(value: Any) -> list[Message]:
    if isinstance(value, str) and has_too_many_values(value):
        raise Unusable(TOO_MANY_VALUES)
    with suppress(ValueError, RecursionError):  # As a cell of a CSV file holds them.
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise Unusable('the messages must be a list of objects like {"role": "user", "content": "Hello"}')
    if len(value) > MAX_TURNS:
        raise Unusable(f"the conversation has more than the limit of {MAX_TURNS:,} turns")
    return list(map(_message, value))


def _message(fields: dict[str, Any]) -> Message:
    name, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not (role := _ROLES.get(str(name).strip().lower())):
        raise Unusable(f"the role {str(name)[:40]!r} is not system, user, assistant or tool")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or fields.get("tool_calls"):
        raise Unusable(f"a message of the {role} must have plain text as its content")
    return Message(role, text_of(Row({"content": content}, 0, ()), "content"))
