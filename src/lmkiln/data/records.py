"""Corpora read as whole examples, and one quick pass over those before they are tokenized."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from lmkiln.config.limits import MAX_CLASSES, MAX_TEXT_CHARACTERS
from lmkiln.data.cache import Manifest
from lmkiln.data.corpus import Corpus
from lmkiln.data.reading import Record, read_labelled
from lmkiln.data.reading.conversations import read_conversations
from lmkiln.data.reading.labelled import place_of_label
from lmkiln.data.survey import Survey
from lmkiln.data.verifying import verified
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.files import name_for, write_json

_SAMPLE_CHARACTERS = 8_000_000
_MOST_COMPARED = 100_000


class Records(Protocol):
    @property
    def corpora(self) -> Sequence[Corpus]: ...

    @property
    def name(self) -> str:
        """A hash of the content and of how it is read."""

    def __iter__(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class PlainRecords:
    """Each record of a text or table, with no label."""

    corpus: Corpus

    @property
    def corpora(self) -> Sequence[Corpus]:
        return [self.corpus]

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


@dataclass(frozen=True)
class LabelledRecords:
    corpus: Corpus
    label: str | None
    labelled: bool = True
    trained_on: Sequence[str] = ()

    @property
    def corpora(self) -> Sequence[Corpus]:
        return [self.corpus]

    @property
    def name(self) -> str:
        return name_for("labelled", self.corpus.name, self.label, list(self.trained_on))

    def columns(self) -> tuple[tuple[str, ...], str | None]:
        return self._open(0)[0]

    def place_of(self, label: str) -> str:
        """The file and line of the first row with this label, for an error message."""
        corpus = self.corpus
        for number, file in enumerate(corpus.files):
            (_, column), _ = self._open(number)
            if column and (place := place_of_label(file, corpus.options, corpus.reporter, column, label)):
                return place
        return corpus.about

    def _open(self, number: int) -> tuple[tuple[tuple[str, ...], str | None], Iterator[Record]]:
        corpus = self.corpus
        arguments = corpus.files[number], corpus.options, corpus.reporter, self.label
        return read_labelled(*arguments, labelled=self.labelled, trained_on=self.trained_on)

    def __iter__(self) -> Iterator[Record]:
        return islice(self._all(), self.corpus.options.limit)

    def _all(self) -> Iterator[Record]:
        expected = self.trained_on
        for number, file in enumerate(self.corpus.files):
            (texts, _), records = self._open(number)
            if len(texts) != len(expected := expected or texts):
                kinds = {1: "single texts", 2: "pairs of texts"}
                raise InputError(
                    f"{file.name} holds {kinds[len(texts)]} ({', '.join(texts)}), but {kinds[len(expected)]} are "
                    f"needed, like {', '.join(expected)}. Name the columns with --data.column."
                )
            for record in records:
                texts = tuple(text[:MAX_TEXT_CHARACTERS] for text in record.texts)
                yield Record(texts, record.label, file.source, record.dropped)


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


@dataclass(frozen=True)
class RecordSurvey(Survey):
    records: int
    group_sizes: list[int]  # In records.
    labels: dict[str, int]  # How often each is seen, up to MAX_CLASSES and one more.


def survey_records(
    records: Records, valid: Records | None, reporter: Reporter, temperature: float = 1.0
) -> RecordSurvey:
    """In the sample, each group has its share of the text to the power of 1 / temperature."""

    def make(folder: Path) -> Manifest:
        reporter.phase("reading")
        unseen = {_identity(record) for record in islice(valid or (), _MOST_COMPARED) if not record.dropped}
        compared, labels, samplers = len(unseen), Counter[str](), defaultdict[int, _Sampler](_Sampler)
        count = size = 0
        for number, record in enumerate(records):
            if number % 10_000 == 0:
                reporter.progress()
            if record.dropped:
                continue
            count, size = count + 1, size + sum(map(len, record.texts))
            unseen.discard(_identity(record))
            samplers[record.group].add(record.texts, _SAMPLE_CHARACTERS // len(samplers))
            if record.label is not None and (len(labels) <= MAX_CLASSES or record.label in labels):
                labels[record.label] += 1
        write_json(folder / "sample.json", _mixed(list(samplers.values()), temperature))
        overlap = 1 - len(unseen) / compared if compared else 0.0
        sizes = [samplers[group].seen for group in range(max(samplers, default=0) + 1)]
        return {"size": size, "overlap": overlap, "records": count, "group_sizes": sizes, "labels": labels}

    about = records.corpora[0].about
    folder, found = verified("survey", [records.name, valid and valid.name, temperature], about, make, reporter)
    facts = (found[name] for name in ("size", "overlap", "records", "group_sizes", "labels"))
    return RecordSurvey(folder, about, f"{records.name} {temperature}", *facts)


def _identity(record: Record) -> int:
    """A pair's further references don't make it another pair."""
    return hash(record.texts if record.label else record.texts[:2])


class _Sampler:
    """Keeps every nth record, doubling n whenever it holds too much."""

    def __init__(self) -> None:
        self.kept: list[tuple[str, ...]] = []
        self.stride, self.seen, self.size = 1, 0, 0

    def add(self, texts: tuple[str, ...], room: int) -> None:
        if self.seen % self.stride == 0:
            self.kept.append(texts)
            self.size += sum(map(len, texts)) + 20
        self.seen += 1
        if self.size > room:
            self.kept, self.stride, self.size = self.kept[::2], self.stride * 2, self.size // 2


def _mixed(samplers: Sequence[_Sampler], temperature: float) -> list[str]:
    """A small group's records are repeated to make up its share."""
    weights = [(sampler.size * sampler.stride) ** (1 / temperature) for sampler in samplers]
    total, sample = sum(sampler.size for sampler in samplers), list[str]()
    for sampler, weight in zip(samplers, weights, strict=True):
        count = max(1, round(len(sampler.kept) * total * weight / sum(weights) / sampler.size))
        sample += (text for number in range(count) for text in sampler.kept[number * len(sampler.kept) // count])
    return sample
