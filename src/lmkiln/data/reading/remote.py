"""Listing and reading remote files, with bounded retries."""

import io
import time
from collections.abc import Generator
from typing import Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import hub
from lmkiln.data.reading.transport import CHUNK_BYTES, Unreachable, list_once, public_name, read_once
from lmkiln.data.reading.types import Found, Remote
from lmkiln.errors import InputError
from lmkiln.events import Reporter

# One pause before each retry. Any new byte starts the count again, so a long download survives many drops.
RETRY_SECONDS = (0.0, 0.2, 1.0, 2.0, 4.0)


def list_remote(url: str, options: ReadOptions, reporter: Reporter, *, retry: bool = True) -> list[Found]:
    pauses = list(RETRY_SECONDS if retry else ())
    while True:
        try:
            return hub.list_split(url, options) if hub.is_data_set(url) else list_once(url)
        except Unreachable as error:
            _pause(pauses, url, error, reporter)


def remote_chunks(remote: Remote, offset: int, reporter: Reporter) -> Generator[bytes, None, None]:
    """The bytes from `offset` to the end, in chunks whose sizes don't depend on the network."""
    pauses = list(RETRY_SECONDS)
    pending = b""
    while remote.size is None or offset < remote.size:
        try:
            for chunk in read_once(remote, offset, reporter):
                offset += len(chunk)
                pauses = list(RETRY_SECONDS)
                pending += chunk
                if len(pending) >= CHUNK_BYTES:
                    yield pending[:CHUNK_BYTES]
                    pending = pending[CHUNK_BYTES:]
            if remote.size is None:
                break
            if offset < remote.size:
                raise Unreachable(f"it ended after {offset:,} of {remote.size:,} bytes")
        except Unreachable as error:
            _pause(pauses, remote.url, error, reporter)
    if pending:
        yield pending


def _pause(pauses: list[float], url: str, error: Unreachable, reporter: Reporter) -> None:
    if not pauses:
        raise InputError(
            f"{public_name(url)} could not be fetched: {error}.\nCheck the address and the network, and try again."
        ) from None
    reporter.progress()
    time.sleep(pauses.pop(0))


class SeekableRemote(io.RawIOBase):
    """A remote file of known size, for formats that are not read from start to end."""

    def __init__(self, remote: Remote, size: int, reporter: Reporter) -> None:
        self._remote, self._size, self._reporter = remote, size, reporter
        self._position = 0
        self._chunks = remote_chunks(remote, 0, reporter)
        self._unread = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._chunks.close()
            self._chunks, self._unread = remote_chunks(self._remote, position, self._reporter), b""
            self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (data := self._unread or next(self._chunks, b"")):
            count = min(len(data), len(buffer) - filled)
            buffer[filled : filled + count], self._unread = data[:count], data[count:]
            filled += count
        self._position += filled
        return filled

    def close(self) -> None:
        self._chunks.close()
        super().close()
