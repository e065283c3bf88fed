"""What the reader's layers hand to each other."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.config.limits import MAX_ROW_CHARACTERS
from lmkiln.util.errors import InputError

PIECE_CHARACTERS = 1 << 20
TOKEN_FORMATS = ("llmc", "uint16", "int32")

# Narrower than str.strip's white space, because form feeds and Unicode separators are text.
BLANKS = " \t\r\n"
TOO_LONG = f"the record is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"

Cursor = tuple[int, ...]


@dataclass(frozen=True)
class Remote:
    """Describes a remote file as it was when it was listed."""

    url: str = field(repr=False)  # may hold credentials
    size: int | None
    version: str  # an ETag or a time of change; empty if the server gives neither
    hub_address: str = ""  # for an hf:// URL, where HTTP serves the file as it was when it was listed


@dataclass(frozen=True)
class SourceFile:
    """Describes a file that will be read."""

    name: str  # for messages
    size: int  # bytes as stored, or 0 if unknown
    source: int  # index of the source that it came from
    holds_tokens: bool
    format: str  # a value of --data.format other than "auto"
    location: Path | Remote


@dataclass(frozen=True)
class Listing:
    files: list[SourceFile]
    skipped: dict[str, int]  # files of folders and globs that are not read, by reason


class FirstReading(NamedTuple):
    """How a run found its data when it began."""

    files: Collection[str]  # Format version 1 read even the files of runs and of the cache, if a folder held some.
    containers: Collection[str]  # The kinds that were unpacked. Others were skipped, and HTML was read as it is.
    version: int  # Of the format. In version 1, only two letters in a name were taken for a language.


class Found(NamedTuple):
    """A file that a source expands to, before its content is looked at."""

    name: str
    relative: str  # its POSIX path below the folder or glob; empty if the source named the file itself
    location: Path | Remote

    @property
    def hidden(self) -> bool:
        return any(map(is_hidden, self.relative.split("/")))


class Piece(NamedTuple):
    """Holds a text record, or a part of one that is too long to hold at once."""

    text: str  # a record, or a part of a long one
    last: bool  # this piece ends its record
    cursor: Cursor  # pass as `start` to continue right after this piece
    dropped: str | None = None  # "empty" or "damaged": a whole record that isn't usable


class Record(NamedTuple):
    """A whole example: one text or two, perhaps with a label."""

    texts: tuple[str, ...]
    label: str | None = None
    group: int = 0  # Records of one group are sampled together.
    dropped: str | None = None
    fields: dict[str, Any] | None = None  # The whole row, for a user's own task.


class Row(NamedTuple):
    """A row of a table or a JSON object. An empty row has no fields."""

    fields: dict[str, Any]
    line: int  # where it starts; in Parquet, its number
    cursor: Cursor
    damage: str | None = None  # why it could not be read


def is_hidden(name: str) -> bool:
    """Tells whether this names a dot file, an Office lock file, or what file managers and Python leave in folders."""
    return name.startswith((".", "~$")) or name.lower() in (
        "__macosx",
        "__pycache__",
        "desktop.ini",
        "thumbs.db",
    )


def damage_error(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: {cause}.\nRepair the file, or pass --data.skip-damaged to skip and count damaged records."
    )
