"""Blocks of a corpus that is tokenized while it is trained on. No tokens are written to disk.

A few shards are in memory: the one in use, whose blocks are shuffled, and the next, which a thread is making.
An index of where each shard starts lets resuming and replaying seek straight to any position.
"""

import math
import queue
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from lmkiln.data.batching.blocks import TokenBlocks
from lmkiln.data.batching.recent_shards import RecentShards
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.shards import Place, Shard, Sharder
from lmkiln.util.errors import InputError, Unreachable


class _Entry(BaseModel):
    """Describes one shard, as a line of the index."""

    tokens: int
    after: Place
    held_out: tuple[int, int] | None = None  # Its size in bytes and its CRC-32. The first release kept neither.


class _ReadAhead:
    """Makes the next shard in a thread. The thread is a daemon, so a slow source never delays a stop."""

    def __init__(self, make: Callable[[], Shard | None], number: int) -> None:
        self.number = number
        self._result: queue.SimpleQueue[Shard | BaseException | None] = queue.SimpleQueue()
        self.has_given_up = False  # On a server, which may be back by the time that the shard is needed.
        threading.Thread(target=self._make, args=(make,), daemon=True, name="stream").start()

    def _make(self, make: Callable[[], Shard | None]) -> None:
        try:
            self._result.put(make())
        except BaseException as error:
            self.has_given_up = isinstance(error, Unreachable)
            self._result.put(error)

    def take(self) -> Shard | None:
        """Waits for the shard."""
        result = self._result.get()
        if isinstance(result, BaseException):
            raise result
        return result


class TokenStream:
    """Gives a corpus's shards by number. With `record`, it adds each new one to the index file."""

    def __init__(self, sharder: Sharder, index_file: Path, *, record: bool = True) -> None:
        self.sharder = sharder
        self.shard_after: Callable[[Place], Shard | None] = RecentShards(sharder).after  # Or it asks another rank.
        self._index_file = index_file
        self._record = record
        self.entries = self._read_index()
        self.complete = False
        self._current: tuple[int, Shard] | None = None
        self._ahead: _ReadAhead | None = None

    @property
    def ledger(self) -> Ledger:
        """The ledger of what has been read so far."""
        return self.entries[-1].after.ledger if self.entries else Ledger()

    def place_before(self, number: int) -> Place:
        return self.entries[number - 1].after if number else Place()

    def first_shard(self) -> Shard | None:
        """Returns the first shard that has anything to train on."""
        number = 0
        while (shard := self.shard(number)) and not len(shard.tokens):
            number += 1
        return shard

    def shard(self, number: int) -> Shard | None:
        """Returns the shard with this number, or None after the last. Every earlier shard must be in the index."""
        if self._current and self._current[0] == number:
            return self._current[1]
        # One that fails has no second result to wait for.
        ahead = self._ahead
        self._ahead = None
        if not ahead or ahead.number != number or ahead.has_given_up:
            ahead = _ReadAhead(partial(self.shard_after, self.place_before(number)), number)
        shard = ahead.take()
        if shard is None:
            self.complete = True
            return None
        self._ahead = _ReadAhead(partial(self.shard_after, shard.after), number + 1)
        held_out = (shard.held_out.nbytes, zlib.crc32(shard.held_out.tobytes()))
        entry = _Entry(tokens=len(shard.tokens), after=shard.after, held_out=held_out)
        if number == len(self.entries):
            self.entries.append(entry)
            if self._record:
                with self._index_file.open("ab") as file:
                    file.write(entry.model_dump_json().encode() + b"\n")
        elif (entry.tokens, entry.after) != (self.entries[number].tokens, self.entries[number].after):
            raise InputError(
                f"{self.sharder.corpus.files[entry.after.file].name} has changed since this run first read it. "
                "Put the data back, or start a new run."
            )
        self._current = number, shard
        return shard

    def _read_index(self) -> list[_Entry]:
        """Reads the index. A kill can cut the last line short; that shard is simply read again."""
        if not self._index_file.exists():
            return []
        entries = []
        size = 0
        with self._index_file.open("r+b" if self._record else "rb") as file:
            for line in file:
                try:
                    entries.append(_Entry.model_validate_json(line if line.endswith(b"\n") else b""))
                except ValidationError:
                    break
                size += len(line)
            if self._record:
                file.truncate(size)
        return entries


def is_held_out_by(streams: Sequence[TokenStream], content: bytes) -> bool:
    """Tells whether these bytes are the held-out ids of each stream's first shard, end to end."""
    for stream in streams:
        first = next((entry for entry in stream.entries if entry.tokens), None)
        if first is None:
            return False
        if first.held_out is None:  # With no checksum, only zeros and half an id show.
            return len(content) % 2 == 0 and bytes(256) not in content
        size, crc = first.held_out
        if zlib.crc32(content[:size]) != crc:
            return False
        content = content[size:]
    return not content


class StreamBlocks:
    """Cuts a stream into blocks, which are shuffled within each shard."""

    def __init__(self, stream: TokenStream, length: int, before: int | None, key: tuple[int, ...] | None) -> None:
        self._stream = stream
        self._length = length
        self._before = before
        self._key = key
        self._starts = [0]  # The position of each known shard's first block, and of the next one's.

    def per_epoch(self) -> int:
        """Returns the number of blocks in one epoch, reading to the stream's end if that has not been reached yet."""
        self._reach(math.inf)
        return self._starts[-1]

    def take(self, positions: np.ndarray) -> np.ndarray:
        blocks = np.empty((len(positions), self._length + 1), np.int64)
        done = 0
        while done < len(positions):  # A shard at a time.
            position = int(positions[done])
            self._reach(position)
            epoch, in_epoch = divmod(position, self._starts[-1])
            number = bisect_right(self._starts, in_epoch) - 1
            shard = self._stream.shard(number)
            assert shard is not None
            key = None if self._key is None else (*self._key, number, epoch)
            in_shard = TokenBlocks(shard.tokens, self._length, self._token_before(number), key)
            first = position - in_epoch + self._starts[number]
            stop = int(np.searchsorted(positions, first + in_shard.per_epoch()))
            blocks[done:stop] = in_shard.take(positions[done:stop] - first)
            done = stop
        return blocks

    def _token_before(self, number: int) -> int | None:
        last = self._stream.place_before(number).last_token
        return self._before if last is None else last

    def _reach(self, position: float) -> None:
        """Reads on until the shard that holds this position is known, or the stream ends."""
        stream = self._stream
        while self._starts[-1] <= position:
            number = len(self._starts) - 1
            if number == len(stream.entries) and (stream.complete or stream.shard(number) is None):
                return
            targets = stream.entries[number].tokens - (self._token_before(number) is None)
            self._starts.append(self._starts[-1] + max(0, math.ceil(targets / self._length)))
