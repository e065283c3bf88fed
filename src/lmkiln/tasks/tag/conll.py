"""Files with a word on each line and a blank line after each sentence: CoNLL's columns, and CoNLL-U."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.blocks import DAMAGE, read_blocks
from lmkiln.data.reading.lines import whole_lines
from lmkiln.data.reading.types import BLANKS, TOO_LONG, Row, SourceFile
from lmkiln.util.events import Reporter

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_SPACES = re.compile("[ \t]+")  # Other white space may be a word.
_SURE_COMMENT = re.compile(r"# (id |[^\t]* = )")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_LEAST_AGREEMENT = 0.8  # The share of lines that must have the same number of columns. The rest are damaged.


@dataclass(frozen=True)
class Columns:
    """Says how a file's lines are split, and what its columns are called."""

    has_tabs: bool
    names: tuple[str, ...]

    @classmethod
    def of(cls, lines: Sequence[str]) -> "Columns | None":
        """Returns the layout of a file that begins with these lines, or None if they are not in columns."""
        filled = [line for line in lines if line.strip(BLANKS) and not line.startswith(("#", "-DOCSTART-"))]
        has_tabs = 2 * sum("\t" in line.strip(BLANKS) for line in filled) > len(filled)
        rows = [_cells(line, has_tabs) for line in filled]
        width, count = next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))
        if width < 2 or count < _LEAST_AGREEMENT * len(rows):
            return None
        is_numbered = all(_WORD_NUMBER.fullmatch(cells[0]) for cells in rows if len(cells) == width)
        if is_numbered and width == len(CONLLU_COLUMNS):
            return cls(has_tabs, CONLLU_COLUMNS)
        return cls(has_tabs, tuple(str(number + 1) for number in range(width)))

    def row(self, line: str | None, number: int) -> Row | None:
        """Returns a line as a row, which has no fields at a sentence's end. It is None if the line holds no word."""
        if line is None or DAMAGE in line:
            return Row({}, number, (), "a byte is damaged" if line else TOO_LONG)
        if not line.strip(BLANKS) or line.startswith("-DOCSTART-"):
            return Row({}, number, ())
        cells = _cells(line, self.has_tabs)
        fits = len(cells) == len(self.names)
        if line.startswith("#") and (not fits or _SURE_COMMENT.match(line)):  # A hashtag is a word.
            return None
        if not fits:
            return Row({}, number, (), f"the line has {len(cells)} of the file's {len(self.names)} columns")
        # CoNLL-U has further lines for contractions, such as 3-4, and for words that are only implied, such as 5.1.
        if self.names == CONLLU_COLUMNS and not cells[0].isdecimal():
            return None
        return Row(dict(zip(self.names, cells, strict=True)), number, ())

    def rows(self, file: SourceFile, options: ReadOptions, reporter: Reporter) -> Iterator[Row]:
        """Yields a row for each word, and an empty one for each line that ends a sentence."""
        lines = whole_lines(read_blocks(file, options, reporter, None))
        return filter(None, (self.row(line, number) for line, number, _ in lines))


def _cells(line: str, has_tabs: bool) -> list[str]:
    if has_tabs and "\t" in line:
        return [cell.strip(BLANKS) for cell in line.rstrip(BLANKS).split("\t")]
    return _SPACES.split(line.strip(BLANKS))
