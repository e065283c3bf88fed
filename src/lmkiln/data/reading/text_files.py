"""Records of a text file: the whole file, its paragraphs or its lines.

A cursor is a block's Mark and the number of that block's lines that have been read.
"""

from collections.abc import Iterable, Iterator, Sequence

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import DAMAGE, MARK_LENGTH, Block, read_blocks
from lmkiln.data.reading.types import BLANKS, PIECE_CHARACTERS, Cursor, Piece, SourceFile
from lmkiln.util.events import Reporter

END_OF_TEXT = "<|endoftext|>"


def text_pieces(
    file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None
) -> Iterator[Piece]:
    """Yields a text file's records after the cursor `start`, cut as --data.documents says."""
    blocks = read_blocks(file, options, reporter, start)
    done = start[MARK_LENGTH] if start else 0
    if options.documents == "file":
        pieces = _whole_file(blocks, done)
    elif options.documents == "line":
        pieces = line_pieces(blocks, done)
    elif options.documents == "endoftext":
        pieces = _paragraphs(map(_blank_if_marker, line_pieces(blocks, done)))
    else:
        pieces = _paragraphs(line_pieces(blocks, done))
    return _without_damage(pieces, start) if options.skip_damaged else pieces


def _whole_file(blocks: Iterator[Block], done: int) -> Iterator[Piece]:
    """Yields each block as a piece of one record."""
    if done:
        next(blocks, None)
    for text, mark, final in blocks:
        if final and mark.offset == 0 and not text.strip(BLANKS):
            yield Piece("", True, (*mark, 1), "empty")
        else:
            yield Piece(text, final, (*mark, 1))


def line_pieces(blocks: Iterable[Block], done: int = 0) -> Iterator[Piece]:
    """Yields each line as a record, leaving out the first `done` lines of the first block."""
    # Piece's own constructor takes as long as all the rest of this loop.
    new = tuple.__new__
    for text, mark, _ in blocks:
        *lines, unfinished = text.split("\n")
        for number, line in enumerate(lines[done:], done + 1):
            if line.strip(BLANKS) or (number == 1 and mark.inside_line):
                yield new(Piece, (line, True, (*mark, number), None))
            else:
                yield Piece("", True, (*mark, number), "empty")
        if unfinished and done <= len(lines):
            yield Piece(unfinished, False, (*mark, len(lines) + 1))
        done = 0


def _blank_if_marker(line: Piece) -> Piece:
    """Makes a line with the end marker the only kind that ends a paragraph."""
    return line._replace(dropped="empty" if line.text.strip(BLANKS) == END_OF_TEXT else None)


def _paragraphs(lines: Iterator[Piece]) -> Iterator[Piece]:
    """Joins lines into records that end at blank lines."""
    parts: list[str] = []
    size = 0
    cursor: Cursor = ()
    for text, ends_line, next_cursor, blank in lines:
        if parts and (blank or size + len(text) >= PIECE_CHARACTERS):
            joined = "".join(parts)
            yield Piece(joined[:-1] if blank else joined, bool(blank), cursor)
            parts = []
            size = 0
        if not blank:
            parts.append(text + "\n" if ends_line else text)
            size += len(text) + 1
            cursor = next_cursor
    if parts:
        yield Piece("".join(parts)[:-1], True, cursor)


def _without_damage(pieces: Iterator[Piece], start: Sequence[int] | None) -> Iterator[Piece]:
    """Drops damaged pieces. What came before one ends its record, and what follows starts another.

    Each cursor gains a last number, which says whether a record is open.
    """
    previous = tuple(start[: MARK_LENGTH + 1]) if start else ()
    is_open = bool(start and any(start[MARK_LENGTH + 1 :]))
    for text, last, cursor, dropped in pieces:
        if DAMAGE in text:
            if is_open:
                yield Piece("", True, (*previous, 0))
            text = ""
            last = True
            dropped = "damaged"
        previous = cursor
        is_open = not last
        yield Piece(text, last, (*cursor, int(is_open)), dropped)
