"""Optional filters over whole records. A record of any size is judged in bounded memory."""

import hashlib
import json
import re
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.data.reading import Piece
from lmkiln.data.reading.types import PIECE_CHARACTERS
from lmkiln.data.tokenizers.tokenizer import TextTokenizer

Pieces = Iterator[tuple[int, Piece]]

# MinHash over runs of three words. Records that share a part s of their runs share a band with a chance of
# 1 - (1 - s**9)**14: almost always at 90%, six times in seven at 80%, and once in forty at 50%.
_BANDS = 14
_BAND_SIZE = 9
_MIXERS = np.array(
    [
        int.from_bytes(hashlib.blake2b(bytes([index]), digest_size=8).digest()) | 1
        for index in range(_BANDS * _BAND_SIZE)
    ],
    np.uint64,
)
_WORD = re.compile(r"[\u2e80-\ua4cf]|[^\W\u2e80-\ua4cf]+")  # Chinese and Japanese go by the character.


class _Record:
    """Gathers what the filters need to know of one record, piece by piece."""

    def __init__(self, options: CleanOptions, tokenizer: TextTokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self.characters = 0
        self.tokens = 0
        self._digest = hashlib.blake2b(digest_size=8)
        self._smallest: np.ndarray | None = None  # The MinHash signature.

    def add(self, text: str) -> None:
        self.characters += len(text)
        self._digest.update(text.encode())
        if self._options.max_tokens_per_character:
            self.tokens += len(self._tokenizer.encode([text])[0]) // self._tokenizer.dtype.itemsize
        if self._options.duplicates == "near":
            words = np.array([zlib.crc32(word.encode()) for word in _WORD.findall(text.lower())], np.uint64)
            runs = words[:-2] * _MIXERS[0] + words[1:-1] * _MIXERS[1] + words[2:] * _MIXERS[2]
            runs ^= runs >> np.uint64(31)
            for start in range(0, len(runs), 4096):
                smallest = (runs[start : start + 4096, None] * _MIXERS).min(axis=0)
                self._smallest = smallest if self._smallest is None else np.minimum(self._smallest, smallest)

    def exact_key(self) -> int:
        """Returns a hash of the whole text."""
        return int.from_bytes(self._digest.digest(), signed=True)

    def band_keys(self) -> list[int]:
        """Returns a hash of each band of the signature. A near duplicate shares at least one."""
        if self._smallest is None:
            return []
        return list((self._smallest * _MIXERS).reshape(_BANDS, -1).sum(axis=1).view(np.int64).tolist())


class Cleaner:
    """Decides which records the --clean options drop, and remembers those that it has kept."""

    def __init__(self, options: CleanOptions, tokenizer: TextTokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._filters = bool(options.model_dump(exclude_defaults=True))
        self._new_keys: list[int] = []
        self._seen: sqlite3.Connection | None = None
        if options.duplicates != "keep":
            self._seen = sqlite3.connect("")  # An unnamed database spills to a file that deletes itself.
            self._seen.execute("CREATE TABLE seen (key INTEGER PRIMARY KEY)")

    def remember(self, keys: list[int]) -> None:
        """Adds the keys of records that were kept, so that their duplicates are dropped."""
        if self._seen:
            self._seen.executemany("INSERT OR IGNORE INTO seen VALUES (?)", ((key,) for key in keys))

    def take_new_keys(self) -> np.ndarray:
        """Returns the keys since the last call, which must be remembered again to continue from here."""
        keys = np.array(self._new_keys, "<i8")
        self._new_keys = []
        return keys

    def mark(self, pieces: Pieces, in_kept_record: bool) -> Pieces:
        """Yields the same pieces, with a reason on those of each record that is to be dropped.

        `in_kept_record` says that the first pieces continue a record which was already kept.
        """
        if not self._filters:
            yield from pieces
            return
        for file, piece in pieces:
            if in_kept_record or piece.dropped:
                in_kept_record = not piece.last
                yield file, piece
                continue
            if piece.last:
                yield file, piece._replace(dropped=self.judge(piece.text))
                continue
            record = _Record(self._options, self._tokenizer)
            record.add(piece.text)
            with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
                print(json.dumps(piece), file=spool)
                while not piece.last:
                    piece = next(pieces)[1]
                    record.add(piece.text)
                    print(json.dumps(piece), file=spool)
                verdict = piece.dropped or self._verdict(record)
                spool.seek(0)
                yield from ((file, Piece(*json.loads(line))._replace(dropped=verdict)) for line in spool)

    def judge(self, text: str) -> str | None:
        """Returns why a whole record is to be dropped, or None."""
        if not self._filters:
            return None
        record = _Record(self._options, self._tokenizer)
        for start in range(0, len(text), PIECE_CHARACTERS):
            record.add(text[start : start + PIECE_CHARACTERS])
        return self._verdict(record)

    def _verdict(self, record: _Record) -> str | None:
        """Returns why a record is to be dropped. If it is not, its keys are remembered."""
        options = self._options
        if options.min_length and record.characters < options.min_length:
            return "too_short"
        if options.max_length and record.characters > options.max_length:
            return "too_long"
        if (most := options.max_tokens_per_character) and record.tokens > most * record.characters:
            return "compresses_badly"
        if self._seen is None:
            return None
        exact = [record.exact_key()]
        bands = record.band_keys()
        for reason, keys in (("duplicate", exact), ("near_duplicate", bands)):
            query = f"SELECT 1 FROM seen WHERE key IN ({','.join('?' * len(keys))}) LIMIT 1"
            if self._seen.execute(query, keys).fetchone():
                return reason
        self.remember(exact + bands)
        self._new_keys += exact + bands
        return None
