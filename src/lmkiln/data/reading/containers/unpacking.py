"""Unpacks a container into an entry of the cache, which is named by the container's content."""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lmkiln.config.limits import MAX_DOCUMENT_BYTES
from lmkiln.config.options import ReadOptions
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.reading.compression import MAGIC_BYTES, compression_of
from lmkiln.data.reading.containers.kinds import ARCHIVES, UNPACKERS
from lmkiln.data.reading.containers.members import Container, Member, Unpacker, Unreadable, opened_zip
from lmkiln.data.reading.content import content_chunks
from lmkiln.data.reading.fingerprints import fingerprint
from lmkiln.data.reading.types import Found, SourceFile
from lmkiln.util.errors import LmkilnError, first_line
from lmkiln.util.events import Reporter
from lmkiln.util.files import remove, staged
from lmkiln.util.files.atomic import staging_path

# A run can go on only with the same text, so a change to any unpacker's output must keep the old one for old runs.
_VERSION = 1


class Unpacked(NamedTuple):
    files: list[tuple[Found, str | None]]  # Each with its format, if the container decides that.
    left_out: list[str]  # Words that follow the container's name.


def unpack(entry: Found, kind: str, options: ReadOptions, reporter: Reporter) -> Unpacked:
    """Returns the plain files that the container holds. Raises Unreadable."""
    file = entry.location
    assert isinstance(file, Path)

    def make(folder: Path) -> Manifest:
        left_out: dict[str, None] = {}
        members = []
        try:
            with _explaining(), _decompressed(file, folder, kind, reporter) as plain:
                unpacker: Unpacker = pkgutil.resolve_name(f"{__package__}.{UNPACKERS[kind]}")
                container = Container(plain, options, left_out.setdefault, reporter.progress)
                for number, member in enumerate(unpacker(container)):
                    _store(member, folder / f"member-{number}", reporter)
                    members.append([member.name, member.format])
        except Unreadable as error:
            if error.reason == "scanned":  # Finding that out again would take as long as reading it.
                return {"members": [], "unreadable": [error.reason, str(error)]}
            remove(folder)
            raise
        return {"members": members, "unread": list(left_out)[:3]}

    content = fingerprint([SourceFile(entry.name, file.stat().st_size, 0, False, kind, file)], reporter)
    sheet = options.split if kind == "workbook" else None
    folder, manifest = cached("unpacked", [_VERSION, content, sheet], entry.name, make, reporter)
    if "unreadable" in manifest:
        raise Unreadable(*manifest["unreadable"])
    members = enumerate(manifest["members"])
    files = [(_found(entry, name, folder / f"member-{number}"), format) for number, (name, format) in members]
    return Unpacked(files, manifest["unread"])


def _found(container: Found, name: str, location: Path) -> Found:
    if not name:
        return container._replace(location=location)
    inner = "/".join(part for part in PurePosixPath(name.replace("\\", "/")).parts if part not in ("/", ".."))
    return Found(f"{container.name}/{inner}", f"{container.relative}/{inner}".lstrip("/"), location)


def _store(member: Member, path: Path, reporter: Reporter) -> None:
    with staged(path) as staging, staging.open("wb") as stream:
        for chunk in member.chunks:
            stream.write(chunk)
    reporter.progress()


@contextmanager
def _decompressed(file: Path, folder: Path, kind: str, reporter: Reporter) -> Iterator[Path]:
    """Gives the file, or for a name such as book.pdf.gz a plain copy, since the libraries need to seek."""
    with ExitStack() as stack:
        with file.open("rb") as stream:
            is_compressed = compression_of(stream.read(MAGIC_BYTES))
        plain = file
        if is_compressed:
            plain = staging_path(folder / "plain")
            stack.callback(remove, plain)
            with plain.open("wb") as copy:
                for chunk in content_chunks(file, 0, reporter):
                    copy.write(chunk)
                    reporter.progress()
        if kind not in (*ARCHIVES, "pdf", "workbook") and _markup_bytes(plain, kind) > MAX_DOCUMENT_BYTES:
            raise Unreadable("too_large", f"is past the limit of {MAX_DOCUMENT_BYTES:,} bytes of markup. Split it.")
        yield plain


def _markup_bytes(file: Path, kind: str) -> int:
    """Returns the size of the largest part that is parsed at once."""
    if kind == "html":
        return file.stat().st_size
    with opened_zip(file) as archive:
        return max((each.file_size for each in archive.infolist() if each.filename.endswith("ml")), default=0)


@contextmanager
def _explaining() -> Iterator[None]:
    """The libraries have many ways to fail on a damaged file. A full disk or a lack of memory is not one of them."""
    try:
        yield
    except (Unreadable, LmkilnError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = first_line(error) or type(error).__name__
        raise Unreadable("damaged", f"is damaged ({cause}). Copy, download or save it again.") from error
