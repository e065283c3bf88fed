"""Text records from a file of any format, and lines from a stream."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from lmkiln.config.limits import MAX_ROW_CHARACTERS
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import Block, BlockDecoder, Mark
from lmkiln.data.reading.compression import MAGIC_BYTES
from lmkiln.data.reading.content import decompressed
from lmkiln.data.reading.lines import whole_lines
from lmkiln.data.reading.rows import table_pieces
from lmkiln.data.reading.text_files import text_pieces
from lmkiln.data.reading.transport import CHUNK_BYTES
from lmkiln.data.reading.types import Piece, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def read_pieces(
    file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None = None
) -> Iterator[Piece]:
    """Yields the file's records, long ones in several pieces. `start` is the cursor of a piece read earlier."""
    if file.holds_tokens:
        raise InputError(f"{file.name} holds token ids, not text.")
    read = text_pieces if file.format == "text" else table_pieces
    return read(file, options, reporter, start)


def read_lines(stream: BinaryIO, name: str, reporter: Reporter) -> Iterator[str]:
    """Yields every line, without its terminator, as soon as a pipe or terminal delivers it."""
    for text, number, _ in whole_lines(_stream_blocks(stream, name, reporter)):
        if text is None:
            raise InputError(
                f"{name}, line {number} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
                "Shorten it, or split it into lines."
            )
        yield text


def _stream_blocks(stream: BinaryIO, name: str, reporter: Reporter) -> Iterator[Block]:
    read = getattr(stream, "read1", stream.read)
    chunks = iter(lambda: read(CHUNK_BYTES), b"")
    head = b""
    while len(head) < MAGIC_BYTES and not head.endswith(b"\n") and (chunk := next(chunks, b"")):
        head += chunk
    decoder = BlockDecoder(name, ReadOptions(), reporter, Mark())
    try:
        yield from decoder.decode(decompressed(head, chunks), eager=True)
    except InputError as error:
        # The advice that follows the cause names --data options, which don't apply to a stream.
        raise InputError(f"{str(error).splitlines()[0]}\nSave the text as UTF-8, and try again.") from None
