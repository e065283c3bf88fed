"""Reads files of any of the layouts as texts whose words have tags."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable, place_of, read_rows, refusal, text_of
from lmkiln.data.reading.table import Table, open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.data.reading.unused_fields import UnusedFields
from lmkiln.tasks.recognition import first_lines
from lmkiln.tasks.tag.columns import TAGS, TEXTS, WORDS, Form, as_list, find_layout
from lmkiln.tasks.tag.conll import CONLLU_COLUMNS, Columns
from lmkiln.tasks.tag.spans import from_label_studio, marked
from lmkiln.tasks.tag.tags import OUTSIDE
from lmkiln.tasks.tag.words import Words
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for

_LONGEST_SENTENCE = 10_000  # In words. A file with no blank lines is read in parts, so that memory stays bounded.


@dataclass(frozen=True)
class TaggedRecords(CorpusRecords):
    """Yields a record for each sentence or text. Its fields are `words`, their `tags`, and its `place` in a file."""

    label: str | None = None  # The tags' column, if the user named it.
    numbered: Sequence[str] = ()  # The names of tags that are given as numbers, unless a file has its own.
    trained_on: str | None = None  # The column that was named in training, which is preferred where present.

    @property
    def name(self) -> str:
        return name_for("tagged", self.corpus.name, self.label, list(self.numbered), self.trained_on)

    def __iter__(self) -> Iterator[Record]:
        files = (_FileReader(file, self).records() for file in self.corpus.files)
        return islice(chain.from_iterable(files), self.corpus.options.limit)


def shown_records(corpus: Corpus) -> Iterator[dict[str, list[str]] | str]:
    """Yields each record's words and tags for `lmkiln records`, or why it is dropped."""
    for record in TaggedRecords(corpus):
        if not record.fields:
            yield str(record.dropped)
            continue
        text, offsets = record.fields["words"]
        yield {"tokens": [text[start:end] for start, end in offsets], "tags": list(record.fields["tags"])}


def has_a_header(lines: Sequence[str]) -> bool:
    """Tells whether the first line names a column of words or of text, and another column."""
    first = next((line for line in lines if line.strip(BLANKS)), "")
    cells = first.split("\t") if "\t" in first else first.split()
    names = (*WORDS, *TEXTS), (*TAGS, "spans", "entities")
    return all(any(matching(name, cells) for name in usual) for usual in names)


def _open(file: SourceFile, corpus: Corpus) -> tuple[Table, Iterator[Row]]:
    """Returns a file's first rows, and all of them."""
    options = corpus.options
    lines = first_lines(file, options) if file.format in ("text", "tsv", "csv") else []
    if file.format != "text" and not options.column:
        # Lists are full of commas, so the delimiter is told by the header, which is found by a column's name.
        cells = re.split("[,;\t|]", lines[0]) if lines else []
        name = next((each for each in WORDS if matching(each, cells)), None)
        options = options.model_copy(update={"column": name})
    if not (file.format == "text" or file.holds_tokens or (file.format == "tsv" and not has_a_header(lines))):
        table, options = open_table(file, options, corpus.reporter, _flattened)
        return table, map(_flattened, read_rows(file, options, corpus.reporter))
    columns = Columns.of(lines)
    if not columns or lines[0].startswith('{"'):
        raise InputError(
            f"{file.name} has no tags. Give a word and its tag on each line, with a blank line after each sentence.\n"
            "If it is JSON Lines, CSV or Parquet, say which with --data.format."
        )
    sample = [row for number, line in enumerate(lines, 1) if (row := columns.row(line, number)) and row.fields]
    rows = columns.rows(file, options, corpus.reporter)
    if has_a_header(lines):
        header = sample.pop(0)
        columns = Columns(columns.has_tabs, tuple(header.fields.values()))
        sample = [row._replace(fields=dict(zip(columns.names, row.fields.values(), strict=True))) for row in sample]
        rows = (row for row in columns.rows(file, options, corpus.reporter) if row.line > header.line)
    return Table(file.name, sample), rows


def _flattened(row: Row) -> Row:
    return row._replace(fields=from_label_studio(row.fields))


def _names_in_parquet(file: SourceFile, column: str) -> list[str]:
    """Returns the names of a column's numbers, which the datasets library stores in the files that it writes."""
    if file.format != "parquet" or not isinstance(file.location, Path):
        return []
    from pyarrow import parquet

    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(parquet.read_schema(file.location).metadata[b"huggingface"])["info"]["features"][column]
        return list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    return []


