"""The one reader: from the sources that a user names to text records or token ids."""

from lmkiln.data.reading.fingerprints import fingerprint
from lmkiln.data.reading.records import read_lines, read_pieces
from lmkiln.data.reading.sources import find_files
from lmkiln.data.reading.tokens import read_token_chunks
from lmkiln.data.reading.types import Cursor, Listing, Piece, Record, SourceFile

__all__ = [
    "Cursor",
    "Listing",
    "Piece",
    "Record",
    "SourceFile",
    "find_files",
    "fingerprint",
    "read_lines",
    "read_pieces",
    "read_token_chunks",
]
