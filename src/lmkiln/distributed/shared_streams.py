"""Divides the work on streamed data. Rank 0 alone reads it, all ranks tokenize a share, and all get each shard.

The shards are those that one process would make, so the order of the data doesn't depend on the ranks. They travel
through the process group's store, and not through collectives, since each rank reads ahead in a thread of its own.
"""

import itertools
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from lmkiln.data.batching.stream import TokenStream
from lmkiln.data.preparing.shards import Place, Shard
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.distributed.group import Group
from lmkiln.util.errors import InputError, LmkilnError, Stopped, Unreachable

_MOST_BYTES = 2**22  # In one value of the store, which refuses more than 8 MB.
_ERRORS = {error.__name__: error for error in (Unreachable, InputError, LmkilnError)}


def share_streams(streams: Sequence[TokenStream], tokenizer: TextTokenizer, group: Group) -> None:
    """Every rank calls this once it has joined the group. The threads end with the process."""
    if group.size == 1 or not streams:
        return
    connect = partial(_Mailbox, group)
    if group.is_leader:
        encoder = _SpreadEncoder(connect(), tokenizer, group.size)
        for stream in streams:
            stream.sharder.encode = encoder.encode
        _in_background(_serve_shards, connect, streams)
        return
    for number, stream in enumerate(streams):
        stream.shard_after = partial(_ask_for_shard, connect, number, tokenizer.dtype)
    _in_background(_tokenize_for_leader, connect(), tokenizer, group.rank)


class _Mailbox:
    """Sends and takes messages of a header and bytes. Waiting blocks a connection, so each thread needs its own."""

    def __init__(self, group: Group) -> None:
        self._store = group.store.clone()

    def next_number(self) -> int:
        return int(self._store.add("streams/count", 1))

    def send(self, name: str, header: Any, content: bytes = b"") -> None:
        whole = json.dumps(header).encode() + b"\n" + content
        starts = range(0, len(whole), _MOST_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"streams/{name}/{number}", whole[start : start + _MOST_BYTES])
        self._store.set(f"streams/{name}", str(len(starts)))

    def take(self, name: str) -> tuple[Any, bytes]:
        count = int(self._take(f"streams/{name}"))
        whole = b"".join(self._take(f"streams/{name}/{number}") for number in range(count))
        header, _, content = whole.partition(b"\n")
        return json.loads(header), content

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    def until_the_store_has_gone() -> None:
        with suppress(RuntimeError):  # The supervisors notice a rank that has ended.
            work(*arguments)

    threading.Thread(target=until_the_store_has_gone, daemon=True, name="stream").start()


def _ask_for_shard(connect: Callable[[], _Mailbox], stream: int, dtype: np.dtype, place: Place) -> Shard | None:
    mailbox = connect()
    number = mailbox.next_number()
    mailbox.send(f"request-{number}", [stream, place.model_dump()])
    header, content = mailbox.take(f"shard-{number}")
    if header is None:
        return None
    if "error" in header:
        if header["status"] > 128:
            raise Stopped(header["message"], header["status"] - 128)
        raise _ERRORS.get(header["error"], LmkilnError)(header["message"])
    tokens, held_out = np.split(np.frombuffer(content, dtype), [header["tokens"]])
    return Shard(header["source"], tokens, held_out, np.empty(0, np.uint64), Place(**header["after"]))


def _serve_shards(connect: Callable[[], _Mailbox], streams: Sequence[TokenStream]) -> None:
    """Each request gets a thread, so that one for a shard that is ready never waits behind one that is not."""
    mailbox = connect()
    for number in itertools.count(1):
        (stream, place), _ = mailbox.take(f"request-{number}")
        _in_background(_send_shard, connect(), f"shard-{number}", streams[stream], Place(**place))


def _send_shard(mailbox: _Mailbox, name: str, stream: TokenStream, place: Place) -> None:
    try:
        shard = stream.shard_after(place)
    except Exception as error:  # The other rank must not be left waiting, whatever it is.
        status = getattr(error, "status", LmkilnError.status)
        mailbox.send(name, {"error": type(error).__name__, "message": str(error), "status": status})
        return
    if shard is None:
        mailbox.send(name, None)
        return
    header = {"source": shard.source, "tokens": len(shard.tokens), "after": shard.after.model_dump()}
    mailbox.send(name, header, shard.tokens.tobytes() + shard.held_out.tobytes())


class _SpreadEncoder:
    """Tokenizes for rank 0, with a share of the texts on each rank."""

    def __init__(self, mailbox: _Mailbox, tokenizer: TextTokenizer, ranks: int) -> None:
        self._mailbox = mailbox
        self._tokenizer = tokenizer
        self._ranks = ranks
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        ranks = self._ranks
        with self._lock:
            number = next(self._numbers)
            # The shares rotate, since a batch may be only one or two long texts.
            places = {rank: slice((rank + number) % ranks, None, ranks) for rank in range(ranks)}
            for rank in range(1, ranks):
                self._mailbox.send(f"texts-{rank}-{number}", list(texts[places[rank]]))
            encoded = [b""] * len(texts)
            encoded[places[0]] = self._tokenizer.encode(texts[places[0]])
            for rank in range(1, ranks):
                ends, content = self._mailbox.take(f"ids-{rank}-{number}")
                encoded[places[rank]] = [content[start:end] for start, end in itertools.pairwise([0, *ends])]
        return encoded


def _tokenize_for_leader(mailbox: _Mailbox, tokenizer: TextTokenizer, rank: int) -> None:
    for number in itertools.count():
        texts, _ = mailbox.take(f"texts-{rank}-{number}")
        encoded = tokenizer.encode(texts)
        mailbox.send(f"ids-{rank}-{number}", list(itertools.accumulate(map(len, encoded))), b"".join(encoded))
