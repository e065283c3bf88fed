"""The pairs of a corpus, as records."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.table import open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.data.tokenizers.chat_messages import Message
from lmkiln.tasks.chat.reader import records_of_rows, texts_of
from lmkiln.tasks.prefer.columns import Pair, PairColumns, PairReader
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for

WITH_TOOLS = " with tools"


class Pairs(CorpusRecords):
    """Yields a record for each pair in a corpus. Its label is the pair's form, which a survey then counts."""

    @property
    def name(self) -> str:
        return name_for("preferences", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        return islice(chain.from_iterable(map(self._read, self.corpus.files)), self.corpus.options.limit)

    def _read(self, file: SourceFile) -> Iterator[Record]:
        corpus = self.corpus
        if file.format == "text" or file.holds_tokens:
            raise InputError(
                f"{file.name} holds no preferences. Give JSON Lines or a table with `prompt`, `chosen` and "
                "`rejected`; if it is one of those, say which with --data.format."
            )
        table, reading = open_table(file, corpus.options, corpus.reporter)
        reader = PairReader(PairColumns.of(table, corpus.options.column), corpus.reporter)

        def record(row: Row) -> Record:
            return _record(reader.read(row), file.source)

        return records_of_rows(file, reading, corpus.reporter, record)


def _record(pair: Pair, source: int) -> Record:
    if not (pair.chosen and pair.rejected):
        return Record((), dropped="no_prompt")
    if pair.chosen == pair.rejected:
        return Record((), dropped="same_replies")
    firsts = (pair.chosen[0], pair.rejected[0])
    if any(first.role != "assistant" for first in firsts):
        return Record((), dropped="different_prompts")
    if not all(first.content.strip(BLANKS) or first.calls or first.reasoning for first in firsts):
        return Record((), dropped="no_reply")
    messages = [*pair.prompt, *pair.chosen, *pair.rejected]
    label = pair.form + WITH_TOOLS if pair.tools or any(message.calls for message in messages) else pair.form
    return Record(texts_of(messages, pair.tools), label, source, fields=pair._asdict())


def pair_of(record: Record) -> Pair:
    assert record.fields
    return Pair(**record.fields)


def as_text(messages: list[Message]) -> str:
    """Returns the text of messages that were read from plain text."""
    return "\n\n".join(message.content for message in messages)


def shown_pairs(corpus: Corpus) -> Iterator[dict[str, Any] | str]:
    """Yields each pair in TRL's layout, in which it can be read again, or why it is dropped."""
    for record in Pairs(corpus):
        if record.dropped:
            yield record.dropped
            continue
        pair = pair_of(record)
        parts = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
        is_text = pair.form == "whole texts" or (pair.form == "text" and len(pair.prompt) == 1)
        shown: dict[str, Any] = {
            name: as_text(part) if is_text else [message.as_dict() for message in part]
            for name, part in parts.items()
            if part
        }
        yield shown | {"tools": pair.tools} if pair.tools else shown
