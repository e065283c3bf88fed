"""From a corpus to a file of the neighbours that are paraphrases."""

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from statistics import fmean
from typing import Any, BinaryIO

from lmkiln.config.commands import MineOptions
from lmkiln.config.languages import same_language
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import locate
from lmkiln.mining.neighbours import index_kind, nearest
from lmkiln.mining.passages import Passage, Passages, split
from lmkiln.mining.vectors import embed
from lmkiln.util import machine
from lmkiln.util.errors import InputError

_ENGLISH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# These two are those of MUSS (Martin et al. 2022).
_NEIGHBOURS = 8
_LEAST_DIFFERENCE = 0.2


def mine(corpus: Corpus, excluded: Corpus | None, options: MineOptions, output: BinaryIO) -> dict[str, Any]:
    """Writes the corpus's paraphrase pairs to `output` as JSON Lines, and returns the counts."""
    reporter = corpus.reporter
    is_english = same_language(options.language, "en")
    place = locate(options.model or (_ENGLISH_MODEL if is_english else _MULTILINGUAL_MODEL), "model")
    with closing(split(corpus, excluded, options)) as passages:
        if len(passages) < 2:
            raise InputError(
                f"{corpus.about} has too few sentences to compare: {passages.counts or 'none'}.\n"
                "Check what is read with `lmkiln records`, and see --min-length and --max-length."
            )
        if passages.documents == 1 and not options.same_document:
            reporter.notice("The text is one document, so pairs may come from within it. See --data.documents.")
            options = options.model_copy(update={"same_document": True})
        vectors = embed(passages, place, options.device, reporter)
        kind = index_kind(vectors, options.memory or machine.memory_limit() // 2)
        counts = Counter[str]()
        for pair in _pairs(passages, nearest(vectors, kind, reporter), options, counts):
            output.write(json.dumps(pair, ensure_ascii=False).encode() + b"\n")
    found = counts.pop("kept", 0)
    return {"out": options.out, "pairs": found, "rejected": dict(counts), "passages": passages.counts, "index": kind}


def _pairs(
    passages: Passages,
    neighbours: Iterator[tuple[int, list[tuple[int, float]]]],
    options: MineOptions,
    counts: Counter[str],
) -> Iterator[dict[str, Any]]:
    """Yields the pairs that pass the filters, and counts the others by reason.

    A pair that each of its sides finds is given once, with the longer side as the complex one.
    """
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE pairs (first, second, PRIMARY KEY (first, second)) WITHOUT ROWID")
        for number, found in neighbours:
            if not found or found[0][1] > options.distance:
                continue
            query = passages[number]
            candidates = ((other, passages[other], distance) for other, distance in found)
            apart = list(islice((x for x in candidates if _are_apart(query, x[1], options)), _NEIGHBOURS))
            for other, passage, distance in apart:
                if distance > options.distance:
                    continue
                reason = _fault(query.text, passage.text)
                if not reason and distance > options.margin * fmean(each[2] for each in apart):
                    reason = "margin"
                if reason:
                    counts[reason] += 1
                elif seen.execute("INSERT OR IGNORE INTO pairs VALUES (?, ?)", sorted((number, other))).rowcount:
                    counts["kept"] += 1
                    simple, complex_ = sorted((query.text, passage.text), key=len)
                    yield {"complex": complex_, "simple": simple, "distance": round(distance, 4)}


def _are_apart(one: Passage, other: Passage, options: MineOptions) -> bool:
    """Tells whether two passages may be paired: they are of different documents, or if allowed share no sentence."""
    if one.document != other.document:
        return True
    return options.same_document and (one.last < other.first or other.last < one.first)


def _fault(one: str, other: str) -> str | None:
    """Returns why two texts are copies rather than paraphrases, or None."""
    from rapidfuzz.distance import Levenshtein

    shorter, longer = sorted((re.sub(r"\W+", " ", text.casefold()).strip() for text in (one, other)), key=len)
    if shorter in longer:
        return "contained"
    if Levenshtein.normalized_distance(shorter, longer) < _LEAST_DIFFERENCE:
        return "too_alike"
    # Two runs cut from copies of one text: the end of one is the start of the other.
    size = len(shorter) // 2
    for first, second in ((shorter, longer), (longer, shorter)):
        start = first.find(second[:size], 1)
        if start > 0 and second.startswith(first[start:]):
            return "overlapping"
    return None
