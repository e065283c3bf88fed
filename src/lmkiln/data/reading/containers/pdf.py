"""The text of a PDF, as paragraphs, without the headers and page numbers that repeat on its pages.

PDFium gives lines in the order in which the file draws them. That is usually the reading order, column by column, but
a title or a box may be drawn last.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from lmkiln.data.reading.containers.members import Container, Member, Unreadable, locked, text_member

# These are estimates, which benchmarks/documents.py checks.
_MARGIN = 0.15  # The share of a page's height, at its top and its bottom, where a header may be.
_HEADER_LINES = 2
_PARAGRAPH_GAP = 0.7  # In heights of a line.
_FULL_LINE = 0.85  # Of its paragraph's width. A shorter line was ended on purpose.
_MOST_BLOCKS_SORTED = 200  # A page of more is a table or a chart.
_SOFT_HYPHENS = "\x02\xad\ufffe"  # PDFium ends a line with one, and no line break, where a word was split.
_LINE = re.compile(f"[^\r\n{_SOFT_HYPHENS}]+[{_SOFT_HYPHENS}]?")
_NUMBER = re.compile(r"\b\d{1,5}\b")
_ENDS_A_SENTENCE = re.compile(r"[.!?:。！？][\"'”’)\]]*$")


class _Line(NamedTuple):
    text: str
    left: float
    bottom: float  # From the foot of the page.
    right: float
    top: float
    is_in_margin: bool


_Block = list[_Line]  # Lines that follow closely on each other.


def pdf_members(container: Container) -> Iterator[Member]:
    try:
        document = pypdfium2.PdfDocument(container.file)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise locked() from None
        raise
    pages = []
    scanned = 0
    with closing(document):
        for page in document:
            with closing(page):
                pages.append(_lines(page))
                scanned += not pages[-1] and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
            container.progress()
    if not any(pages):
        raise Unreadable("scanned", "has no text, so it may be a scan. Add text to it with OCR, as ocrmypdf does.")
    if scanned:
        container.left_out(f"has pictures but no text on {scanned:,} of its {len(pages):,} pages. Scans need OCR.")
    blocks = (block for lines in _without_headers(pages) for block in _in_reading_order(_blocks(lines)))
    yield text_member(_paragraphs(blocks))


def _lines(page: Any) -> list[_Line]:
    _, foot, _, head = page.get_bbox()
    margin = _MARGIN * (head - foot)
    lines = []
    with closing(page.get_textpage()) as characters:
        codes = (raw.FPDFText_GetUnicode(characters, index) for index in range(characters.count_chars()))
        for found in _LINE.finditer("".join(map(chr, codes))):
            if not (text := found[0].strip()):
                continue
            start = found.start() + found[0].index(text)
            first = characters.get_charbox(start, loose=True)
            last = characters.get_charbox(start + len(text) - 1, loose=True)
            whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium splits some in two.
            is_in_margin = not foot + margin < first[3] < head - margin
            left = min(first[0], last[0])
            right = max(first[2], last[2])
            lines.append(_Line(whole, left, first[1], right, first[3], is_in_margin))
    return lines


def _without_headers(pages: list[list[_Line]]) -> Iterator[list[_Line]]:
    """Yields each page's lines, but of those that recur in a margin only the first, which may be a title."""
    signs = [{line: _signs(line, number) for line in _outermost(lines)} for number, lines in enumerate(pages)]
    counts = Counter(sign for page in signs for sign in set().union(*page.values()))
    least_count = 2 if len(pages) < 6 else 3
    seen: set[tuple[Any, ...]] = set()
    for lines, of_page in zip(pages, signs, strict=True):
        kept = []
        for line in lines:
            recurring = {sign for sign in of_page.get(line, ()) if counts[sign] >= least_count}
            is_title = not (recurring & seen or _NUMBER.search(line.text))
            if not recurring or is_title:
                kept.append(line)
            seen |= recurring
        yield kept


def _outermost(lines: list[_Line]) -> list[_Line]:
    downwards = sorted(lines, key=lambda line: -line.top)
    return [line for line in downwards[:_HEADER_LINES] + downwards[-_HEADER_LINES:] if line.is_in_margin]


def _signs(line: _Line, page: int) -> set[tuple[Any, ...]]:
    """Returns what a header has in common with the next page's: its text, or that with a number which counts pages."""
    text = line.text
    numbers = list(_NUMBER.finditer(text))[:8]
    return {(text,), *((text[: each.start()], int(each[0]) - page, text[each.end() :]) for each in numbers)}


def _blocks(lines: list[_Line]) -> list[_Block]:
    blocks: list[_Block] = []
    for line in lines:
        height = line.top - line.bottom
        if blocks and -2 * height < blocks[-1][-1].bottom - line.top < _PARAGRAPH_GAP * height:
            blocks[-1].append(line)
        else:
            blocks.append([line])
    return blocks


def _in_reading_order(blocks: list[_Block]) -> list[_Block]:
    """Keeps the order of drawing, except that a block waits for all those that stand above it."""
    if len(blocks) > _MOST_BLOCKS_SORTED:
        return blocks
    spans = [(min(line.left for line in block), max(line.right for line in block)) for block in blocks]
    order: list[int] = []
    visited = set()

    def visit(number: int) -> None:
        visited.add(number)
        left, right = spans[number]
        for other, (other_left, other_right) in enumerate(spans):
            is_above = blocks[other][-1].bottom > blocks[number][0].top
            if other not in visited and is_above and other_left < right and left < other_right:
                visit(other)
        order.append(number)

    for number in range(len(blocks)):
        if number not in visited:
            visit(number)
    return [blocks[number] for number in order]


def _paragraphs(blocks: Iterator[_Block]) -> list[str]:
    """Joins a sentence that goes on in the next column or on the next page."""
    paragraphs: list[list[str]] = []
    is_open = False
    for block in blocks:
        if not (is_open and block[0].text[0].islower()):
            paragraphs.append([])
        paragraphs[-1] += _unwrapped(block)
        is_open = len(block) > 1 and not _ENDS_A_SENTENCE.search(block[-1].text)
    return ["".join(parts).strip() for parts in paragraphs]


def _unwrapped(block: _Block) -> Iterator[str]:
    """Yields the lines without the breaks that only the page's width caused."""
    widest = max(line.right - line.left for line in block)
    for line in block:
        if line.text[-1] in _SOFT_HYPHENS:
            yield line.text[:-1]
        elif line.right - line.left >= _FULL_LINE * widest:
            yield line.text + " "
        else:
            yield line.text + "\n"
