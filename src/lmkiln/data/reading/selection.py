"""Decides which of a source's files are read, unpacks those that hold others, and counts the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.containers.kinds import ARCHIVES, INSTALL, UNPACKERS, available_kinds
from lmkiln.data.reading.containers.members import Unreadable
from lmkiln.data.reading.containers.unpacking import unpack
from lmkiln.data.reading.formats import UNREADABLE, identify
from lmkiln.data.reading.types import TOKEN_FORMATS, Found, Remote, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_NAMES_SHOWN = 3


@dataclass
class Selection:
    """Goes through one source. `containers` are the kinds of those that it may unpack."""

    options: ReadOptions
    containers: Collection[str]
    reporter: Reporter
    skipped: Counter[str] = field(default_factory=Counter)
    _remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # Each with its files' names.

    def files(self, found: list[Found], source: int) -> list[SourceFile]:
        """Returns the files that can be read. One that the user named, and that can't, is an error."""
        kinds = list(self._plain_files(found))
        if any(kind not in TOKEN_FORMATS for _, kind in kinds):
            readable = [(entry, kind) for entry, kind in kinds if not _is_stray(entry, kind)]
            self.skipped.update(["binary"] * (len(kinds) - len(readable)))
            kinds = readable
        for words, names in self._remarks.items():
            others = f" (and {len(names) - _NAMES_SHOWN:,} more)" if len(names) > _NAMES_SHOWN else ""
            subject = names[0] if len(names) == 1 else f"Each of {', '.join(names[:_NAMES_SHOWN])}{others}"
            self.reporter.notice(f"{subject} {words}")
        return [SourceFile(x.name, _size(x), source, kind in TOKEN_FORMATS, kind, x.location) for x, kind in kinds]

    def _plain_files(self, found: list[Found], is_in_archive: bool = False) -> Iterator[tuple[Found, str]]:
        for number, entry in enumerate(sorted(found, key=lambda entry: entry.relative)):
            kind = "hidden" if entry.hidden else identify(entry, self.options, self.reporter)
            if number % 100 == 0 or isinstance(entry.location, Remote):
                self.reporter.progress()
            if kind in UNREADABLE:
                self._skip(entry, kind, UNREADABLE[kind], is_named=kind == "unsupported")
            elif kind not in UNPACKERS:
                yield entry, kind
            elif not (obstacle := self._obstacle(entry, kind, is_in_archive)):
                yield from self._unpacked(entry, kind)
            elif kind == "html":
                self._remarks[f"is read with its tags. {obstacle}"].append(entry.name)
                yield entry, "text"
            else:
                self._skip(entry, "archive" if kind in ARCHIVES else "document", f"is not read. {obstacle}")

    def _obstacle(self, entry: Found, kind: str, is_in_archive: bool) -> str | None:
        """Returns why this container is not unpacked, if it isn't."""
        if isinstance(entry.location, Remote):
            return "Documents and archives can't be streamed from a server: leave out --data.stream."
        if kind in ARCHIVES and is_in_archive:  # Each level could multiply the size again.
            return "It is an archive inside an archive: unpack the outer one first."
        if kind in self.containers:
            return None
        return "The run began without reading such files." if kind in available_kinds() else INSTALL

    def _unpacked(self, entry: Found, kind: str) -> Iterator[tuple[Found, str]]:
        try:
            files, left_out = unpack(entry, kind, self.options, self.reporter)
        except Unreadable as error:
            self._skip(entry, error.reason, str(error))
            return
        for words in left_out:
            self._remarks[words].append(entry.name)
        if kind in ARCHIVES:
            yield from self._plain_files([member for member, _ in files], is_in_archive=True)
        elif files and _size(files[0][0]) > 1:
            yield files[0][0], str(files[0][1])
        else:
            self._skip(entry, "empty", "has no text.")

    def _skip(self, entry: Found, reason: str, words: str, is_named: bool = True) -> None:
        """Counts a file of a folder or archive. With `is_named` it may hold text, so a notice names it too."""
        if not entry.relative:
            raise InputError(f"{entry.name} {words}")
        self.skipped[reason] += 1
        if is_named:
            self._remarks[words].append(entry.name)


def _size(entry: Found) -> int:
    return (entry.location.size or 0) if isinstance(entry.location, Remote) else entry.location.stat().st_size


def _is_stray(entry: Found, kind: str) -> bool:
    """Tells whether a file among text files only passes for token ids.

    Almost any bytes do, so only a corpus's size or name makes that credible.
    """
    named_like_data = re.search(r"(train|val|token)[^/]*$", entry.relative.lower())
    return kind in ("uint16", "int32") and _size(entry) < 1_000_000 and not named_like_data
