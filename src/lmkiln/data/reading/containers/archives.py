"""The files in a zip or tar archive. Their names are only labels, so none can lead outside the cache."""

import tarfile
from collections.abc import Iterator
from typing import IO

from lmkiln.data.reading.containers.members import Container, Member, check_expansion, opened_zip
from lmkiln.data.reading.transport import CHUNK_BYTES


def zip_members(container: Container) -> Iterator[Member]:
    with opened_zip(container.file) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                with archive.open(entry) as stream:
                    yield Member(entry.filename, _chunks(stream))


def tar_members(container: Container) -> Iterator[Member]:
    unpacked_bytes = 0
    with tarfile.open(container.file, "r:", errors="replace") as archive:
        for entry in archive:
            unpacked_bytes += entry.size
            check_expansion(unpacked_bytes, container.file)  # A sparse file takes no room in the archive.
            if entry.isfile() and (stream := archive.extractfile(entry)):
                yield Member(entry.name, _chunks(stream))
            elif not entry.isdir():
                container.left_out(f"has links or devices, which are not read, such as {entry.name}.")


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK_BYTES), b"")
