"""SARI (Xu et al. 2016) over a whole corpus, and the figures that show whether it was earned."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np

Grams = Counter[tuple[str, ...]]
_ORDERS = (1, 2, 3, 4)
_WORD = re.compile(r"[^\W_]+(?:['’.,-][^\W_]+)*")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bSt)[.!?][\"'”’)]*\s+(?![a-z])")
_VOWELS = re.compile(r"[aeiouy]+")
_SILENT_E = re.compile(r"(?:[^aeiouyl]e|[aeiouyl]le|[^aeiouytdl]ed|[aeiouyl]led|[^aeiouycgshxzl]es|[aeiouy]les)$")


def sari(sources: Sequence[str], hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Returns SARI and its three parts, each an F1 from 0 to 100 over the whole corpus's n-grams."""
    totals = sum(map(_counts, sources, hypotheses, map(tuple, references)), np.zeros((3, len(_ORDERS), 3)))
    system, reference, correct = np.moveaxis(totals, 2, 0)
    add, keep, delete = (200 * correct / np.maximum(1, system + reference)).mean(1).tolist()
    return {"sari": (add + keep + delete) / 3, "sari_add": add, "sari_keep": keep, "sari_delete": delete}


@lru_cache(maxsize=2**15)  # A search scores the same outputs again and again.
def _counts(source: str, hypothesis: str, references: tuple[str, ...]) -> np.ndarray:
    """Counts one line's n-grams, as [add, keep, delete] x [order] x [the system's, the references', both's]."""
    words = [_words(text) for text in (source, hypothesis, *references)]
    counts = np.zeros((3, len(_ORDERS), 3))
    for order in _ORDERS:
        original, system = (_grams([each] * len(references), order) for each in words[:2])
        wanted = _grams(words[2:], order)
        added = [Counter(each.keys() - original.keys()) for each in (system, wanted)]
        operations = (added, (original & system, original & wanted), (original - system, original - wanted))
        counts[:, order - 1] = [(ours.total(), theirs.total(), (ours & theirs).total()) for ours, theirs in operations]
    return counts


def _words(text: str) -> list[str]:
    return str(_tokenizer()(text.lower())).split()


@lru_cache
def _tokenizer() -> Callable[[str], str]:
    from sacrebleu.metrics.bleu import BLEU

    tokenize: Callable[[str], str] = BLEU(tokenize="13a").tokenizer
    return tokenize


def _grams(texts: Sequence[list[str]], order: int) -> Grams:
    return Counter(gram for words in texts for gram in zip(*(words[n:] for n in range(order)), strict=False))


def compression(sources: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Returns the mean ratio of an output's characters to its source's."""
    pairs = zip(map(str.strip, sources), map(str.strip, hypotheses), strict=True)
    return fmean([len(hypothesis) / len(source) for source, hypothesis in pairs if source] or [0])


def surface_figures(sources: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """Returns the outputs' reading grade, their compression, and the share that are copies of their source."""
    return {
        "fkgl": fkgl(hypotheses),
        "compression": compression(sources, hypotheses),
        "copies": fmean(a.strip() == b.strip() for a, b in zip(sources, hypotheses, strict=True)),
    }


def fkgl(texts: Sequence[str]) -> float:
    """Returns the Flesch-Kincaid grade (Kincaid et al. 1975), with English syllables estimated from spelling."""
    words = [word for text in texts for word in _WORD.findall(text.lower())]
    sentences = sum(bool(_WORD.search(part)) for text in texts for part in _SENTENCE_END.split(text))
    syllables = sum(max(1, len(_VOWELS.findall(word)) - bool(_SILENT_E.search(word))) for word in words)
    return max(0, 0.39 * len(words) / sentences + 11.8 * syllables / len(words) - 15.59) if words else 0.0
