"""A corpus's shards in the cache, read back as one long sequence of ids."""

import itertools
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.cache import Manifest, cached
from lmkiln.data.cleaning import Cleaner
from lmkiln.data.ledger import Ledger
from lmkiln.data.sharding import Place, Recipe
from lmkiln.events import Reporter
from lmkiln.files import name_for, read_json, staged, write_json


class StoredTokens:
    """Reads with plain file calls: a memory map would make resident memory grow with the data."""

    def __init__(self, spans: Sequence[tuple[Path, int, int]], dtype: np.dtype) -> None:
        self._spans, self._dtype = spans, dtype  # Each span is a file, a first token and a count.
        self._starts = [0, *itertools.accumulate(count for _, _, count in spans)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(len(self))
        content = b""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            path, first, _ = self._spans[index]
            count = min(stop, self._starts[index + 1]) - start
            with path.open("rb", buffering=0) as file:
                file.seek((first + start - self._starts[index]) * self._dtype.itemsize)
                content += file.read(count * self._dtype.itemsize)
            start += count
        return np.frombuffer(content, self._dtype)


@dataclass(frozen=True)
class Store:
    folder: Path
    shards: list[dict[str, int]]
    ledger: Ledger
    dtype: np.dtype

    @property
    def digest(self) -> str:
        return name_for(self.shards)

    def kept(self, source: int | None = None) -> StoredTokens:
        chosen = (shard for shard in self.shards if source in (None, shard["source"]))
        return StoredTokens([(self._file(shard), 0, shard["kept"]) for shard in chosen], self.dtype)

    def held_out(self) -> StoredTokens:
        spans = [(self._file(shard), shard["kept"], shard["held_out"]) for shard in self.shards]
        return StoredTokens(spans, self.dtype)

    def _file(self, shard: dict[str, int]) -> Path:
        return self.folder / f"{shard['number']:06}.bin"


def stored(recipe: Recipe, expected_size: int | None, reporter: Reporter) -> Store:
    def make(folder: Path) -> Manifest:
        reporter.phase("tokenizing")
        return _write_shards(recipe, folder, expected_size, reporter)

    clean = recipe.clean.model_dump(exclude_defaults=True)
    key = [recipe.corpus.name, recipe.tokenizer.name, clean, asdict(recipe.hold_out), recipe.reopen]
    about = f"{recipe.corpus.about}, vocabulary of {recipe.tokenizer.size:,}"
    folder, manifest = cached("tokens", key, about, make, reporter)
    return Store(folder, manifest["shards"], Ledger(**manifest["ledger"]), recipe.tokenizer.dtype)


def _write_shards(recipe: Recipe, folder: Path, expected_size: int | None, reporter: Reporter) -> Manifest:
    """A shard's file holds its kept ids, its held-out ids and its keys. Its JSON, written after, finishes it."""
    cleaner, place = Cleaner(recipe.clean, recipe.tokenizer), Place()
    shards: list[dict[str, int]] = []
    while record := _finished_shard(folder / f"{len(shards):06}"):
        shard = record["shard"]
        keys_start = (shard["kept"] + shard["held_out"]) * recipe.tokenizer.dtype.itemsize
        cleaner.remember(np.fromfile(folder / f"{len(shards):06}.bin", "<i8", offset=keys_start).tolist())
        place = Place(**record["after"])
        shards.append(shard)
        reporter.progress()
    if shards:
        reporter.notice(f"Continuing an earlier preparation after shard {len(shards)}.")
    for made in recipe.shards(place, cleaner):
        stem, place = folder / f"{len(shards):06}", made.after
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
    with suppress(OSError, ValueError):
        record = read_json(stem.with_suffix(".json"))
        if stem.with_suffix(".bin").stat().st_size == record["shard"]["bytes"]:
            return record
    return None
