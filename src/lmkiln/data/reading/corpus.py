"""A list of files read as one sequence, from any place in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lmkiln.config.options import ReadOptions
from lmkiln.data.cache.entries import downloads_folder
from lmkiln.data.reading import Piece, SourceFile, find_files, fingerprint, read_pieces, read_token_chunks
from lmkiln.data.reading.types import FirstReading
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for


@dataclass(frozen=True)
class Corpus:
    """Holds the files that the user's sources expand to, and the options to read them with."""

    sources: Sequence[str]
    files: Sequence[SourceFile]
    skipped: dict[str, int]  # Files of folders and globs that are not read, by reason.
    options: ReadOptions
    reporter: Reporter

    @classmethod
    def find(
        cls,
        sources: Sequence[str],
        options: ReadOptions,
        reporter: Reporter,
        *,
        download: bool = True,
        known: FirstReading | None = None,
    ) -> "Corpus":
        """Lists the sources' files.

        Without `download`, remote files are read in place. See `find_files` for `known`.
        """
        options = ReadOptions(**{name: getattr(options, name) for name in ReadOptions.model_fields})
        listing = find_files(
            sources, options, reporter, downloads=downloads_folder() if download else None, known=known
        )
        return cls(sources, listing.files, listing.skipped, options, reporter)

    @cached_property
    def name(self) -> str:
        """A hash of the content and of how it is read."""
        return name_for(fingerprint(self.files, self.reporter), self.options.model_dump(exclude_defaults=True))

    @property
    def about(self) -> str:
        """A few words that name the files, for messages."""
        first = self.files[0].name
        return first if len(self.files) == 1 else f"{first} and {len(self.files) - 1:,} more"

    @property
    def holds_tokens(self) -> bool:
        return self.files[0].holds_tokens

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def only(self, source: int) -> "Corpus":
        """Returns the part of the corpus that came from the source with this index."""
        return replace(self, files=[file for file in self.files if file.source == source])

    def pieces(
        self, file: int = 0, cursor: Sequence[int] | None = None, records_read: int = 0
    ) -> Iterator[tuple[int, Piece]]:
        """Yields each piece of text after the cursor, with the number of its file."""
        limit = self.options.limit
        for number in range(file, len(self.files)):
            if records_read == limit:
                return
            start = cursor if number == file else None
            for piece in read_pieces(self.files[number], self.options, self.reporter, start):
                yield number, piece
                records_read += piece.last
                if records_read == limit:
                    return

    def token_chunks(self, file: int = 0, start: int = 0, read: int = 0) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields each chunk of ids after token `start`, with the number of its file and where it ends in that."""
        limit = self.options.limit
        for number in range(file, len(self.files)):
            end = start if number == file else 0
            for chunk in read_token_chunks(self.files[number], self.options, end):
                if read == limit:
                    return
                ids = chunk[: limit - read] if limit else chunk
                end = end + len(ids)
                read = read + len(ids)
                yield number, end, ids
