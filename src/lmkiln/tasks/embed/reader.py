"""Reads pairs, triples and pairs with a score from tables, and makes pairs of plain text."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.config.options import ReadOptions
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading import Piece, Record, SourceFile, read_pieces
from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable, read_rows, refusal, text_of
from lmkiln.data.reading.table import open_table
from lmkiln.data.reading.types import Row
from lmkiln.tasks.embed.columns import Columns, choose_columns, no_plain_columns, number_in, unread_columns
from lmkiln.tasks.embed.plain_text import passage_words, passages_in, queries_for
from lmkiln.tasks.embed.recognition import is_plainly_anothers
from lmkiln.tasks.recognition import FileSample
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for

_MOST_NEGATIVES = 8  # Of a query. Some data sets list hundreds, which would leave a batch no room for other queries.
_LARGEST_SCORE = 1e30  # A batch holds scores in fp32.
_SHOWN_ROW_LENGTH = 256  # Plain text is cut into passages that suit the model, and `lmkiln records` knows of none.


class TextPair(NamedTuple):
    """Holds a record's texts by their parts."""

    queries: tuple[str, ...]
    passage: str
    negatives: tuple[str, ...] = ()
    score: float = math.nan

    @classmethod
    def of(cls, record: Record) -> "TextPair":
        assert record.fields
        count = record.fields["queries"]
        return cls(record.texts[:count], record.texts[count], record.texts[count + 1 :], record.fields["score"])

    def record(self) -> Record:
        fields = {"queries": len(self.queries), "score": self.score}
        return Record((*self.queries, self.passage, *self.negatives), fields=fields)


@dataclass(frozen=True)
class PairRecords(CorpusRecords):
    """Yields a record for each right passage of a table's row, and for each passage of plain text."""

    label: str | None  # The scores' column, if the user named it.
    passage_words: int  # The most that a passage of plain text has.

    @property
    def name(self) -> str:
        return name_for("search pairs", self.corpus.name, self.label, self.passage_words)

    @cached_property
    def has_scores(self) -> bool:
        columns, _ = self._open(self.corpus.files[0])
        return bool(columns and columns.score)

    def __iter__(self) -> Iterator[Record]:
        return islice(self._all(), self.corpus.options.limit)

    def _all(self) -> Iterator[Record]:
        corpus = self.corpus
        for file in corpus.files:
            columns, options = self._open(file)
            if bool(columns and columns.score) != self.has_scores:
                raise scores_in_only_one(corpus.files[0], file)
            if columns and columns.query is not None:
                records = self._pairs(file, options, columns)
            else:
                corpus.reporter.notice("Plain text has no queries, so a few words of each passage stand in for one.")
                records = self._made_pairs(read_pieces(file, options, corpus.reporter, None))
            yield from (record._replace(group=file.source) for record in records)

    def _open(self, file: SourceFile) -> tuple[Columns | None, ReadOptions]:
        """Returns a table's columns, or None for a text file, and the options to read the file with."""
        options = self.corpus.options
        reporter = self.corpus.reporter
        if file.holds_tokens:
            raise InputError(f"{file.name} holds token ids, and this task reads text. Give the text itself.")
        if file.format == "text":
            return None, options
        table, reading = open_table(file, options, reporter)
        columns = choose_columns(table, options.column, self.label)
        if columns.is_guess and is_plainly_anothers(FileSample.of(file, options)):
            raise no_plain_columns(table)
        if columns.is_guess and columns.query is not None:
            reporter.notice(
                f"Queries are read from the column {columns.query!r}, and passages from {columns.passage!r}."
            )
        if columns.score and not self.label:
            reporter.notice(
                f"Each pair's score is read from the column {columns.score!r}. --data.label chooses another, or none."
            )
        if unread := unread_columns(table, columns):
            reporter.notice(f"These columns are not read: {', '.join(map(repr, unread[:8]))}. See --data.column.")
        if columns.query is None:
            reading = reading.model_copy(update={"column": options.column or columns.passage})
        return columns, reading

    def _made_pairs(self, pieces: Iterable[Piece]) -> Iterator[Record]:
        for piece in pieces:
            if piece.dropped:
                yield Record((), dropped=piece.dropped)
            for passage in passages_in(piece.text, self.passage_words):
                queries = tuple(queries_for(passage))
                yield TextPair(queries, passage).record() if queries else Record((passage,), dropped="too_short")

    def _pairs(self, file: SourceFile, options: ReadOptions, columns: Columns) -> Iterator[Record]:
        wanted = [*columns.texts, columns.score] if columns.score else columns.texts
        for row in read_rows(file, options, self.corpus.reporter, None, wanted):
            try:
                yield from self._records_of(row, columns)
            except Unusable as error:
                if not options.skip_damaged:
                    raise refusal(file, row, str(error)) from None
                yield Record((), dropped="damaged")

    def _records_of(self, row: Row, columns: Columns) -> Iterator[Record]:
        query = text_of(row, str(columns.query)).strip()[:MAX_TEXT_CHARACTERS]
        passages = _texts_in(row, columns.passage)
        negatives = [text for column in columns.negatives if _has(row, column) for text in _texts_in(row, column)]
        score = _score_in(row, columns.score) if columns.score else math.nan
        if len(negatives) > _MOST_NEGATIVES:
            self.corpus.reporter.notice(f"Some queries have over {_MOST_NEGATIVES} negatives. The others are not read.")
        if not (query and passages):
            yield Record((), dropped="empty")
        elif columns.score and math.isnan(score):
            yield Record((query, *passages), dropped="unlabelled")
        else:
            for passage in passages:
                yield TextPair((query,), passage, tuple(negatives[:_MOST_NEGATIVES]), score).record()


