"""Turns records into examples, and writes them to the cache a shard at a time."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.data.cache.checksums import Checksums, crc_of, looks_whole
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import PROGRESS_FILE, Manifest
from lmkiln.data.preparing.cleaner import Cleaner
from lmkiln.data.preparing.example_store import ENTRY, Examples, ExampleStore
from lmkiln.data.preparing.layouts import Example, Layout, Packed
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.records import Records
from lmkiln.data.reading import Record
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json, staged, write_json

# These two decide where shards end, and so are part of what a resumed run checks.
_SHARD_BYTES = 4_000_000
_ENCODED_AT_ONCE = 2000


@dataclass(frozen=True)
class Encoding:
    """Says how a task's records become stored examples."""

    examples: Callable[[Sequence[Record]], Iterable[list[Example] | str]]  # Or for a record, why it is dropped.
    layout: Layout
    key: list[Any] = field(default_factory=lambda: [None, None])  # All else that the examples depend on.
    content_texts: int | None = 2  # How many of a record's texts are its content. Any others are further references.
    # Which records' texts are stored too, so that outputs are scored on the text as written.
    keeps_texts: Literal["all", "held out"] | None = None
    piece_length: int | None = None  # If a long record is cut into pieces, each is held out by itself.
    is_never_held_out: Callable[[Record], bool] = lambda record: False
    # It sees what was kept for training, and may give another encoding, with which the records are stored again.
    revised: Callable[[Examples], "Encoding | None"] = lambda kept: None
    name_left_out: Callable[[], None] = lambda: None  # It is called once `examples` has had every record.


def stored_examples(
    records: Records,
    tokenizer: TextTokenizer,
    clean: CleanOptions,
    held_out_share: float,
    encoding: Encoding,
    reporter: Reporter,
) -> ExampleStore:
    """Returns the records' examples from the cache, where they are put first if need be."""

    def make(folder: Path) -> Manifest:
        reporter.phase("tokenizing")
        cleaner = Cleaner(clean, tokenizer)
        return _Writer(folder, tokenizer, cleaner, held_out_share, encoding, reporter).write(records)

    key = [records.name, tokenizer.name, clean.model_dump(exclude_defaults=True), held_out_share, *encoding.key]
    about = f"{records.corpora[0].about}, vocabulary of {tokenizer.size:,}"
    folder, manifest = cached("examples", key, about, make, reporter, _shard_checksums)
    return ExampleStore(folder, manifest, tokenizer.dtype)


def _shard_checksums(manifest: Manifest) -> Checksums:
    return {(f"{n:06}.bin", f"{n:06}.index"): shard["crc"] for n, shard in enumerate(manifest["shards"])}


