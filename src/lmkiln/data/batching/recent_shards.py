"""Makes each shard of a stream once, however many threads or ranks ask for it."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future

from lmkiln.data.preparing.shards import Place, Shard, Sharder

_SHARDS_KEPT = 3  # Ranks are never further apart than the shard in use and the next.


class RecentShards:
    """Keeps the last few shards, and the reading that gave the newest, so that the next needs no seek."""

    def __init__(self, sharder: Sharder) -> None:
        self._sharder = sharder
        self._lock = threading.Lock()
        self._shards: dict[str, Future[Shard | None]] = {}
        self._readings: dict[str, Iterator[Shard]] = {}

    def after(self, place: Place) -> Shard | None:
        """Returns the shard that follows this place, or None at the end. A failure goes to all who were waiting."""
        key = place.model_dump_json()
        with self._lock:
            is_new = key not in self._shards
            future = self._shards.setdefault(key, Future())
            if len(self._shards) > _SHARDS_KEPT:
                del self._shards[next(iter(self._shards))]
        if is_new:
            try:
                future.set_result(self._make(place, key))
            except BaseException as error:
                self._shards.pop(key, None)  # A server may be back by the next time.
                future.set_exception(error)
        return future.result()

    def _make(self, place: Place, key: str) -> Shard | None:
        reading = self._readings.pop(key, None) or self._sharder.shards(place)
        shard = next(reading, None)
        if shard:
            self._readings = {shard.after.model_dump_json(): reading}
        return shard
