"""Tokenized examples in the cache: shards of ids, each with an index that is read from disk as needed."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.preparing.layouts import ExampleList, LabelLists, Layout
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.preparing.token_store import StoredTokens, Tokens, slices_of
from lmkiln.util.files import name_for, read_json

# An example's ids begin at `start`: those of its first text, then those of its second.
ENTRY = np.dtype([("start", "<i8"), ("first", "<i4"), ("second", "<i4"), ("label", "<f8"), ("group", "<i4")])
Written = Callable[[np.ndarray], list[list[str] | None]]  # See `ExampleStore.written`.
_IN_MEMORY_BYTES = 32_000_000
_ENTRIES_AT_ONCE = 2048  # Each may be read with a gap's worth of its neighbours.


class Examples:
    """Reads a set of stored examples. An example's entry in the index says where its ids are."""

    def __init__(
        self,
        index: StoredTokens,
        ids: Tokens,
        in_memory: bool = True,
        written: Written = lambda entries: [None] * len(entries),
    ) -> None:
        self.written = written
        self._index = index[:] if in_memory else index
        self._ids = ids

    def __len__(self) -> int:
        return len(self._index)

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the index entries of the examples with these numbers."""
        if isinstance(self._index, np.ndarray):
            return np.take(self._index, numbers)
        order = np.argsort(numbers)
        entries = np.empty(len(numbers), ENTRY)
        for first in range(0, len(order), _ENTRIES_AT_ONCE):
            part = order[first : first + _ENTRIES_AT_ONCE]
            entries.put(part, self._index.slices(numbers[part], np.ones_like(part)).flat())
        return entries

    def sides(self, entries: np.ndarray) -> tuple[Ragged, Ragged]:
        """Returns the ids of the entries' first texts, and of their second."""
        first = entries["first"].astype(np.int64)
        both = slices_of(self._ids, entries["start"], first + entries["second"])
        return both.head(first), both.tail(first)

    def listed(self, entries: np.ndarray, layout: Layout, for_evaluation: bool = False) -> ExampleList:
        """Returns the entries' examples as a task sees them."""
        label_ids = self.label_ids(entries) if isinstance(layout, LabelLists) else None
        return ExampleList(layout, *self.sides(entries), entries, for_evaluation, label_ids)

    def label_ids(self, entries: np.ndarray) -> Ragged:
        """Returns the labels of entries that were stored as `LabelLists`."""
        starts = entries["start"] + entries["first"] + entries["second"]
        return slices_of(self._ids, starts, entries["label"].astype(np.int64))

    def texts(self, entries: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
        """Yields each entry's two texts, as lists of ids."""
        first, second = self.sides(entries)
        return zip(first.tolist(), second.tolist(), strict=True)


class ExampleStore:
    """Opens a cache entry of examples."""

    def __init__(self, folder: Path, manifest: Manifest, dtype: np.dtype) -> None:
        self._folder = folder
        self._shards = manifest["shards"]
        self.ledger = Ledger(**manifest["ledger"])
        self.lengths: dict[tuple[int, int], int] = {}  # How many kept examples have each pair of lengths.
        for key, count in manifest["lengths"].items():
            first, second = map(int, key.split())
            self.lengths[first, second] = count
        self.digest = name_for(self._shards)
        ids = StoredTokens([(folder / f"{n:06}.bin", 0, shard["ids"]) for n, shard in enumerate(self._shards)], dtype)
        self._ids: Tokens = ids[:] if len(ids) * dtype.itemsize <= _IN_MEMORY_BYTES else ids

    def written(self, entries: np.ndarray) -> list[list[str] | None]:
        """Returns each source and its targets as they were read.

        They are kept only for pairs and labelled texts that are for validation.
        """
        starts = list(map(str, entries["start"].tolist()))
        found: dict[str, list[str]] = {}
        for file in sorted(self._folder.glob("*.texts")):
            texts = read_json(file)
            found |= {start: texts[start] for start in starts if start in texts}
        return list(map(found.get, starts))

    def examples(self, group: int | None = None, *, held_out: bool = False) -> Examples:
        """Returns the kept or the held-out examples, of one group or of all."""
        spans = []
        for number, shard in enumerate(self._shards):
            first = 0
            for part_held_out, part_group, count in shard["parts"]:
                if part_held_out == held_out and group in (None, part_group):
                    spans.append((self._folder / f"{number:06}.index", first, count))
                first += count
        entries = sum(count for shard in self._shards for _, _, count in shard["parts"])
        return Examples(
            StoredTokens(spans, ENTRY), self._ids, entries * ENTRY.itemsize <= _IN_MEMORY_BYTES, self.written
        )