@dataclass
class _Writer:
    """Fills a cache entry with examples, continuing after any shards that an earlier attempt finished."""

    folder: Path
    tokenizer: TextTokenizer
    cleaner: Cleaner
    held_out_share: float
    encoding: Encoding
    reporter: Reporter

    def __post_init__(self) -> None:
        self.shards: list[dict[str, Any]] = []
        self.ledger = Ledger()
        self.lengths = Counter[str]()
        self._find_finished_shards()
        self._begin_shard()

    def _begin_shard(self) -> None:
        self.stored_ids: int = sum(shard["ids"] for shard in self.shards)
        self.ids = bytearray()
        self.texts: dict[int, tuple[str, ...]] = {}
        # The index entries, by whether they are held out and by their group.
        self.parts: dict[tuple[bool, int], list[tuple[int, int, int, float, int]]] = defaultdict(list)

    def write(self, records: Records) -> Manifest:
        """Writes all the shards, and returns the entry's manifest."""
        cleaned = map(self._cleaned, records)
        for _ in islice(cleaned, self.ledger.read):  # The cleaner has to see these again, but not the tokenizer.
            self.reporter.progress()
        for first in cleaned:
            # A shard ends only after a whole batch, however many portions its long records need.
            batch = chain([first], islice(cleaned, _ENCODED_AT_ONCE - 1))
            for portion in portions(batch, _ENCODED_AT_ONCE, lambda record: sum(map(len, record.texts))):
                for record, examples in zip(portion, self._encoded(portion), strict=True):
                    self._add(record, examples)
                self.reporter.progress()
            if len(self.ids) >= _SHARD_BYTES:
                self._finish_shard()
        if self.parts:
            self._finish_shard()
        self.encoding.name_left_out()
        return self._state()

    def _state(self) -> Manifest:
        return {"shards": self.shards, "ledger": self.ledger.model_dump(), "lengths": self.lengths}

    def _find_finished_shards(self) -> None:
        """Takes up an earlier attempt's progress, if its files are whole."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            state = read_json(self.folder / PROGRESS_FILE)
            if not self._are_whole(state):
                self.reporter.notice("An earlier, unfinished preparation was damaged, so it is being made again.")
                return
            ledger = Ledger(**state["ledger"])
            self.lengths = Counter(state["lengths"])
            self.shards = state["shards"]
            self.ledger = ledger
            self.reporter.notice(f"Continuing an earlier preparation after shard {len(self.shards)}.")

    def _are_whole(self, state: Manifest) -> bool:
        return all(map(looks_whole, self.folder.glob("*.texts"))) and all(
            crc_of([self.folder / name for name in names], self.reporter) == crc
            for names, crc in _shard_checksums(state).items()
        )

    def _cleaned(self, record: Record) -> Record:
        return record if record.dropped else record._replace(dropped=self.cleaner.judge("\n".join(record.texts)))

    def _encoded(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """Yields for each record its examples, or why it is dropped."""
        usable = iter(self.encoding.examples([record for record in records if not record.dropped]))
        return (record.dropped or next(usable) or "no_examples" for record in records)

    def _add(self, record: Record, examples: list[Example] | str) -> None:
        """Counts a record in the ledger, and stores its examples as kept or held out."""
        ledger = self.ledger
        content = "".join(record.texts[: self.encoding.content_texts]).encode()
        ledger.read += 1
        ledger.bytes.read += len(content)
        if isinstance(examples, str):
            ledger.drop(examples, 1)
            ledger.bytes.drop(examples, len(content))
            return
        is_in_pieces = self.encoding.piece_length is not None and len(examples) > 1
        is_all_held_out = True
        for example in examples:
            packed = self.encoding.layout.pack(example, self.tokenizer.dtype)
            # This goes by the text, so that a record's repeats never land on both sides.
            is_held_out = zlib.crc32(packed[0].tobytes() if is_in_pieces else content) < self.held_out_share * 2**32
            is_held_out = is_held_out and not self.encoding.is_never_held_out(record)
            is_all_held_out &= is_held_out
            self._store(record, packed, is_held_out)
        if is_all_held_out:
            ledger.held_out += 1
            ledger.bytes.held_out += len(content)
        else:
            ledger.kept += 1
            ledger.bytes.kept += len(content)

    def _store(self, record: Record, packed: Packed, is_held_out: bool) -> None:
        """Appends one example to the current shard."""
        first, second, label = packed
        start = self.stored_ids + len(self.ids) // first.itemsize
        self.ids += first.tobytes() + second.tobytes()
        if isinstance(label, np.ndarray):
            self.ids += label.tobytes()
            label = len(label)
        self.parts[is_held_out, record.group].append((start, len(first), len(second), label, record.group))
        keeps_texts = self.encoding.keeps_texts
        if (len(second) or record.label) and (keeps_texts == "all" or (keeps_texts and is_held_out)):
            self.texts[start] = record.texts
        if is_held_out:
            return
        if not self.encoding.layout.second_is_text:
            second = second[:0]
        self.ledger.kept_tokens += len(first) + len(second)
        self.lengths[f"{len(first)} {len(second)}"] += 1
        if (unknown := self.tokenizer.unknown_id) is not None:
            self.ledger.unknown_tokens += int(np.count_nonzero(first == unknown) + np.count_nonzero(second == unknown))

    def _finish_shard(self) -> None:
        stem = f"{len(self.shards):06}"
        index = b"".join(np.array(entries, ENTRY).tobytes() for entries in self.parts.values())
        for suffix, content in ((".bin", bytes(self.ids)), (".index", index)):
            with staged(self.folder / f"{stem}{suffix}") as staging:
                staging.write_bytes(content)
        if self.texts:
            write_json(self.folder / f"{stem}.texts", self.texts)
        self.shards.append(
            {
                "ids": len(self.ids) // self.tokenizer.dtype.itemsize,
                "parts": [[*part, len(entries)] for part, entries in self.parts.items()],
                "crc": zlib.crc32(index, zlib.crc32(self.ids)),
            }
        )
        write_json(self.folder / PROGRESS_FILE, self._state())
        self._begin_shard()


def encoded_texts(
    records: Sequence[Record], tokenizer: TextTokenizer, second_is_target: bool = False
) -> Iterator[Example | None]:
    """Tokenizes each record's one or two texts, all at once. Yields None for a record with an empty text."""
    firsts = tokenizer.encode([record.texts[0] for record in records])
    seconds = iter(tokenizer.encode([record.texts[1] for record in records if record.texts[1:]], second_is_target))
    for record, first in zip(records, firsts, strict=True):
        second = next(seconds) if record.texts[1:] else b""
        if first and (second or not record.texts[1:]):
            yield {
                "input_ids": np.frombuffer(first, tokenizer.dtype),
                "second_ids": np.frombuffer(second, tokenizer.dtype),
            }
        else:
            yield None
