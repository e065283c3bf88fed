"""Tells whether a file holds tagged words, or texts with marked spans."""

from collections.abc import Sequence
from itertools import pairwise

from lmkiln.data.reading.table import Table
from lmkiln.data.reading.types import Row
from lmkiln.tasks.recognition import Claim, FileSample, Fit
from lmkiln.tasks.tag.columns import Form, Layout, as_list, find_layout, marks_entities
from lmkiln.tasks.tag.conll import CONLLU_COLUMNS, Columns
from lmkiln.tasks.tag.spans import from_label_studio
from lmkiln.tasks.tag.tags import OUTSIDE
from lmkiln.util.errors import InputError

_ON_LINES = "a word and its tag on each line"


def recognise(sample: FileSample) -> Claim | None:
    """Lines of words and tags would pass for text or for a table of classes, so other tasks must refuse them.

    A text with spans is not refused, because the text alone can be rightly trained on.
    """
    if (columns := Columns.of(sample.lines)) and (claim := _claim_on_lines(columns, sample.lines)):
        return claim
    rows = [row._replace(fields=from_label_studio(row.fields)) for row in sample.rows]
    layout = _layout_of(rows)
    if not layout:
        return None
    if layout.form == Form.SPANS:
        has_spans = any(as_list(row.fields.get(layout.tags)) for row in rows)
        return Claim(Fit.PLAIN, "texts with marked spans") if has_spans else Claim(Fit.POSSIBLE)
    if layout.form == Form.WORD:
        is_sure = _are_entities([row.fields.get(layout.tags) for row in rows])
        return Claim(Fit.EXCLUSIVE, _ON_LINES) if is_sure else Claim(Fit.POSSIBLE)
    pairs = [[_items(row.fields.get(name)) for name in (layout.words, layout.tags)] for row in rows]
    if 2 * sum(len(words) == len(tags) > 1 for words, tags in pairs) <= len(pairs):
        return None
    return Claim(Fit.PLAIN, "words with a tag for each")


def _claim_on_lines(columns: Columns, lines: Sequence[str]) -> Claim | None:
    if columns.names == CONLLU_COLUMNS and any(line.startswith("1\t") for line in lines) and "" in lines:
        return Claim(Fit.EXCLUSIVE, "words and their tags in CoNLL-U")
    rows = [row for number, line in enumerate(lines, 1) if (row := columns.row(line, number))]
    filled = [row for row in rows if row.fields]
    layout = _layout_of(filled)
    if not layout or layout.form != Form.WORD:
        return None
    words = [row.fields[layout.words] for row in filled]
    tags = [row.fields[layout.tags] for row in filled]
    # Parts of speech could be any classes of words, except that these words make sentences.
    sentences = sum(
        a.fields.get(layout.words) in (".", "!", "?", "。", "।") and not b.fields for a, b in pairwise(rows)
    )
    has_few_tags = 1 < len(set(tags)) < len(set(words)) and 3 * len(set(tags)) < len(tags)
    if _are_entities(tags) or (sentences >= 3 and has_few_tags):
        return Claim(Fit.EXCLUSIVE, _ON_LINES)
    return Claim(Fit.POSSIBLE) if has_few_tags else None


def _layout_of(rows: list[Row]) -> Layout | None:
    try:
        return find_layout(Table("", rows), None, None)
    except InputError:
        return None


def _are_entities(tags: Sequence[object]) -> bool:
    """Classes such as B and E, or S-type and M-type, have no O among them."""
    return marks_entities(tags) and 4 * tags.count(OUTSIDE) > len(tags) and any("-" in str(tag) for tag in tags)


def _items(value: object) -> list[object]:
    found = as_list(value)
    return found if isinstance(found, list) else list(str(value).split())
