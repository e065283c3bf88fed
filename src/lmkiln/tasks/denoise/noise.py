"""A denoising model's source and target: a pure function of the text's ids and a key."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmkiln.data.tokenizers.words import Words

SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_LONGEST_USUAL_WORD = 8  # In tokens. Text with longer ones has no spaces, so there a token counts as a word.

Pair = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Infilling:
    """Noises text as BART does: each span of words becomes one mask, and the target is the whole text."""

    words: Words
    mask_id: int
    rate: float
    mean_span: float
    shuffle_sentences: bool

    def __call__(self, ids: list[int], key: Sequence[int]) -> Pair:
        generator = np.random.default_rng(list(key))
        text = np.array(ids)
        if self.shuffle_sentences:
            sentences = self.words.sentences(text)
            text = np.concatenate([sentences[number] for number in generator.permutation(len(sentences))])
        starts = np.flatnonzero(self.words.starts(text)).tolist()
        if len(text) > _LONGEST_USUAL_WORD * len(starts):
            starts = list(range(len(text)))
        bounds = [*starts, len(text)]
        tokens = text.tolist()
        source: list[int] = []
        done = 0
        for first, last in _spans(len(starts), self.rate, self.mean_span, len(starts), generator):
            source += [*tokens[done : bounds[first]], self.mask_id]
            done = bounds[last]
        return source + tokens[done:], ids


@dataclass(frozen=True)
class SpanCorruption:
    """Noises text as T5 does: each span of tokens becomes a sentinel, and the target is each sentinel and its span."""

    sentinels: Sequence[int]
    rate: float
    mean_span: float

    def __call__(self, ids: list[int], key: Sequence[int]) -> Pair:
        spans = _spans(len(ids), self.rate, self.mean_span, len(self.sentinels), np.random.default_rng(list(key)))
        source: list[int] = []
        target: list[int] = []
        done = 0
        for sentinel, (first, last) in zip(self.sentinels, spans, strict=False):
            source += [*ids[done:first], sentinel]
            target += [sentinel, *ids[first:last]]
            done = last
        return source + ids[done:], target


def _spans(count: int, rate: float, mean: float, most: int, generator: np.random.Generator) -> list[tuple[int, int]]:
    """Returns up to `most` spans of Poisson lengths, which cover `rate` of `count` places and at least one.

    No two touch.
    """
    covered = min(count, max(1, int(rate * count + generator.random())))
    ends = np.cumsum(np.maximum(1, generator.poisson(mean, covered)))
    ends = np.append(ends[ends < covered][: min(most - 1, count - covered)], covered)
    skipped = np.sort(generator.choice(count - covered + 1, len(ends), replace=False))
    return list(zip((skipped + np.append(0, ends[:-1])).tolist(), (skipped + ends).tolist(), strict=True))