def shown_records(corpus: Corpus) -> Iterator[dict[str, Any] | str]:
    """Yields each pair for `lmkiln records`, or why it is dropped."""
    for record in PairRecords(corpus, None, passage_words(_SHOWN_ROW_LENGTH)):
        if record.dropped:
            yield record.dropped
            continue
        queries, passage, negatives, score = TextPair.of(record)
        shown = {"queries": list(queries), "passage": passage, "negatives": list(negatives)}
        yield shown if math.isnan(score) else {**shown, "score": score}


def scores_in_only_one(first: SourceFile, second: SourceFile) -> InputError:
    return InputError(
        f"Only one of {first.name} and {second.name} has a score for each pair, and the two kinds need other losses.\n"
        "Train on one kind, and then on the other with that run as --base."
    )


def _has(row: Row, column: str) -> bool:
    return bool(matching(column, row.fields))


def _value(row: Row, column: str) -> Any:
    return row.fields[matching(column, row.fields)[0]] if _has(row, column) else None


def _texts_in(row: Row, column: str) -> list[str]:
    """Returns the texts in a field, which may be a list. An item of that may be an object with a title and a text."""
    value = _value(row, column)
    if not isinstance(value, list | dict):
        texts = [text_of(row, column)]
    else:
        texts = [_text_of_item(row, column, item) for item in (value if isinstance(value, list) else [value])]
    return [text.strip()[:MAX_TEXT_CHARACTERS] for text in texts if text.strip()]


def _text_of_item(row: Row, column: str, item: Any) -> str:
    parts = [item.get("title"), item["text"]] if isinstance(item, dict) and "text" in item else [item]
    return " ".join(text_of(row._replace(fields={column: part}), column) for part in parts)


def _score_in(row: Row, column: str) -> float:
    """Returns a row's score, with NaN for a missing one."""
    value = _value(row, column)
    if value is None or not str(value).strip():
        return math.nan
    number = number_in(value)
    if number is None or abs(number) > _LARGEST_SCORE:
        raise Unusable(f"{column!r} holds {str(value)[:40]}, but a score is a number below {_LARGEST_SCORE:g}")
    return number
