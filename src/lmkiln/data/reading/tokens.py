"""Files of token ids: llm.c's shards, and the headerless files of nanoGPT and early llm.c."""

import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.compression import MAGIC_BYTES, BrokenArchive, compression_of
from lmkiln.data.reading.content import content_chunks, stored_chunks, take
from lmkiln.data.reading.types import SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

CHUNK_IDS = 1_000_000
_HEADER_BYTES = 1024
_LLMC_SHARDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic number: version, type of an id
_HEADERLESS = {"uint16": "<u2", "int32": "<i4"}


def has_llmc_header(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in _LLMC_SHARDS


def headerless_format(head: bytes) -> str | None:
    """Returns the type of the ids in a file's first bytes, or None if these don't look like ids."""
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) < 2:
        return None
    # Vocabularies end below 5 * 2**16, and the commonest tokens have the lowest ids.
    upper = halves[1::2]
    if upper.max() <= 4 and np.mean(upper == 0) > 0.5:
        is_int64 = len(halves) >= 8 and not halves[2::4].any()
        return None if is_int64 else "int32"
    # Weights and random bytes fill the whole range, and no value is as common as a comma.
    is_noise = np.mean(halves >= 0xE000) > 0.04 and np.bincount(halves).max() <= 2 + len(halves) // 100
    return None if is_noise else "uint16"


def read_token_chunks(file: SourceFile, options: ReadOptions, start: int = 0) -> Iterator[np.ndarray]:
    """Yields the ids from number `start` on, in the file's own integer type."""
    try:
        yield from _read(file, file.format if options.format == "auto" else options.format, start)
    except BrokenArchive as error:
        raise InputError(f"{file.name}: {error}. Copy or download it again.") from None


def _read(file: SourceFile, format: str, start: int) -> Iterator[np.ndarray]:
    silent = Reporter()
    with closing(content_chunks(file.location, 0, silent)) as chunks:
        dtype, count = _layout(file.name, format, take(chunks, _HEADER_BYTES))
    header_bytes = 0 if count is None else _HEADER_BYTES
    with closing(stored_chunks(file.location, 0, silent)) as chunks:
        size_is_known = not compression_of(take(chunks, MAGIC_BYTES)) and file.size > 0
    if size_is_known:
        size = file.location.stat().st_size if isinstance(file.location, Path) else file.size
        _check_size(file.name, size - header_bytes, dtype, count)

    body_bytes = start * dtype.itemsize
    step = CHUNK_IDS * dtype.itemsize
    pending = bytearray()
    for chunk in content_chunks(file.location, header_bytes + body_bytes, silent):
        pending += chunk
        body_bytes += len(chunk)
        while len(pending) >= step:
            yield np.frombuffer(pending[:step], dtype)
            del pending[:step]
    _check_size(file.name, body_bytes, dtype, count)
    if pending:
        yield np.frombuffer(pending, dtype)


def _layout(name: str, format: str, head: bytes) -> tuple[np.dtype, int | None]:
    """Returns the type of an id, and how many the header promises if there is a header."""
    if format != "llmc":
        if has_llmc_header(head):
            raise InputError(f"{name} has an llm.c header, so it is not plain {format}. Pass --data.format llmc.")
        return np.dtype(_HEADERLESS[format]), None
    if not has_llmc_header(head):
        raise InputError(f"{name} has no llm.c header. Pass --data.format uint16 or int32.")
    if len(head) < _HEADER_BYTES:
        raise InputError(f"{name} is cut short inside its llm.c header. Copy or download it again.")
    magic, version, count = struct.unpack_from("<3i", head)
    known_version, dtype = _LLMC_SHARDS[magic]
    if version != known_version:
        raise InputError(f"{name} is an llm.c shard of version {version}; lmkiln reads version {known_version}.")
    return np.dtype(dtype), count


def _check_size(name: str, body_bytes: int, dtype: np.dtype, count: int | None) -> None:
    if count is not None and body_bytes != count * dtype.itemsize:
        raise InputError(
            f"{name}: the header promises {count:,} tokens ({count * dtype.itemsize:,} bytes), but "
            f"{body_bytes:,} bytes follow it. Copy or download it again."
        )
    if body_bytes % dtype.itemsize:
        raise InputError(
            f"{name}: {body_bytes:,} bytes is not a whole number of {dtype.name} ids.\n"
            "Either it is cut short, or --data.format should name another layout."
        )
