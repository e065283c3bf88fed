"""Entities that are marked by their characters, as doccano, Label Studio, Prodigy and spaCy export them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lmkiln.data.reading.rows import Unusable
from lmkiln.tasks.tag.tags import OUTSIDE, Entity, in_bio
from lmkiln.tasks.tag.words import Words

_STARTS = ("start", "start_offset", "start_char", "begin")
_ENDS = ("end", "end_offset", "end_char")
_TYPES = ("label", "labels", "type", "entity", "entity_group", "tag")


class Span(NamedTuple):
    start: int
    end: int
    type: str


class Marked(NamedTuple):
    """A text's words with their tags, and what was lost on the way from its spans."""

    words: Words
    tags: list[str]
    has_overlaps: bool
    has_split_words: bool


def is_span(item: Any) -> bool:
    """Tells whether an item of a list has the form of a span."""
    if isinstance(item, dict):
        return _first(item, _STARTS) is not None and _first(item, _ENDS) is not None and bool(_first(item, _TYPES))
    return isinstance(item, list) and [type(each) for each in item[:3]] == [int, int, str]


def from_label_studio(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a task of Label Studio's full export as its short export has it, and any other row as it is."""
    data = fields.get("data")
    annotations = fields.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return fields
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    if not done:
        return {**data, "spans": [], "answer": "ignore"}
    chosen = next((each for each in done if each.get("ground_truth")), done[-1])
    results = chosen.get("result")
    if not isinstance(results, list):
        return {**data, "spans": results}
    # Other results are relations, or choices about the whole text.
    values = [each.get("value") for each in results if isinstance(each, dict)]
    return {**data, "spans": [value for value in values if isinstance(value, dict) and "labels" in value]}


def marked(text: str, items: list[Any]) -> Marked:
    """Returns the text's words and tags. Of spans that overlap, the longest is kept. Raises Unusable."""
    spans = set(_spans(text, items))
    is_taken = np.zeros(len(text), bool)
    kept = []
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        if not is_taken[span.start : span.end].any():
            is_taken[span.start : span.end] = True
            kept.append(span)
    whole = Words.of_text(text)
    words = whole.split_at(edge for span in kept for edge in (span.start, span.end))
    starts = np.ascontiguousarray(words.offsets[:, 0])
    entities = [Entity(span.type, *np.searchsorted(starts, [span.start, span.end]).tolist()) for span in kept]
    tags = in_bio([entity for entity in entities if entity.start < entity.stop], len(starts))
    return Marked(words, tags, len(kept) < len(spans), len(starts) > len(whole.offsets))


def _spans(text: str, items: list[Any]) -> Iterator[Span]:
    """Yields the spans, counted in characters."""
    spans = list(map(_span, items))
    quotes = [item.get("text") if isinstance(item, dict) else None for item in items]
    if _first_misquoted(text, spans, quotes):
        # A tool in a browser may count as JavaScript does, where an emoji is two characters.
        units = np.cumsum(1 + (np.frombuffer(text.encode("utf-32-le"), "<u4") > 0xFFFF))
        places = np.searchsorted(units, [span[:2] for span in spans], "right").tolist()
        recounted = [Span(start, end, span.type) for (start, end), span in zip(places, spans, strict=True)]
        if _first_misquoted(text, recounted, quotes):
            raise Unusable(_first_misquoted(text, spans, quotes))
        spans = recounted
    for span in spans:
        if not 0 <= span.start < span.end <= len(text):
            raise Unusable(f"the span from {span.start} to {span.end} is not within the {len(text):,} characters")
        if span.type != OUTSIDE:
            yield span


def _first_misquoted(text: str, spans: list[Span], quotes: list[Any]) -> str | None:
    """Describes the first span whose offsets don't give the text that it says it marks."""
    for span, quote in zip(spans, quotes, strict=True):
        found = text[span.start : span.end]
        # Label Studio writes a line break in a quote as a backslash and an n.
        if isinstance(quote, str) and found.replace("\\n", " ").split() != quote.replace("\\n", " ").split():
            return f"the span from {span.start} to {span.end} should be {quote[:40]!r}, but is {found[:40]!r}"
    return None


def _span(item: Any) -> Span:
    if is_span(item):
        start, end, kind = (
            [_first(item, names) for names in (_STARTS, _ENDS, _TYPES)] if isinstance(item, dict) else item[:3]
        )
        if isinstance(kind, list):
            kind = kind[0]
        if type(start) is int and type(end) is int and isinstance(kind, str | int) and str(kind).strip():
            return Span(start, end, str(kind).strip())
    raise Unusable(f"{str(item)[:60]} is no span, which has a start, an end and a label")


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
