"""Corpora read as whole examples, and one quick pass over those before they are tokenized."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Protocol

from lmkiln.config.limits import MAX_CLASSES, MAX_TEXT_CHARACTERS
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.reading import Record, SourceFile
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.json_rows import json_rows
from lmkiln.data.reading.rows import read_rows, refusal
from lmkiln.data.tokenizers.survey import Survey
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, write_json

# These two bound the survey's memory.
_SAMPLE_CHARACTERS = 8_000_000
_MOST_COMPARED = 100_000
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Records(Protocol):
    """Gives the records of some corpora, as often as it is iterated."""

    @property
    def corpora(self) -> Sequence[Corpus]: ...

    @property
    def name(self) -> str:
        """A hash of the content and of how it is read."""

    def __iter__(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class CorpusRecords:
    """The base of the `Records` that come from one corpus."""

    corpus: Corpus

    @property
    def corpora(self) -> Sequence[Corpus]:
        return [self.corpus]


class PlainRecords(CorpusRecords):
    """Gives each record of a text or table, with no label."""

    @property
    def name(self) -> str:
        return name_for("plain", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        text = ""
        for file, piece in self.corpus.pieces():
            text = (text + piece.text)[:MAX_TEXT_CHARACTERS]
            if piece.last:
                yield Record((text,), None, self.corpus.files[file].source, piece.dropped)
                text = ""


class TableRecords(CorpusRecords):
    """Gives each row of a table or JSON object, with all of its fields. Its texts are all the strings in those."""

    @property
    def name(self) -> str:
        return name_for("rows", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        return islice(chain.from_iterable(map(self._read, self.corpus.files)), self.corpus.options.limit)

    def _read(self, file: SourceFile) -> Iterator[Record]:
        options = self.corpus.options
        if file.format == "text" or file.holds_tokens:
            raise InputError(
                f"{file.name} is not a table, and this task reads records with fields. "
                "Give JSON Lines, CSV, TSV or Parquet; if it is one of those, say which with --data.format."
            )
        # An object that wraps a list of records stays one record: the task may well take it apart itself.
        read = json_rows if file.format in ("json", "jsonl") else read_rows
        for row in read(file, options, self.corpus.reporter, None):
            texts = tuple(text[:MAX_TEXT_CHARACTERS] for text in _strings_in(row.fields))
            # JSON can spell half a surrogate pair, which no tokenizer accepts.
            damage = row.damage
            if not damage and any(map(_SURROGATE.search, texts)):
                damage = "a text is not valid Unicode"
            if damage and not options.skip_damaged:
                raise refusal(file, row, damage)
            if damage or not row.fields:
                yield Record((), dropped="damaged" if damage else "empty")
            else:
                yield Record(texts, group=file.source, fields=row.fields)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for each in children:
            yield from _strings_in(each)


@dataclass(frozen=True)
class RecordSurvey(Survey):
    """Adds the counts of records, groups and labels to a survey."""

    joins_records: ClassVar[bool] = False
    records: int
    group_sizes: list[int]  # In records.
    labels: dict[str, int]  # How often each is seen, up to MAX_CLASSES and one more.


def survey_records(
    records: Records, valid: Records | None, reporter: Reporter, temperature: float = 1.0
) -> RecordSurvey:
    """Returns the records' survey from the cache, where it is put first if need be.

    In the sample, each group has its share of the text to the power of 1 / temperature.
    """

    def make(folder: Path) -> Manifest:
        reporter.phase("reading")
        unseen = {_identity(record) for record in islice(valid or (), _MOST_COMPARED) if not record.dropped}
        compared = len(unseen)
        labels = Counter[str]()
        samplers = defaultdict[int, _Sampler](_Sampler)
        count = 0
        size = 0
        for number, record in enumerate(records):
            if number % 10_000 == 0:
                reporter.progress()
            if record.dropped:
                continue
            count = count + 1
            size = size + sum(map(len, record.texts))
            unseen.discard(_identity(record))
            samplers[record.group].add(record.texts, _SAMPLE_CHARACTERS // len(samplers))
            if record.label is not None and (len(labels) <= MAX_CLASSES or record.label in labels):
                labels[record.label] += 1
        write_json(folder / "sample.json", _mixed(list(samplers.values()), temperature))
        overlap = 1 - len(unseen) / compared if compared else 0.0
        sizes = [samplers[group].seen for group in range(max(samplers, default=0) + 1)]
        return {"size": size, "overlap": overlap, "records": count, "group_sizes": sizes, "labels": labels}

    about = records.corpora[0].about
    folder, found = cached("survey", [records.name, valid and valid.name, temperature], about, make, reporter)
    facts = (found[name] for name in ("size", "overlap", "records", "group_sizes", "labels"))
    return RecordSurvey(folder, about, f"{records.name} {temperature}", *facts)


def _identity(record: Record) -> int:
    """Returns a hash by which overlap is found. A pair's further references don't make it another pair."""
    return hash(record.texts if record.label else record.texts[:2])


class _Sampler:
    """Keeps every nth record, doubling n whenever it holds too much."""

    def __init__(self) -> None:
        self.kept: list[tuple[str, ...]] = []
        self.stride = 1
        self.seen = 0
        self.size = 0

    def add(self, texts: tuple[str, ...], room: int) -> None:
        if self.seen % self.stride == 0:
            self.kept.append(texts)
            self.size += sum(map(len, texts)) + 20
        self.seen += 1
        if self.size > room:
            self.kept = self.kept[::2]
            self.stride = self.stride * 2
            self.size = self.size // 2


def _mixed(samplers: Sequence[_Sampler], temperature: float) -> list[str]:
    """Returns one sample of all the groups' texts. A small group's records are repeated to make up its share."""
    weights = [(sampler.size * sampler.stride) ** (1 / temperature) for sampler in samplers]
    total = sum(sampler.size for sampler in samplers)
    sample = list[str]()
    for sampler, weight in zip(samplers, weights, strict=True):
        count = max(1, round(len(sampler.kept) * total * weight / sum(weights) / sampler.size))
        sample += (text for number in range(count) for text in sampler.kept[number * len(sampler.kept) // count])
    return sample
