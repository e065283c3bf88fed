"""Bytes to blocks of text with LF line ends.

A block is a pure function of the content and its Mark, which holds all that was learnt before it.
So reading can start again at any block, and nothing needs a scan of the whole file.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.compression import BrokenArchive
from lmkiln.data.reading.content import content_chunks
from lmkiln.data.reading.encodings import find_utf8, guess_encoding, initial_encoding
from lmkiln.data.reading.types import PIECE_CHARACTERS, SourceFile, damage_error
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

BLOCK_BYTES = PIECE_CHARACTERS - 2  # leaves room for a damage mark and a final newline

# Stands for damaged bytes when they are to be skipped. No decoder yields a lone surrogate otherwise.
DAMAGE = "\udc00"
codecs.register_error("lmkiln-damage", lambda error: (DAMAGE, getattr(error, "end", 0)))

# A Mark holds an index into this. None is "ASCII so far", and "" is the user's choice.
_ENCODINGS = (None, "", "utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_ZEROS = "\0" * 8  # what a crash or an unfinished copy leaves in a file


class LineEnd(IntEnum):
    """Says what ends a file's lines. A lone CR does so only in a file that has no LF."""

    UNKNOWN = 0
    LF = 1
    CR = 2


class Mark(NamedTuple):
    """Holds the decoder's whole state at the start of a block. Runs store it, so its fields keep their order."""

    offset: int = 0  # in the decompressed bytes
    line: int = 1
    inside_line: int = 0  # 1 if the block before ended in the middle of a line
    line_end: int = 0  # a LineEnd
    encoding: int = 0  # an index into _ENCODINGS
    shift_state: int = 0  # of encodings that have modes, such as ISO-2022-JP


MARK_LENGTH = len(Mark._fields)


class Block(NamedTuple):
    text: str  # whole lines, or one part of a line that is longer than a block
    mark: Mark
    final: bool  # it is the file's last block


def read_blocks(
    file: SourceFile, options: ReadOptions, reporter: Reporter, start: Sequence[int] | None
) -> Iterator[Block]:
    """Yields the file's blocks, from the one whose Mark begins the cursor `start`."""
    mark = Mark(*start[:MARK_LENGTH]) if start else Mark()
    with closing(content_chunks(file.location, mark.offset, reporter)) as chunks:
        yield from BlockDecoder(file.name, options, reporter, mark).decode(chunks)