class _FileReader:
    """Reads one file."""

    def __init__(self, file: SourceFile, asked: TaggedRecords) -> None:
        self._file = file
        self._options = asked.corpus.options
        self._reporter = asked.corpus.reporter
        table, self._rows = _open(file, asked.corpus)
        label = asked.label or next(iter(matching(asked.trained_on or "", table.names)), None)
        self._layout = find_layout(table, self._options.column, label)
        self._numbered = _names_in_parquet(file, self._layout.tags) or asked.numbered
        self._is_conllu = tuple(table.names) == CONLLU_COLUMNS
        self._told: set[str] = set()
        others = [name for name in table.names if name.isdecimal() or name.endswith(("tags", "pos"))]
        if not label and set(others) - {self._layout.words, self._layout.tags}:
            self._reporter.notice(f"The tags are read from column {self._layout.tags}. --data.label chooses another.")

    def records(self) -> Iterator[Record]:
        groups = self._sentences() if self._layout.form == Form.WORD else ([row] for row in self._rows)
        _, words, tags, sentence = self._layout
        # Many files have the same text both whole and as words.
        unused = UnusedFields([words, tags, sentence or "", *WORDS, *TEXTS], self._reporter)
        for rows in groups:
            unused.see(rows[0].fields)
            damaged = next((row for row in rows if row.damage), None)
            try:
                if damaged:
                    raise Unusable(damaged.damage)
                yield self._record(rows)
            except Unusable as error:
                if not self._options.skip_damaged:
                    raise refusal(self._file, damaged or rows[0], str(error)) from None
                yield Record((), dropped="damaged")

    def _sentences(self) -> Iterator[list[Row]]:
        """Groups rows that hold a word each. A sentence ends where its number changes, or else at an empty row."""
        rows: list[Row] = []
        current = None
        for row in self._rows:
            is_empty = not (row.fields or row.damage)
            if is_empty and self._layout.sentence:
                continue
            number = row.fields.get(self._layout.sentence or "")
            if number in (None, ""):  # Some tables give it only with a sentence's first word.
                number = current
            if rows and (is_empty or number != current or self._is_time_for_a_break(len(rows), row)):
                yield rows
                rows = []
            current = number
            if not is_empty:
                rows.append(row)
        if rows:
            yield rows

    def _is_time_for_a_break(self, words: int, row: Row) -> bool:
        """A sentence that is too long ends outside an entity if it can."""
        if words < _LONGEST_SENTENCE:
            return False
        return row.fields.get(self._layout.tags) == OUTSIDE or words >= 2 * _LONGEST_SENTENCE

    def _record(self, rows: list[Row]) -> Record:
        """Returns the record of a sentence's rows, or of one row that holds a whole text. Raises Unusable."""
        form, words_column, tags_column, _ = self._layout
        row = rows[0]
        if not row.fields:
            return Record((), dropped="empty")
        if form == Form.SPANS:
            return self._with_spans(row)
        if form == Form.WORD:
            words = [each.fields.get(words_column) or "" for each in rows]
            tags = [each.fields.get(tags_column) for each in rows]
        else:
            words = _items(row, words_column)
            tags = _items(row, tags_column)
        if not words and not tags:
            return Record((), dropped="empty")
        if all(tag in (None, "") or (self._is_conllu and tag == "_") for tag in tags):
            return Record((), dropped="unlabelled")
        if len(words) != len(tags):
            raise Unusable(f"there are {len(words):,} words, but {len(tags):,} tags")
        return self._tagged(row, Words.of_list(checked_words(words)), list(map(self._tag, tags)))

    def _with_spans(self, row: Row) -> Record:
        text = text_of(row, self._layout.words)
        if row.fields.get("answer") in ("reject", "ignore"):  # Prodigy's verdicts.
            return Record((), dropped="not_accepted")
        spans = as_list(row.fields.get(self._layout.tags)) or []
        if not isinstance(spans, list):
            raise Unusable(f"{self._layout.tags!r} holds {str(spans)[:40]}, which is not a list of spans")
        found = marked(text, spans)
        if not found.tags:
            return Record((), dropped="empty")
        if found.has_overlaps:
            self._tell(row, "spans overlap. A word has one tag, so here and elsewhere only the longest is kept.")
        if found.has_split_words:
            self._tell(
                row,
                "a span begins or ends inside a word, and `predict` finds only whole words. If many do, check that "
                "offsets count characters from 0, and that an end is the character after the span.",
            )
        return self._tagged(row, found.words, found.tags)

    def _tagged(self, row: Row, words: Words, tags: list[str]) -> Record:
        fields = {"words": words, "tags": tags, "place": place_of(self._file, row)}
        return Record((words.text,), group=self._file.source, fields=fields)

    def _tag(self, value: Any) -> str:
        """Returns a tag's name."""
        if type(value) not in (str, int) or not str(value).strip():
            raise Unusable(f"a word has {str(value)[:40]!r} for its tag")
        tag = str(value).strip()
        is_number = isinstance(value, int) or (self._numbered and tag.isdecimal() and tag not in self._numbered)
        if not is_number:
            return tag
        if not self._numbered:
            raise unnamed_numbers(self._file.name)
        if len(tag) > 9 or not 0 <= int(tag) < len(self._numbered):
            raise Unusable(f"the tag {tag[:40]} has no name, as those are for 0 to {len(self._numbered) - 1}")
        return self._numbered[int(tag)]

    def _tell(self, row: Row, what: str) -> None:
        """Gives a notice for the first row of the file that calls for it."""
        if what not in self._told:
            self._told.add(what)
            self._reporter.notice(f"{place_of(self._file, row)}: {what}")


def unnamed_numbers(where: str) -> InputError:
    return InputError(
        f"{where} gives its tags as numbers, which don't say where an entity begins.\n"
        "Name them in order, from 0 on: --data.tags O,B-PER,I-PER"
    )


def _items(row: Row, column: str) -> list[Any]:
    """Returns the items of a list, or of a text that has spaces between them."""
    value = as_list(row.fields.get(column))
    return value if isinstance(value, list) else text_of(row, column).split()


def checked_words(words: Iterable[Any]) -> list[str]:
    """Returns the words as text. Raises Unusable."""
    texts = []
    for word in words:
        if type(word) not in (str, int, float):
            raise Unusable(f"{str(word)[:40]} is not a word")
        texts.append(str(word))
    text_of(Row({"words": "".join(texts)}, 0, ()), "words")  # It refuses what is not valid Unicode.
    return texts
