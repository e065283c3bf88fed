"""Tokenized examples in the cache: shards of ids, each with an index that is read from disk as needed."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.data.cache import Manifest
from lmkiln.data.chat_format import ChatFormat
from lmkiln.data.cleaning import Cleaner
from lmkiln.data.cutting import portions
from lmkiln.data.labels import Labels
from lmkiln.data.ledger import Ledger
from lmkiln.data.ragged import Ragged
from lmkiln.data.reading import Record
from lmkiln.data.reading.conversations import as_messages
from lmkiln.data.reading.tables import Unusable
from lmkiln.data.records import LabelledRecords, Records
from lmkiln.data.store import StoredTokens, Tokens, slices_of
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.verifying import PROGRESS_FILE, Checksums, crc_of, looks_whole, verified
from lmkiln.events import Reporter
from lmkiln.files import name_for, read_json, staged, write_json

# An example's ids begin at `start`: those of its first text, then those of its second.
ENTRY = np.dtype([("start", "<i8"), ("first", "<i4"), ("second", "<i4"), ("label", "<f8"), ("group", "<i4")])
_SHARD_BYTES = 4_000_000
_ENCODED_AT_ONCE = 2000
_IN_MEMORY_BYTES = 32_000_000
_ENTRIES_AT_ONCE = 2048  # Each may be read with a gap's worth of its neighbours.


class Examples:
    def __init__(self, index: StoredTokens, ids: Tokens, in_memory: bool = True) -> None:
        self._index = index[:] if in_memory else index
        self._ids = ids

    def __len__(self) -> int:
        return len(self._index)

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        if isinstance(self._index, np.ndarray):
            return np.take(self._index, numbers)
        order, entries = np.argsort(numbers), np.empty(len(numbers), ENTRY)
        for first in range(0, len(order), _ENTRIES_AT_ONCE):
            part = order[first : first + _ENTRIES_AT_ONCE]
            entries.put(part, self._index.slices(numbers[part], np.ones_like(part)).flat())
        return entries

    def sides(self, entries: np.ndarray) -> tuple[Ragged, Ragged]:
        """The ids of the first texts, and of the second."""
        first = entries["first"].astype(np.int64)
        both = slices_of(self._ids, entries["start"], first + entries["second"])
        return both.head(first), both.tail(first)

    def texts(self, entries: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
        first, second = self.sides(entries)
        return zip(first.tolist(), second.tolist(), strict=True)


class ExampleStore:
    def __init__(self, folder: Path, manifest: Manifest, dtype: np.dtype) -> None:
        self._folder, self._shards = folder, manifest["shards"]
        self.ledger = Ledger(**manifest["ledger"])
        self.lengths: dict[tuple[int, int], int] = {}  # How many kept examples have each pair of lengths.
        for key, count in manifest["lengths"].items():
            first, second = map(int, key.split())
            self.lengths[first, second] = count
        self.digest = name_for(self._shards)
        ids = StoredTokens([(folder / f"{n:06}.bin", 0, shard["ids"]) for n, shard in enumerate(self._shards)], dtype)
        self._ids: Tokens = ids[:] if len(ids) * dtype.itemsize <= _IN_MEMORY_BYTES else ids

    def written(self, entries: np.ndarray) -> list[list[str] | None]:
        """Each source and its targets as they were read. They are kept only for pairs that are for validation."""
        starts = list(map(str, entries["start"].tolist()))
        found: dict[str, list[str]] = {}
        for file in sorted(self._folder.glob("*.texts")):
            texts = read_json(file)
            found |= {start: texts[start] for start in starts if start in texts}
        return list(map(found.get, starts))

    def examples(self, group: int | None = None, *, held_out: bool = False) -> Examples:
        spans = []
        for number, shard in enumerate(self._shards):
            first = 0
            for part_held_out, part_group, count in shard["parts"]:
                if part_held_out == held_out and group in (None, part_group):
                    spans.append((self._folder / f"{number:06}.index", first, count))
                first += count
        entries = sum(count for shard in self._shards for _, _, count in shard["parts"])
        return Examples(StoredTokens(spans, ENTRY), self._ids, entries * ENTRY.itemsize <= _IN_MEMORY_BYTES)


@dataclass(frozen=True)
class PairLimits:
    """What is done with an encoder-decoder's examples that don't fit. A text with no target is cut into several."""

    longest: int
    translates: tuple[bool, ...]  # For each group.
    drops: bool = True  # Validation keeps everything.

    def verdict(self, group: int, source: int, target: int) -> str | None:
        """A summary's source may lose its end, but a translation would then no longer match."""
        if not (self.drops and target):
            return None
        if target > self.longest or (self.translates[group] and source > self.longest):
            return "too_long"
        return "unequal" if self.translates[group] and max(source, target) > 4 * min(source, target) + 10 else None


