"""Scores a finished model on pairs: by searching a corpus, or by how well its cosines follow their scores."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.tasks.embed.embedder import Embedder
from lmkiln.tasks.embed.metrics import Ranking, correlations, unit_length
from lmkiln.tasks.embed.reader import TextPair
from lmkiln.tasks.prediction import lines_of
from lmkiln.util.errors import InputError

Scores = tuple[dict[str, float], dict[str, int]]  # The metrics, and the counts of what they are over.
_AT_ONCE = 4096  # Texts, whose vectors are then dropped.


def pair_scores(embedder: Embedder, pairs: Sequence[TextPair]) -> Scores:
    """Returns the correlations of the pairs' cosines with their scores."""
    modules = embedder.modules
    cosines = []
    for portion in portions(pairs, _AT_ONCE, lambda pair: len(pair.passage)):
        firsts = embedder.vectors([pair.queries[0] for pair in portion], modules.query_prompt)
        seconds = embedder.vectors([pair.passage for pair in portion], modules.document_prompt)
        cosines += (unit_length(firsts) * unit_length(seconds)).sum(1).tolist()
    return correlations(cosines, [pair.score for pair in pairs]), {"examples": len(pairs)}


def search_scores(embedder: Embedder, pairs: Sequence[TextPair], corpus: Corpus | None) -> Scores:
    """Has each query search the corpus and all the pairs' passages. A pair's score is how relevant its passage is."""
    relevance = defaultdict[str, dict[Hashable, float]](dict)
    for pair in pairs:
        gain = 1.0 if math.isnan(pair.score) else pair.score
        for query in pair.queries if gain > 0 else ():
            relevance[query][_name_of(pair.passage)] = gain
    if not relevance:
        raise InputError("No pair has a score above 0, so no query has a passage to find. Leave out --corpus.")

    def vectors(texts: Sequence[str], prompt: str) -> np.ndarray:
        found = embedder.vectors(texts, prompt)
        return found if embedder.modules.compares_by_dot_product else unit_length(found)

    ranking = Ranking(vectors(list(relevance), embedder.modules.query_prompt))
    for portion in portions(_distinct_passages(pairs, corpus), _AT_ONCE, len):
        ranking.add(list(map(_name_of, portion)), vectors(portion, embedder.modules.document_prompt))
    return ranking.metrics(list(relevance.values())), {"queries": len(relevance), "passages": len(ranking)}


def _distinct_passages(pairs: Sequence[TextPair], corpus: Corpus | None) -> Iterator[str]:
    """Yields the corpus's passages, and then those of the pairs that it lacks. None comes twice."""
    seen = set[bytes]()

    def is_new(text: str) -> bool:
        count = len(seen)
        seen.add(_name_of(text))
        return len(seen) > count

    if corpus:
        left_out = 0
        for record in lines_of(corpus):
            if not record.dropped and is_new(record.texts[0]):
                yield record.texts[0].strip()
            else:
                left_out += 1
        if not seen:
            raise InputError(f"The corpus {corpus.about} has no passages. Check it with `lmkiln records`.")
        if left_out:
            corpus.reporter.notice(f"Passages of the corpus that are repeats or have no text: {left_out:,}.")
    in_corpus = len(seen)
    yield from filter(is_new, (text for pair in pairs for text in (pair.passage, *pair.negatives)))
    if corpus and len(seen) > in_corpus:
        corpus.reporter.notice(f"Passages that the corpus lacks: {len(seen) - in_corpus:,}. They are searched too.")


def _name_of(passage: str) -> bytes:
    """A passage is known by its words, however they are spaced."""
    return hashlib.blake2b(" ".join(passage.split()).encode(), digest_size=12).digest()
