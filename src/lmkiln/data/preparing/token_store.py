"""A corpus's shards in the cache, read back as one long sequence of ids."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.cache.checksums import Checksums
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.preparing.cleaner import Cleaner
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.open_files import OpenFiles
from lmkiln.data.preparing.ragged import Ragged, ranges
from lmkiln.data.preparing.shards import Place, Sharder
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json, staged, write_json

_SMALL_GAP_BYTES = 4096  # An estimate: reading through one page costs about as much as another call.


class StoredTokens:
    """Reads spans of files as one array.

    It uses plain file calls: a memory map would make resident memory grow with the data.
    """

    def __init__(self, spans: Sequence[tuple[Path, int, int]], dtype: np.dtype) -> None:
        """Each span is a file, a first token and a count."""
        spans = [(path, first, count) for path, first, count in spans if count]
        self._paths = [path for path, _, _ in spans]
        self._dtype = dtype
        self._files = OpenFiles(self._paths)
        self._firsts = np.array([first for _, first, _ in spans], np.int64)
        self._bounds = np.cumsum([0, *(count for _, _, count in spans)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(len(self))
        return self._read(np.array([start]), np.array([stop])) if start < stop else np.empty(0, self._dtype)

    def slices(self, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
        """Returns many slices at once. They are read in the files' order, and neighbours are read together."""
        if not len(starts):
            return Ragged(self[:0], starts, lengths)
        order = np.argsort(starts)
        firsts = starts[order]
        stops = np.maximum.accumulate(firsts + lengths[order])
        is_apart = firsts[1:] - stops[:-1] > _SMALL_GAP_BYTES // self._dtype.itemsize
        opens_a_read = np.append(True, is_apart)
        ends_a_read = np.append(is_apart, True)
        read_starts = firsts[opens_a_read]
        read_stops = stops[ends_a_read]
        unread_before = (read_starts - np.append(0, read_stops[:-1])).cumsum()
        places = np.empty_like(starts)
        places[order] = firsts - unread_before[opens_a_read.cumsum() - 1]
        return Ragged(self._read(read_starts, read_stops), places, lengths)

    def _read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns these rising ranges, end to end. One that crosses into another span is read in pieces."""
        bounds = self._bounds
        itemsize = self._dtype.itemsize
        first_spans = np.searchsorted(bounds, starts, "right") - 1
        pieces = np.searchsorted(bounds, stops, "left") - first_spans
        spans = ranges(first_spans, pieces)
        starts = np.maximum(np.repeat(starts, pieces), bounds[spans])
        stops = np.minimum(np.repeat(stops, pieces), bounds[spans + 1])
        offsets = (self._firsts[spans] + starts - bounds[spans]) * itemsize
        sizes = (stops - starts) * itemsize
        content = self._files.read(spans, offsets, sizes)
        if len(content) != sizes.sum():
            raise LmkilnError(
                f"A file in {self._paths[0].parent} has been cut short since it was prepared. "
                "Repeat the command, and the data will be prepared again."
            )
        return np.frombuffer(content, self._dtype)


Tokens = np.ndarray | StoredTokens


def slices_of(tokens: Tokens, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    """Returns many slices of the ids, whether those are in memory or on disk."""
    return Ragged(tokens, starts, lengths) if isinstance(tokens, np.ndarray) else tokens.slices(starts, lengths)


@dataclass(frozen=True)
class Store:
    """Opens a cache entry of token shards."""

    folder: Path
    shards: list[dict[str, int]]
    ledger: Ledger
    dtype: np.dtype

    @property
    def digest(self) -> str:
        return name_for(self.shards)

    def kept(self, source: int | None = None) -> StoredTokens:
        """Returns the ids to train on, of one source or of all."""
        chosen = (shard for shard in self.shards if source in (None, shard["source"]))
        return StoredTokens([(self._file(shard), 0, shard["kept"]) for shard in chosen], self.dtype)

    def held_out(self) -> StoredTokens:
        spans = [(self._file(shard), shard["kept"], shard["held_out"]) for shard in self.shards]
        return StoredTokens(spans, self.dtype)

    def _file(self, shard: dict[str, int]) -> Path:
        return self.folder / f"{shard['number']:06}.bin"


def stored(sharder: Sharder, expected_size: int | None, reporter: Reporter) -> Store:
    """Returns the corpus's shards from the cache, where they are put first if need be."""

    def make(folder: Path) -> Manifest:
        reporter.phase("tokenizing")
        return _write_shards(sharder, folder, expected_size, reporter)

    clean = sharder.clean.model_dump(exclude_defaults=True)
    key = [sharder.corpus.name, sharder.tokenizer.name, clean, asdict(sharder.hold_out), sharder.reopen]
    about = f"{sharder.corpus.about}, vocabulary of {sharder.tokenizer.size:,}"
    folder, manifest = cached("tokens", key, about, make, reporter, _shard_checksums)
    return Store(folder, manifest["shards"], Ledger(**manifest["ledger"]), sharder.tokenizer.dtype)


def _shard_checksums(manifest: Manifest) -> Checksums:
    return {(f"{shard['number']:06}.bin",): shard["crc"] for shard in manifest["shards"]}


def _write_shards(sharder: Sharder, folder: Path, expected_size: int | None, reporter: Reporter) -> Manifest:
    """Writes the shards that are still missing, and returns the manifest.

    A shard's file holds its kept ids, its held-out ids and its keys. Its JSON, written after, finishes it.
    """
    cleaner = Cleaner(sharder.clean, sharder.tokenizer)
    place = Place()
    shards: list[dict[str, int]] = []
    while record := _finished_shard(folder / f"{len(shards):06}"):
        shard = record["shard"]
        keys_start = (shard["kept"] + shard["held_out"]) * sharder.tokenizer.dtype.itemsize
        cleaner.remember(np.fromfile(folder / f"{len(shards):06}.bin", "<i8", offset=keys_start).tolist())
        place = Place(**record["after"])
        shards.append(shard)
        reporter.progress()
    if shards:
        reporter.notice(f"Continuing an earlier preparation after shard {len(shards)}.")
    for made in sharder.shards(place, cleaner):
        stem = folder / f"{len(shards):06}"
        place = made.after
        content = made.tokens.tobytes() + made.held_out.tobytes() + made.keys.tobytes()
        with staged(stem.with_suffix(".bin")) as staging:
            staging.write_bytes(content)
        counts = {"kept": len(made.tokens), "held_out": len(made.held_out), "bytes": len(content)}
        shards.append({"number": len(shards), "source": made.source, **counts, "crc": zlib.crc32(content)})
        write_json(stem.with_suffix(".json"), {"shard": shards[-1], "after": place.model_dump()})
        if expected_size:
            reporter.progress(min(1, (place.ledger.bytes.read or place.ledger.read) / expected_size))
    return {"shards": shards, "ledger": place.ledger.model_dump()}


def _finished_shard(stem: Path) -> Any:
    """Returns a shard's JSON if the shard is finished and whole, and otherwise None."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = read_json(stem.with_suffix(".json"))
        if zlib.crc32(stem.with_suffix(".bin").read_bytes()) == record["shard"]["crc"]:
            return record
    return None
