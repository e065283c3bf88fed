"""Listing and reading remote files, through outages and dropped connections.

urllib3 is imported late, so that a command with only local files starts sooner.
"""

import io
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from typing import IO, Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import hub
from lmkiln.data.reading.object_stores import list_objects, read_object
from lmkiln.data.reading.transport import CHUNK_BYTES, Interrupted, is_http, public_name
from lmkiln.data.reading.types import Found, Remote
from lmkiln.util.events import Reporter

_LEAST_REQUEST_BYTES = 1 << 20


def list_remote(url: str, options: ReadOptions, reporter: Reporter, *, retry: bool = True) -> list[Found]:
    """Returns the files that a URL names. With `retry`, it waits for a server that doesn't answer."""
    from lmkiln.data.reading import outages, web

    outage = outages.Outage(public_name(url), reporter, has_answered=False, waits=retry)
    if is_http(url):
        return web.list_http(url, outage)
    while True:
        try:
            return hub.list_split(url, options) if hub.is_data_set(url) else list_objects(url)
        except Interrupted as error:
            outage.wait_after(error)


def remote_chunks(
    remote: Remote, offset: int, reporter: Reporter, end: int | None = None
) -> Generator[bytes, None, None]:
    """Yields the bytes from `offset` on, in chunks whose sizes don't depend on the network.

    An `end` needs a server that `serves_parts`.
    """
    from lmkiln.data.reading import outages, web

    outage = outages.Outage(public_name(remote.url), reporter, has_answered=True)
    stop = remote.size if end is None else end
    pending = b""
    while stop is None or offset < stop:
        try:
            if is_http(remote.url) or remote.hub_address:
                chunks = web.read_http(remote, offset, end, outage, reporter)
            else:
                chunks = read_object(remote, offset, end)
            for chunk in chunks:
                outage.end()
                offset += len(chunk)
                pending += chunk
                whole = len(pending) - len(pending) % CHUNK_BYTES
                yield from (pending[start : start + CHUNK_BYTES] for start in range(0, whole, CHUNK_BYTES))
                pending = pending[whole:]
            if stop is None:
                break
            if offset < stop:
                raise Interrupted(f"it ended after {offset:,} of {stop:,} bytes")
        except Interrupted as error:
            outage.wait_after(error)
    if pending:
        yield pending


@contextmanager
def seekable(remote: Remote, size: int, reporter: Reporter) -> Generator[IO[bytes] | io.RawIOBase, None, None]:
    """Opens a remote file for a format that is not read from start to end."""
    from lmkiln.data.reading import outages, web

    name = public_name(remote.url)
    if web.serves_parts(remote, outages.Outage(name, reporter, has_answered=True)):
        yield _RemoteParts(remote, size, reporter)
        return
    reporter.notice(
        f"The server can't send parts of {name}, so all of it is fetched each time that it is opened. "
        "Without --data.stream it is downloaded once."
    )
    with tempfile.TemporaryFile() as copy:
        for chunk in remote_chunks(remote, 0, reporter):
            copy.write(chunk)
            reporter.progress()
        yield copy


class _RemoteParts(io.RawIOBase):
    """Reads a remote file by range requests.

    Each request names its last byte. A server keeps sending an open-ended one after the reader has moved on.
    """

    def __init__(self, remote: Remote, size: int, reporter: Reporter) -> None:
        self._remote = remote
        self._size = size
        self._reporter = reporter
        self._position = 0
        self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(self._position + len(buffer), self._size)
        if end <= start:
            return 0
        if start < self._held_from or end > self._held_from + len(self._held):
            kept = self._held[start - self._held_from :] if start >= self._held_from else b""
            first = start + len(kept)
            last = min(self._size, max(end, first + _LEAST_REQUEST_BYTES))
            self._held = kept + b"".join(remote_chunks(self._remote, first, self._reporter, last))
            self._held_from = start
            self._reporter.progress()
        buffer[: end - start] = memoryview(self._held)[start - self._held_from : end - self._held_from]
        self._position = end
        return end - start
