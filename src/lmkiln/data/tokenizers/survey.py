"""One quick read before tokenizing: the amount of text, a sample of it, and its overlap with validation."""

import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.types import PIECE_CHARACTERS
from lmkiln.data.tokenizers.tokenizer import WORD
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json, write_json

# These sizes bound the survey's time and memory.
_PASSAGE = 2000  # Characters.
_SAMPLE_CHARACTERS = 16_000_000
_LEAST_SAMPLE_CHARACTERS = 4_000_000
_OVERLAP_CHARACTERS = 8_000_000  # How much of the validation data is looked for.
_STREAM_CHARACTERS = 16_000_000  # How much of a stream is surveyed.
_WINDOW = 32  # Token files overlap where they share a run of this many ids.


@dataclass(frozen=True)
class Survey:
    """Holds what the first read found. Its sample stays in the cache until it is asked for."""

    joins_records: ClassVar[bool] = True  # The sample's passages run across records.
    folder: Path
    about: str
    name: str  # Of the training text alone, so that other validation data leaves the tokenizer as it is.
    size: int  # Characters, or of token files tokens. For a long stream, an estimate.
    overlap: float  # The share of the validation data that is also in the training data.

    def sample(self, characters: int) -> list[str]:
        """Returns passages from all over the text, in a fixed random order."""
        # A conversation's turn can be far longer, and a trainer needs hundreds of bytes for each character of one.
        passages: list[str] = [text[:PIECE_CHARACTERS] for text in read_json(self.folder / "sample.json")]
        random.Random(0).shuffle(passages)
        sizes = list(itertools.accumulate(map(len, passages)))
        chosen = passages[: bisect_left(sizes, max(characters, _LEAST_SAMPLE_CHARACTERS)) + 1]
        return [part for passage in chosen for part in _without_huge_words(passage)]


def _without_huge_words(text: str) -> list[str]:
    """Cuts a record that has a huge word into passages. A trainer's time grows with the square of a word's length."""
    if len(text) <= _PASSAGE or max(map(len, WORD.findall(text))) <= _PASSAGE:
        return [text]
    return [text[start : start + _PASSAGE] for start in range(0, len(text), _PASSAGE)]


def survey(corpus: Corpus, valid: Corpus | None, stream: bool, reporter: Reporter) -> Survey:
    """Returns the corpus's survey from the cache, where it is put first if need be."""

    def make(folder: Path) -> Manifest:
        reporter.phase("reading")
        limit = _STREAM_CHARACTERS if stream else math.inf
        if corpus.holds_tokens:
            size, overlap = _survey_tokens(corpus, valid, limit, reporter)
        else:
            size, overlap, sample = _survey_text(corpus, valid, limit, reporter)
            write_json(folder / "sample.json", sample)
        if size >= limit:
            size = max(size, corpus.stored_bytes // (2 if corpus.holds_tokens else 1))
        return {"size": size, "overlap": 1.0 if valid and valid.name == corpus.name else overlap}

    key = [corpus.name, valid and valid.name, stream]
    folder, found = cached("survey", key, corpus.about, make, reporter)
    return Survey(folder, corpus.about, f"{corpus.name} {stream}", found["size"], found["overlap"])


class _Sampler:
    """Keeps every nth passage, doubling n whenever it holds too many."""

    def __init__(self) -> None:
        self.passages: list[str] = []
        self._stride = 1
        self._seen = 0
        self._pending = ""

    def add(self, text: str) -> None:
        text = self._pending + text
        whole = len(text) // _PASSAGE
        for index in range(-self._seen % self._stride, whole, self._stride):
            self.passages.append(text[index * _PASSAGE : (index + 1) * _PASSAGE])
        self._seen += whole
        self._pending = text[whole * _PASSAGE :]
        if len(self.passages) * _PASSAGE > _SAMPLE_CHARACTERS:
            self.passages = self.passages[::2]
            self._stride = self._stride * 2

    def finish(self) -> list[str]:
        return [*self.passages, self._pending]


def _survey_text(
    corpus: Corpus, valid: Corpus | None, limit: float, reporter: Reporter
) -> tuple[int, float, list[str]]:
    """Returns the number of characters, the share of the validation lines that are also here, and a sample."""
    unseen = _distinct_lines(valid) if valid and not valid.holds_tokens else set()
    total = sum(map(len, unseen))
    sampler = _Sampler()
    size = 0
    reported = 0
    for count, (file, piece) in enumerate(corpus.pieces()):
        size += len(piece.text)
        sampler.add(piece.text + "\n" if piece.last and not piece.text.endswith("\n") else piece.text)
        if unseen:
            unseen.difference_update(piece.text.split("\n"))
        if size - reported > 1_000_000 or count % 10_000 == 0:
            reporter.progress(file / len(corpus.files))
            reported = size
        if size >= limit:
            break
    return size, 1 - sum(map(len, unseen)) / total if total else 0.0, sampler.finish()


def _distinct_lines(valid: Corpus) -> set[str]:
    """Returns the distinct lines at the start of the validation data."""
    lines: set[str] = set()
    room = _OVERLAP_CHARACTERS
    for _, piece in valid.pieces():
        lines.update(filter(str.strip, piece.text.split("\n")))
        room -= len(piece.text) + 20
        if room < 0:
            break
    return lines


def _survey_tokens(corpus: Corpus, valid: Corpus | None, limit: float, reporter: Reporter) -> tuple[int, float]:
    """Returns the number of ids, and the share of the first validation chunk's windows that are also here."""
    unseen = np.empty(0, np.uint64)
    if valid and valid.holds_tokens:
        _, first_hashes = next(_window_hashes(valid), (0, unseen))
        unseen = np.unique(first_hashes)
    total = len(unseen)
    size = 0
    for count, hashes in _window_hashes(corpus, wanted=total > 0):
        size += count
        unseen = unseen[~np.isin(unseen, hashes)]
        reporter.progress()
        if size >= limit:
            break
    return size, 1 - len(unseen) / total if total else 0.0


def _window_hashes(corpus: Corpus, wanted: bool = True) -> Iterator[tuple[int, np.ndarray]]:
    """Yields for each chunk its length, and the hashes of a sample of its windows that doesn't depend on offset."""
    for _, _, ids in corpus.token_chunks():
        hashes = (ids if wanted else ids[:0]).astype(np.uint64)
        for doubling in range(_WINDOW.bit_length() - 1):
            span = 2**doubling
            hashes = hashes[:-span] * np.uint64(0x9E3779B97F4A7C15 + 2 * span) + hashes[span:]
        yield len(ids), hashes[hashes >> np.uint64(60) == 0]
