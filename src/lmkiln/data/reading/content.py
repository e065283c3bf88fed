"""A file's bytes from any offset, wherever it is stored and however it is compressed."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from lmkiln.data.reading.compression import MAGIC_BYTES, compression_of, decompress
from lmkiln.data.reading.remote_files import remote_chunks
from lmkiln.data.reading.transport import CHUNK_BYTES, discard
from lmkiln.data.reading.types import Remote
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def stored_chunks(location: Path | Remote, offset: int, reporter: Reporter) -> Generator[bytes, None, None]:
    """Yields the file's bytes from `offset` on, as they are stored."""
    if isinstance(location, Remote):
        yield from remote_chunks(location, offset, reporter)
        return
    try:
        with location.open("rb", buffering=0) as stream:
            stream.seek(offset)
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise InputError(f"{location} could not be read: {error.strerror or error}.") from None


def content_chunks(location: Path | Remote, offset: int, reporter: Reporter) -> Generator[bytes, None, None]:
    """Yields the decompressed bytes from `offset` on. Raises BrokenArchive."""
    with closing(stored_chunks(location, 0, reporter)) as stored:
        head = take(stored, MAGIC_BYTES)
        if offset == 0 or compression_of(head):
            yield from discard(decompressed(head, stored), offset, reporter)
            return
    yield from stored_chunks(location, offset, reporter)


def decompressed(head: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """Returns the chunks of `head` and then `rest`, decompressed if `head` shows a compression."""
    compression = compression_of(head)
    chunks = chain([head], rest)
    return decompress(chunks, compression) if compression else chunks


def take(chunks: Iterator[bytes], at_least: int) -> bytes:
    """Returns whole chunks, joined, until there are enough bytes or no more."""
    data = b""
    while len(data) < at_least and (chunk := next(chunks, None)) is not None:
        data += chunk
    return data