class BlockDecoder:
    """Decodes one file's bytes into blocks, from the place that `mark` describes."""

    def __init__(self, name: str, options: ReadOptions, reporter: Reporter, mark: Mark) -> None:
        self._name = name
        self._options = options
        self._reporter = reporter
        self._mark = mark
        self._line_end = LineEnd(mark.line_end)
        known = _ENCODINGS[mark.encoding]
        self._encoding = initial_encoding(b"", options.encoding)[0] if known == "" else known

    def decode(self, chunks: Iterator[bytes], *, eager: bool = False) -> Iterator[Block]:
        """Yields the blocks. If `eager`, it doesn't wait for a full block once it has a line, which suits a pipe."""
        data = b""
        broken = None
        final = False
        while not final:
            if not broken:
                data, final, broken = _fill(data, chunks, eager)
            final = (final or bool(broken)) and len(data) <= BLOCK_BYTES
            mark = self._mark
            text, used = self._decode_block(data[:BLOCK_BYTES], final=final and not broken, cut=not final)
            data = data[used:]
            if final and broken:
                self._refuse_unless_skipping(self._mark.line, broken)
                self._reporter.notice(f"{self._place(self._mark.line)}: {broken}. The rest is skipped.")
                text += DAMAGE
            if final and not text.endswith("\n") and (text or mark.inside_line):
                text += "\n"
            if text:
                yield Block(text, mark, final)

    def _decode_block(self, data: bytes, *, final: bool, cut: bool) -> tuple[str, int]:
        """Returns the block's text and its length in bytes, and moves the mark past it."""
        mark = self._mark
        bom_bytes = 0
        if mark.offset == 0:
            self._encoding, bom_bytes = initial_encoding(data, self._options.encoding)
            data = data[bom_bytes:]
        if cut:
            data = data[: self._cut(data)]
        self._choose_encoding(data, final)
        decoder = codecs.getincrementaldecoder(self._encoding or "utf-8")("lmkiln-damage")
        if mark.shift_state:
            decoder.setstate((b"", mark.shift_state))
        text = self._normalise_line_ends(decoder.decode(data, final))
        unfinished, shift_state = decoder.getstate()
        text = self._check_damage(text)
        used = bom_bytes + len(data) - len(unfinished)
        self._mark = Mark(
            mark.offset + used,
            mark.line + text.count("\n"),
            int(not text.endswith("\n")) if text else mark.inside_line,
            int(self._line_end),
            _ENCODINGS.index(self._encoding if self._encoding in _ENCODINGS else ""),
            shift_state,
        )
        return text, used

    def _cut(self, data: bytes) -> int:
        """Returns where to end a block: after the last line end, or else before the last space, or else at the end."""
        encoding = self._encoding or "utf-8"
        lf = "\n".encode(encoding)
        cr = "\r".encode(encoding)
        space = " ".encode(encoding)
        if (index := _find_last(data, lf)) >= 0:
            return index + len(lf)
        # A CR at the very end may be half of a CRLF.
        data = data[: len(data) - len(data) % len(cr)].removesuffix(cr)
        if self._line_end != LineEnd.LF and (index := _find_last(data, cr)) >= 0:
            return index + len(cr)
        index = _find_last(data, space)
        return index if index > 0 else len(data)

    def _choose_encoding(self, data: bytes, final: bool) -> None:
        """Chooses the encoding at the first block that is not all ASCII, and refuses a file that mixes two."""
        if self._encoding is None and not data.isascii():
            try:
                decoded_bytes = codecs.utf_8_decode(data, "strict", final)[1]
                self._encoding = None if data[:decoded_bytes].isascii() else "utf-8"
            except UnicodeDecodeError as error:
                self._encoding = guess_encoding(data)
                if self._encoding is None:
                    raise InputError(
                        f"{self._place_of_byte(data, error.start)}: the text is not UTF-8, and its encoding "
                        "isn't plain.\nName it with --data.encoding (such as cp1252, cp1251, gbk or cp932), "
                        "or pass --data.encoding utf-8 --data.skip-damaged."
                    ) from None
        if self._encoding == "cp1252" and not self._options.encoding:
            if (index := find_utf8(data)) is not None:
                raise InputError(
                    f"{self._place_of_byte(data, index)}: this line is UTF-8, but an earlier one "
                    "is not.\nPass --data.encoding utf-8 to find it, and --data.skip-damaged to skip it."
                )
            self._reporter.notice(
                f"{self._name} is not UTF-8, and is read as Windows-1252 (Latin-1). --data.encoding changes that."
            )

    def _normalise_line_ends(self, text: str) -> str:
        if "\n" in text:
            if self._line_end == LineEnd.CR:
                line = self._mark.line + text.count("\r", 0, text.index("\n"))
                raise InputError(
                    f"{self._place(line)}: an LF follows over a megabyte of lines that end in CR alone.\n"
                    "Convert the file to one kind of line end."
                )
            self._line_end = LineEnd.LF
        if "\r" not in text:
            return text
        if self._line_end == LineEnd.LF:
            return text.replace("\r\n", "\n")
        self._line_end = LineEnd.CR
        return text.replace("\r", "\n")

    def _check_damage(self, text: str) -> str:
        """Refuses undecodable bytes and runs of zeros. If damage is skipped, it returns the text with them marked."""
        if (index := text.find(DAMAGE)) >= 0:
            self._refuse_unless_skipping(
                self._mark.line + text.count("\n", 0, index),
                f"a byte is not valid {(self._encoding or 'utf-8').upper()}.\n"
                "If the file has another encoding, name it with --data.encoding",
            )
        if "\0" in text and (index := text.find(_ZEROS)) >= 0:
            line = self._mark.line + text.count("\n", 0, index)
            self._refuse_unless_skipping(line, "there is a run of zero bytes, as an unfinished copy leaves")
            return re.sub(_ZEROS + "+", DAMAGE, text)
        return text

    def _refuse_unless_skipping(self, line: int, cause: str) -> None:
        if not self._options.skip_damaged:
            raise damage_error(self._place(line), cause)

    def _place(self, line: int) -> str:
        return f"{self._name}, line {line}"

    def _place_of_byte(self, data: bytes, index: int) -> str:
        line_end = b"\n" if b"\n" in data or self._line_end == LineEnd.LF else b"\r"
        return self._place(self._mark.line + data.count(line_end, 0, index))


def _fill(data: bytes, chunks: Iterator[bytes], eager: bool) -> tuple[bytes, bool, str | None]:
    """Returns more than a block of bytes if there are so many, whether they ran out, and what broke them off."""
    parts = []
    size = 0
    try:
        for chunk in chain([data], chunks):
            parts.append(chunk)
            size += len(chunk)
            if size > BLOCK_BYTES or (eager and chunk.endswith(b"\n") and b"\0" not in chunk[-4:]):
                return b"".join(parts), False, None
    except BrokenArchive as error:
        return b"".join(parts), True, str(error)
    return b"".join(parts), True, None


def _find_last(data: bytes, character: bytes) -> int:
    """Works like `rfind`, but in UTF-16 and UTF-32 it matches only where a character starts."""
    index = data.rfind(character)
    while index > 0 and index % len(character):
        index = data.rfind(character, 0, index + len(character) - 1)
    return index
