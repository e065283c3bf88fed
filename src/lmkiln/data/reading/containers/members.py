"""What unpacking a container gives, and the limit on how much that may be."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lmkiln.config.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION
from lmkiln.config.options import ReadOptions


class Member(NamedTuple):
    name: str  # Its path in an archive. A document's text or a workbook's sheet has none.
    chunks: Iterable[bytes]
    format: str | None = None  # A value of --data.format, unless the content must tell.


class Container(NamedTuple):
    """A file to unpack, after any outer compression."""

    file: Path
    options: ReadOptions
    left_out: Callable[[str], None]  # It is told of content that can't be read.
    progress: Callable[[], None]


Unpacker = Callable[[Container], Iterator[Member]]


class Unreadable(Exception):
    """Gives the reason under which a container is counted as skipped, and the words that follow its name."""

    def __init__(self, reason: str, words: str) -> None:
        super().__init__(words)
        self.reason = reason


def text_member(paragraphs: Iterable[str]) -> Member:
    return Member("", [("\n\n".join(paragraphs) + "\n").encode(errors="replace")], "text")


def check_expansion(unpacked_bytes: int, file: Path) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.stat().st_size):
        raise Unreadable("damaged", f"expands more than the limit of {MAX_EXPANSION} times. Unpack it first.")


def opened_zip(file: Path) -> zipfile.ZipFile:
    """Opens a zip file that is within the limit. zipfile gives no more of a member than its entry declares."""
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
    check_expansion(sum(entry.file_size for entry in entries), file)
    if any(entry.flag_bits & 1 for entry in entries):
        raise locked()
    return zipfile.ZipFile(file)


def locked() -> Unreadable:
    return Unreadable("locked", "is protected by a password or by DRM. Save a copy without it.")
