"""Decompression, chosen by content.

The standard file classes ignore some damage after a first member, and zstandard's ignores truncation,
so one loop drives the bare decompressors.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import zstandard

from lmkiln.config.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION

MAGIC_BYTES = 10
_OUTPUT_BYTES = 1 << 20


class BrokenArchive(Exception):
    """The compressed data stops early, is corrupt, or expands beyond the limit."""


class Compression(NamedTuple):
    name: str
    magic: bytes  # a regular expression
    new_decompressor: Callable[[], Any]
    feed_bytes: int  # small for decompressors that can't cap their output, so that memory stays bounded


_COMPRESSIONS = (
    Compression("gzip", rb"\x1f\x8b\x08", lambda: zlib.decompressobj(wbits=31), 1 << 14),
    Compression(
        "zstd",
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(),
        1 << 10,
    ),
    Compression("xz", rb"\xfd7zXZ\x00", lzma.LZMADecompressor, 1 << 16),
    Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor, 1 << 16),
)


def compression_of(head: bytes) -> Compression | None:
    """Returns the compression that a file's first bytes show, if any."""
    return next((kind for kind in _COMPRESSIONS if re.match(kind.magic, head)), None)


def decompress(chunks: Iterator[bytes], compression: Compression) -> Iterator[bytes]:
    """Yields the content of every member. All that precedes any damage comes out before BrokenArchive is raised."""
    decompressor = None
    taken = 0
    given = 0
    for chunk in chunks:
        for start in range(0, len(chunk), compression.feed_bytes):
            data = chunk[start : start + compression.feed_bytes]
            taken += len(data)
            while data:
                if decompressor is None:
                    data = data.lstrip(b"\0")  # Zeros between members are padding.
                    if not data:
                        break
                    decompressor = compression.new_decompressor()
                try:
                    for output in filter(None, _feed(decompressor, data)):
                        given += len(output)
                        if given > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * taken):
                            raise BrokenArchive(
                                f"the {compression.name} data expands more than the limit of {MAX_EXPANSION} times "
                                "(if it is meant to, decompress it first)"
                            )
                        yield output
                except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
                    raise BrokenArchive(f"the {compression.name} data is corrupt ({error})") from None
                data = b""
                if decompressor.eof:
                    data = decompressor.unused_data
                    decompressor = None
    if decompressor:
        raise BrokenArchive(f"the {compression.name} data is cut short")


def _feed(decompressor: Any, data: bytes) -> Iterator[bytes]:
    """Yields what `data` decompresses to, in bounded parts where the decompressor can cap its output."""
    if not isinstance(decompressor, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        yield decompressor.decompress(data)
        return
    yield decompressor.decompress(data, _OUTPUT_BYTES)
    while not (decompressor.eof or decompressor.needs_input):
        yield decompressor.decompress(b"", _OUTPUT_BYTES)
