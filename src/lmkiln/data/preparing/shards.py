"""Turns a corpus into shards of token ids. The cache stores them; a stream trains on them as they come."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from lmkiln.config.options import CleanOptions
from lmkiln.data.preparing.cleaner import Cleaner
from lmkiln.data.preparing.hold_out import HoldOut
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.reading import Piece
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.errors import InputError

SHARD_BYTES = 8_000_000  # It decides where shards end, and so is part of what a resumed run checks.
_BATCH_BYTES = 500_000  # So much text is tokenized at once, between two reports of progress.


class Place(BaseModel):
    """Holds all that is needed to continue after a shard."""

    file: int = 0
    cursor: list[int] | None = None
    in_record: bool = False
    last_token: int | None = None
    ledger: Ledger = Ledger()


@dataclass
class Shard:
    """Holds the ids of a few megabytes of one source."""

    source: int
    tokens: np.ndarray  # In text, each document is followed by the end token.
    held_out: np.ndarray
    keys: np.ndarray  # Of the records seen, for finding duplicates.
    after: Place


@dataclass
class Sharder:
    """Holds all that decides a corpus's shards, and makes them."""

    corpus: Corpus
    tokenizer: TextTokenizer
    clean: CleanOptions
    hold_out: HoldOut
    reopen: bool = False  # After a document's end token, put what the tokenizer opens a text with.
    encode: Callable[[Sequence[str]], list[bytes]] | None = None  # Does the tokenizer's work, on several ranks.

    def shards(self, place: Place, cleaner: Cleaner | None = None) -> Iterator[Shard]:
        """Yields every shard after `place`. They are the same whichever place the reading starts from."""
        builder = _ShardBuilder(self, place, cleaner or Cleaner(self.clean, self.tokenizer))
        return builder.from_tokens() if self.corpus.holds_tokens else builder.from_text()


class _ShardBuilder:
    """Holds the state of one pass over a corpus, and the shard that it is filling."""

    def __init__(self, sharder: Sharder, place: Place, cleaner: Cleaner) -> None:
        self.sharder = sharder
        self.cleaner = cleaner
        self.place = place.model_copy(deep=True)
        self.corpus = sharder.corpus
        self.tokenizer = sharder.tokenizer
        self.ledger = self.place.ledger
        opening = self.tokenizer.single.opening if sharder.reopen else []
        self.end = np.array([self.tokenizer.end_id, *opening], self.tokenizer.dtype).tobytes()
        self.waiting: list[tuple[str, bool, bool]] = []  # Text, held out, ends a record.
        self.kept = bytearray()
        self.held = bytearray()
        self.size = 0  # The bytes of text in this shard.
        self.unreported = 0  # The bytes read since text was last tokenized.
        self.started = False  # Whether this shard has anything in it.

    def from_text(self) -> Iterator[Shard]:
        place = self.place
        pieces = self.corpus.pieces(place.file, place.cursor, self.ledger.read)
        for file, piece in self.cleaner.mark(pieces, place.in_record):
            if self._changes_source(file):
                yield self._finish()
            self._add(piece)
            place.file = file
            place.cursor = list(piece.cursor)
            place.in_record = not piece.last
            self.started = True
            if self.unreported >= _BATCH_BYTES:
                self._encode_waiting()
            if self.size >= SHARD_BYTES and not piece.dropped:
                yield self._finish()
        if self.started:
            yield self._finish()

    def _add(self, piece: Piece) -> None:
        """Counts a piece in the ledger, and queues its kept and held-out parts for the tokenizer."""
        ledger = self.ledger
        size = len(piece.text.encode())
        ledger.read += piece.last
        ledger.bytes.read += size
        self.unreported += size + 20
        if piece.dropped:
            ledger.drop(piece.dropped, piece.last)
            ledger.bytes.drop(piece.dropped, size)
            return
        whole = piece.last and not self.place.in_record
        parts = self.sharder.hold_out.split(piece.text, whole, ledger.bytes.kept, ledger.bytes.held_out)
        held_bytes = sum(len(text.encode()) for text, held in parts if held)
        ledger.bytes.held_out += held_bytes
        ledger.bytes.kept += size - held_bytes
        _, is_held_out = parts[0]
        if is_held_out:
            ledger.held_out += 1
        else:
            ledger.kept += piece.last
        self.waiting += [(*part, False) for part in parts[:-1]]
        self.waiting.append((*parts[-1], piece.last))
        self.size += size

    def _encode_waiting(self) -> None:
        encode = self.sharder.encode or self.tokenizer.encode
        encoded = encode([text for text, _, _ in self.waiting])
        for ids, (_, held, last) in zip(encoded, self.waiting, strict=True):
            destination = self.held if held else self.kept
            destination.extend(ids + self.end if last else ids)
        self.waiting = []
        self.unreported = 0
        self.corpus.reporter.progress()

    def from_tokens(self) -> Iterator[Shard]:
        place = self.place
        ledger = self.ledger
        hold_out = self.sharder.hold_out
        ledger.unit = "tokens"
        start = place.cursor[0] if place.cursor else 0
        for file, end, ids in self.corpus.token_chunks(place.file, start, ledger.read):
            if self._changes_source(file):
                yield self._finish()
            self._check_range(ids, file)
            held = 0 if hold_out.within and ledger.read else round(len(ids) * hold_out.share)
            stored = ids.astype(self.tokenizer.dtype)
            self.held += stored[:held].tobytes()
            self.kept += stored[held:].tobytes()
            ledger.read += len(ids)
            ledger.held_out += held
            ledger.kept += len(ids) - held
            place.file = file
            place.cursor = [end]
            self.started = True
            if len(self.kept) >= SHARD_BYTES:
                yield self._finish()
        if self.started:
            yield self._finish()

    def _check_range(self, ids: np.ndarray, file: int) -> None:
        outside = ids[(ids < 0) | (ids >= self.tokenizer.size)]
        if len(outside):
            raise InputError(
                f"{self.corpus.files[file].name} holds the token id {outside[0]}, but the tokenizer's "
                f"vocabulary has only {self.tokenizer.size} ids.\n"
                "Give the --tokenizer that wrote the file, or say how its ids are stored with --data.format."
            )

    def _changes_source(self, file: int) -> bool:
        """Tells whether this file belongs to another source than the shard so far."""
        return self.started and self.corpus.files[file].source != self.corpus.files[self.place.file].source

    def _finish(self) -> Shard:
        """Returns the finished shard, and starts the next."""
        self._encode_waiting()
        tokens = np.frombuffer(self.kept, self.tokenizer.dtype)
        held_out = np.frombuffer(self.held, self.tokenizer.dtype)
        self.ledger.kept_tokens += len(tokens)
        if self.tokenizer.unknown_id is not None:
            self.ledger.unknown_tokens += int((tokens == self.tokenizer.unknown_id).sum())
        if len(tokens):
            self.place.last_token = int(tokens[-1])
        self.kept = bytearray()
        self.held = bytearray()
        self.size = 0
        self.started = False
        source = self.corpus.files[self.place.file].source
        return Shard(source, tokens, held_out, self.cleaner.take_new_keys(), self.place.model_copy(deep=True))
