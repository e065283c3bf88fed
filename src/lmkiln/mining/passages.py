"""Sentences and short runs of them, in a database on disk, numbered in the order of the text."""

import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from lmkiln.config.commands import MineOptions
from lmkiln.config.languages import base_language
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.reading.corpus import Corpus
from lmkiln.util.files import staged

_MOST_PUNCTUATION = 0.1  # As in MUSS (Martin et al. 2022).
_SHARED_WORDS = 8  # A sentence that shares a run of this many with a test set is left out too.
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_FILE = "passages.sqlite"


class Passage(NamedTuple):
    text: str
    document: int
    first: int  # Its sentences' numbers in the whole corpus.
    last: int


class Passages:
    """Reads passages by number from a cache entry."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.name = folder.name
        self.counts = manifest["counts"]
        self.documents = manifest["documents"]
        self._database = sqlite3.connect(f"{(folder / _FILE).absolute().as_uri()}?immutable=1", uri=True)

    def __len__(self) -> int:
        return int(self.counts.get("kept", 0))

    def __getitem__(self, number: int) -> Passage:
        return Passage(*self._database.execute("SELECT * FROM passages WHERE rowid = ?", (number + 1,)).fetchone())

    def close(self) -> None:
        self._database.close()


def _fingerprints(text: str) -> set[int]:
    """Returns a hash of each run of words, by which text from a test set is recognised."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    starts = range(max(1, len(words) - _SHARED_WORDS + 1))
    return {hash(tuple(words[start : start + _SHARED_WORDS])) for start in starts} if words else set()


def _sentences(text: str, language: str) -> Iterator[list[str]]:
    """Yields each paragraph's sentences."""
    import sentencex

    for paragraph in _PARAGRAPH_BREAK.split(text):
        yield [each.strip() for each in sentencex.segment(language, " ".join(paragraph.split())) if each.strip()]


def split(corpus: Corpus, excluded: Corpus | None, options: MineOptions) -> Passages:
    """Returns the corpus's passages from the cache, where they are put first if need be."""

    def make(folder: Path) -> Manifest:
        corpus.reporter.phase("splitting into sentences")
        with staged(folder / _FILE) as staging, closing(sqlite3.connect(staging)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("CREATE TABLE passages (text UNIQUE, document, first, last)")
            manifest = _fill(database, corpus, _forbidden(excluded, language), options, language)
            database.commit()
        return manifest

    language = base_language(options.language or "en")
    key = [corpus.name, excluded and excluded.name, language, options.sentences, options.min_length, options.max_length]
    return Passages(*cached("passages", key, corpus.about, make, corpus.reporter))


def _forbidden(excluded: Corpus | None, language: str) -> set[int]:
    """Returns the fingerprints of every line and sentence of the test sets."""
    if excluded is None:
        return set()
    lines = (line for _, piece in excluded.pieces() for line in piece.text.split("\n"))
    texts = (text for line in lines for sentences in _sentences(line, language) for text in (line, *sentences))
    return {mark for text in texts for mark in _fingerprints(text)}


def _fill(
    database: sqlite3.Connection, corpus: Corpus, forbidden: set[int], options: MineOptions, language: str
) -> Manifest:
    """Inserts the passages that pass the filters, and returns the counts."""
    counts = Counter[str]()
    document = 0
    number = 0
    for _, piece in corpus.pieces():
        corpus.reporter.progress()
        if piece.dropped:
            continue
        for sentences in _sentences(piece.text, language):
            is_excluded = [bool(forbidden) and not forbidden.isdisjoint(_fingerprints(each)) for each in sentences]
            for first, last in _runs(sentences, options):
                text = " ".join(sentences[first : last + 1])
                reason = "excluded" if any(is_excluded[first : last + 1]) else _fault(text, options)
                row = text, document, number + first, number + last
                if not reason and not database.execute("INSERT OR IGNORE INTO passages VALUES (?,?,?,?)", row).rowcount:
                    reason = "duplicate"
                counts[reason or "kept"] += 1
            number += len(sentences)
        if piece.last:
            document += 1
    return {"counts": counts, "documents": document}


def _runs(sentences: Sequence[str], options: MineOptions) -> Iterable[tuple[int, int]]:
    """Yields the first and last index of each sentence, and of each run of sentences that is short enough."""
    for first in range(len(sentences)):
        length = -1  # A space goes before each sentence but the first.
        for last in range(first, min(len(sentences), first + options.sentences)):
            length += 1 + len(sentences[last])
            if last > first and length > options.max_length:
                break
            yield first, last


def _fault(text: str, options: MineOptions) -> str | None:
    """Returns why a passage is left out, or None."""
    if len(text) < options.min_length:
        return "too_short"
    if len(text) > options.max_length:
        return "too_long"
    punctuation = sum(unicodedata.category(character)[0] == "P" for character in text)
    return "punctuation" if punctuation > _MOST_PUNCTUATION * len(text) else None
