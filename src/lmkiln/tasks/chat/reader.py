"""The conversations of a corpus, as records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable, read_rows, refusal
from lmkiln.data.reading.table import open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.data.tokenizers.chat_messages import Message, Tool
from lmkiln.tasks.chat.columns import Columns, Conversation, RowReader, version_1_conversation
from lmkiln.tasks.chat.messages import Unsupported, as_json
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for

_CACHED_FROM_BYTES = 200_000  # A smaller corpus is read again about as quickly as a cache entry is checked.


@dataclass(frozen=True)
class Conversations(CorpusRecords):
    """Yields a record for each conversation in a corpus. `is_version_1` reads them as runs of that format did."""

    is_version_1: bool = False

    @property
    def name(self) -> str:
        """Where both versions read the same, they share what is cached."""
        name = name_for("conversations", self.corpus.name)
        return name if self.is_version_1 or self._features["is_plain"] else name_for(name, "with every field")

    @property
    def has_tools(self) -> bool:
        return not self.is_version_1 and bool(self._features["has_tools"])

    def __iter__(self) -> Iterator[Record]:
        corpus = self.corpus
        files = (read_conversations(x, corpus.options, corpus.reporter, self.is_version_1) for x in corpus.files)
        return islice(chain.from_iterable(files), corpus.options.limit)

    @cached_property
    def _features(self) -> Manifest:
        corpus = self.corpus
        if corpus.stored_bytes < _CACHED_FROM_BYTES:
            return self._find_features()
        return cached(
            "survey", ["features", corpus.name], corpus.about, lambda _: self._find_features(), corpus.reporter
        )[1]

    def _find_features(self) -> Manifest:
        """Reads all of the corpus, to see if it has tools, or anything else that version 1 read differently."""
        reporter = self.corpus.reporter
        reporter.phase("reading")
        earlier = iter(replace(self, is_version_1=True))
        is_plain = True
        has_tools = False
        for number, record in enumerate(self):
            if number % 10_000 == 0:
                reporter.progress()
            try:
                is_plain = is_plain and record == next(earlier)
            except InputError:
                is_plain = False
            if not record.dropped:
                messages, tools = conversation_of(record)
                has_tools = has_tools or bool(tools) or any(message.calls for message in messages)
        return {"is_plain": is_plain, "has_tools": has_tools}


def conversation_of(record: Record) -> Conversation:
    assert record.fields
    return Conversation(**record.fields)


def as_messages(record: Record) -> list[Message]:
    return conversation_of(record).messages


def shown_conversations(corpus: Corpus) -> Iterator[dict[str, Any] | str]:
    """Yields each conversation in OpenAI's layout, in which it can be read again, or why it is dropped."""
    for record in Conversations(corpus):
        if record.dropped:
            yield record.dropped
            continue
        messages, tools = conversation_of(record)
        turns = [message.as_dict() | ({"weight": 0} if message.is_context else {}) for message in messages]
        yield {"messages": turns, "tools": tools} if tools else {"messages": turns}


def read_conversations(
    file: SourceFile, options: ReadOptions, reporter: Reporter, is_version_1: bool = False
) -> Iterator[Record]:
    """Yields a record for each row of the file."""
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} holds no conversations. Give JSON Lines with `messages`, or a table with a prompt and a "
            "response column; if it is one of those, say which with --data.format."
        )
    table, reading = open_table(file, options, reporter)
    columns = Columns.of(table, options.column)
    read = partial(version_1_conversation, table, columns) if is_version_1 else RowReader(columns, reporter).read
    yield from records_of_rows(
        file, reading, reporter, lambda row: _record(read(row), file.source, reporter), keeps_nulls=is_version_1
    )


def records_of_rows(
    file: SourceFile, options: ReadOptions, reporter: Reporter, read: Callable[[Row], Record], keeps_nulls: bool = False
) -> Iterator[Record]:
    """Yields what `read` makes of each row that has messages. It may raise Unusable."""
    for row in read_rows(file, options, reporter):
        if file.format == "parquet" and not keeps_nulls:
            row = row._replace(fields={name: _without_nulls(value) for name, value in row.fields.items()})
        try:
            if row.damage:
                raise Unusable(row.damage)
            record = read(row) if row.fields else Record((), dropped="empty")
        except Unsupported as error:
            reporter.left_out(f"Conversations whose messages have {error} are unsupported, and are dropped.")
            record = Record((), dropped="unsupported")
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            record = Record((), dropped="damaged")
        yield record


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, which would end up in the prompt."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _record(conversation: Conversation, source: int, reporter: Reporter) -> Record:
    """Returns the conversation up to its last reply that gets a loss."""
    messages, tools = conversation
    filled = [n for n, each in enumerate(messages) if each.content.strip(BLANKS) or each.calls or each.reasoning]
    replies = [number for number in filled if messages[number].is_target]
    if not replies:
        return Record((), dropped="no_reply" if filled else "empty")
    if filled[-1] > replies[-1]:
        reporter.left_out("Messages after a conversation's last reply teach nothing, and are left out.")
    messages = messages[: replies[-1] + 1]
    roles = " ".join(message.role for message in messages)
    return Record(texts_of(messages, tools), roles, source, fields={"messages": messages, "tools": tools})


def texts_of(messages: list[Message], tools: list[Tool]) -> tuple[str, ...]:
    """Returns the texts by which a conversation is surveyed, cleaned and held out."""
    texts = [message.content for message in messages]
    texts += [message.reasoning for message in messages if message.reasoning]
    texts += [as_json({"name": x.name, "arguments": x.arguments}) for message in messages for x in message.calls]
    texts += [as_json(tool["function"]) for tool in tools]
    return tuple(texts)


def holds_conversations(file: SourceFile, options: ReadOptions, reporter: Reporter) -> bool:
    """Tells whether the file's first row can be read as a conversation."""
    strict = options.model_copy(update={"skip_damaged": False})
    try:
        return next(read_conversations(file, strict, reporter), None) is not None
    except InputError:
        return False