@dataclass(frozen=True)
class Replies:
    """For conversations, whose second text is not ids, but where each reply starts and ends in the first."""

    format: ChatFormat
    longest: int

    def encode(self, record: Record, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | str:
        """Or the reason to drop it. One id more than a row uses is kept, which marks it as truncated."""
        try:
            ids, spans = self.format.encode(as_messages(record), self.longest + 2)
        except Unusable:
            return "refused_by_template"
        ids, limit = ids[: spans[-1][1]], min(self.longest + 2, np.iinfo(dtype).max)
        bounds = [min(bound, limit) for span in spans if span[0] <= self.longest for bound in span]
        return (np.array(ids[:limit], dtype), np.array(bounds, dtype)) if bounds else "too_long"


@dataclass(frozen=True)
class ExampleRecipe:
    records: Records
    tokenizer: TextTokenizer
    clean: CleanOptions
    held_out_share: float = 0.0
    labels: Labels | None = None
    limits: PairLimits | None = None
    replies: Replies | None = None

    def stored(self, reporter: Reporter) -> ExampleStore:
        def make(folder: Path) -> Manifest:
            reporter.phase("tokenizing")
            return _Writer(self, folder, reporter).write()

        clean = self.clean.model_dump(exclude_defaults=True)
        key: list[Any] = [
            self.records.name,
            self.tokenizer.name,
            clean,
            self.held_out_share,
            self.labels and self.labels.classes,
        ]
        key.append(self.limits and astuple(self.limits))
        key += [self.replies.format.name, self.replies.longest] if self.replies else []
        about = f"{self.records.corpora[0].about}, vocabulary of {self.tokenizer.size:,}"
        folder, manifest = verified("examples", key, about, make, reporter, _shard_checksums)
        return ExampleStore(folder, manifest, self.tokenizer.dtype)


def _shard_checksums(manifest: Manifest) -> Checksums:
    return {(f"{n:06}.bin", f"{n:06}.index"): shard["crc"] for n, shard in enumerate(manifest["shards"])}


class _Writer:
    def __init__(self, recipe: ExampleRecipe, folder: Path, reporter: Reporter) -> None:
        self.recipe, self.folder, self.reporter = recipe, folder, reporter
        self.shards: list[dict[str, Any]] = []
        self.ledger, self.lengths = Ledger(), Counter[str]()
        self.judge: Callable[[str], str | None] = Cleaner(recipe.clean, recipe.tokenizer).judge
        self.ids = bytearray()
        self.texts: dict[int, tuple[str, ...]] = {}
        self.parts: dict[tuple[bool, int], list[tuple[int, int, int, float, int]]] = defaultdict(list)

    def write(self) -> Manifest:
        self._find_finished_shards()
        self.stored_ids: int = sum(shard["ids"] for shard in self.shards)
        records = map(self._cleaned, self.recipe.records)
        for _ in islice(records, self.ledger.read):  # The cleaner has to see these again, but not the tokenizer.
            self.reporter.progress()
        for first in records:
            # A shard ends only after a whole batch, however many portions its long records need.
            batch = chain([first], islice(records, _ENCODED_AT_ONCE - 1))
            for portion in portions(batch, _ENCODED_AT_ONCE, lambda record: sum(map(len, record.texts))):
                self._add(portion)
                self.reporter.progress()
            if len(self.ids) >= _SHARD_BYTES:
                self._finish_shard()
        if self.parts:
            self._finish_shard()
        return self._state()

    def _state(self) -> Manifest:
        return {"shards": self.shards, "ledger": self.ledger.model_dump(), "lengths": self.lengths}

    def _find_finished_shards(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            state = read_json(self.folder / PROGRESS_FILE)
            if not self._are_whole(state):
                self.reporter.notice("An earlier, unfinished preparation was damaged, so it is being made again.")
                return
            self.shards, self.ledger, self.lengths = (
                state["shards"],
                Ledger(**state["ledger"]),
                Counter(state["lengths"]),
            )
            self.reporter.notice(f"Continuing an earlier preparation after shard {len(self.shards)}.")

    def _are_whole(self, state: Manifest) -> bool:
        return all(map(looks_whole, self.folder.glob("*.texts"))) and all(
            crc_of([self.folder / name for name in names], self.reporter) == crc
            for names, crc in _shard_checksums(state).items()
        )

    def _cleaned(self, record: Record) -> Record:
        return record if record.dropped else record._replace(dropped=self.judge("\n".join(record.texts)))

    def _encoded(self, records: Sequence[Record]) -> Iterator[tuple[np.ndarray, np.ndarray] | str]:
        """Each record's two arrays, or the reason to drop it."""
        recipe, limits, dtype = self.recipe, self.recipe.limits, self.recipe.tokenizer.dtype
        if recipe.replies:
            yield from (record.dropped or recipe.replies.encode(record, dtype) for record in records)
            return
        usable = [record.texts for record in records if not record.dropped]
        firsts = iter(recipe.tokenizer.encode([texts[0] for texts in usable]))
        seconds = iter(recipe.tokenizer.encode([texts[1] for texts in usable if texts[1:]], target=bool(limits)))
        for record in records:
            sides = (
                [] if record.dropped else [next(side) for side, _ in zip((firsts, seconds), record.texts, strict=False)]
            )
            first, second = (np.frombuffer(side, dtype) for side in [*sides, b"", b""][:2])
            reason = record.dropped or (None if all(sides) else "empty")
            yield reason or (limits and limits.verdict(record.group, len(first), len(second))) or (first, second)

    def _add(self, records: Sequence[Record]) -> None:
        recipe, ledger, limits = self.recipe, self.ledger, self.recipe.limits
        for record, encoded in zip(records, self._encoded(records), strict=True):
            content = "".join(record.texts if recipe.replies else record.texts[:2]).encode()
            ledger.read += 1
            ledger.bytes.read += len(content)
            if isinstance(encoded, str):
                ledger.drop(encoded, 1)
                ledger.bytes.drop(encoded, len(content))
                continue
            first, second = encoded
            pieces = (
                np.array_split(first, math.ceil(len(first) / limits.longest)) if limits and not len(second) else [first]
            )
            # By the text, so that a record's repeats never land on both sides.
            keys = [content] if len(pieces) == 1 else [piece.tobytes() for piece in pieces]
            held_out = [zlib.crc32(key) < recipe.held_out_share * 2**32 for key in keys]
            for piece, is_held_out in zip(pieces, held_out, strict=True):
                self._store(record, piece, second, is_held_out)
            for tally, amount in ((ledger, 1), (ledger.bytes, len(content))):
                tally.held_out += amount * all(held_out)
                tally.kept += amount * (not all(held_out))

    def _store(self, record: Record, first: np.ndarray, second: np.ndarray, held_out: bool) -> None:
        recipe, ledger, start = self.recipe, self.ledger, self.stored_ids + len(self.ids) // first.itemsize
        label = recipe.labels.value(record.label or "", self._place_of) if recipe.labels else 0.0
        self.parts[held_out, record.group].append((start, len(first), len(second), label, record.group))
        self.ids += first.tobytes() + second.tobytes()
        if recipe.limits and len(second) and (held_out or not recipe.limits.drops):
            self.texts[start] = record.texts
        if not held_out:
            second = second[:0] if recipe.replies else second
            ledger.kept_tokens += len(first) + len(second)
            self.lengths[f"{len(first)} {len(second)}"] += 1
            if (unknown := recipe.tokenizer.unknown_id) is not None:
                ledger.unknown_tokens += int(np.count_nonzero(first == unknown) + np.count_nonzero(second == unknown))

    def _place_of(self, label: str) -> str:
        records = self.recipe.records
        return records.place_of(label) if isinstance(records, LabelledRecords) else records.corpora[0].about

    def _finish_shard(self) -> None:
        index = b"".join(np.array(entries, ENTRY).tobytes() for entries in self.parts.values())
        for suffix, content in ((".bin", bytes(self.ids)), (".index", index)):
            with staged(self.folder / f"{len(self.shards):06}{suffix}") as staging:
                staging.write_bytes(content)
        if self.texts:
            write_json(self.folder / f"{len(self.shards):06}.texts", self.texts)
        self.shards.append(
            {
                "ids": len(self.ids) // self.recipe.tokenizer.dtype.itemsize,
                "parts": [[*part, len(entries)] for part, entries in self.parts.items()],
                "crc": zlib.crc32(index, zlib.crc32(self.ids)),
            }
        )
        write_json(self.folder / PROGRESS_FILE, self._state())
        self.stored_ids += self.shards[-1]["ids"]
        self.ids, self.parts, self.texts = bytearray(), defaultdict(list), {}
