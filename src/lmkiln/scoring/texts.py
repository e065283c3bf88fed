"""BLEU and chrF, which are sacreBLEU's, and ROUGE, which gives rouge-score's figures."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from lmkiln.config.languages import base_language
from lmkiln.config.limits import MAX_DOCUMENT_CHARACTERS
from lmkiln.scoring.simplicity import sari, surface_figures
from lmkiln.util.errors import InputError

# sacreBLEU's own choices for Japanese and Korean need MeCab.
_BLEU_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "ko", "th", "lo", "km", "my", "bo"), "char")}
_HAN = re.compile(r"[\u3400-\u9fff]")
_OTHER_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")  # Thai to Burmese, Khmer, and kana.
_LINES_LOOKED_AT = 1000
_ROUGE_WORD = re.compile(
    r"[\u2e80-\ua4cf]|(?:[^\W_\u2e80-\ua4cf]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e])+"
)
MAIN_FIGURE = {"bleu": "bleu", "chrf": "chrf", "rouge": "rouge_l", "sari": "sari"}


def text_metrics(
    names: Iterable[str],
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str | None = None,
    sources: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Returns the named metrics, from 0 to 100. `references[i]` holds the alternatives for hypothesis i."""
    if not hypotheses:
        raise InputError("There is nothing to score: the files have no lines.")
    for number, texts in enumerate(zip(hypotheses, references, sources or hypotheses, strict=True), 1):
        hypothesis, wanted, source = texts
        if max(map(len, (hypothesis, source, *wanted))) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"Line {number} is longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for a text that is "
                "scored. Give each sentence or document a line of its own."
            )
    scores: dict[str, Any] = {}
    for name in names:
        if name == "sari":
            if sources is None:
                raise InputError("SARI compares each output with its input too. Give that file with --sources.")
            scores |= sari(sources, hypotheses, references) | surface_figures(sources, hypotheses)
            scores |= _sacre("bleu", hypotheses, references, language)  # Deleting too much raises SARI, and lowers it.
        elif name == "rouge":
            scores |= _rouge(hypotheses, references)
        else:
            scores |= _sacre(name, hypotheses, references, language)
    return scores


def _sacre(
    name: str, hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str | None
) -> dict[str, Any]:
    """Returns sacreBLEU's "bleu" or "chrf", with its signature."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    metric = CHRF() if name == "chrf" else BLEU(force=True, tokenize=_bleu_tokenizer(language, references))
    score = metric.corpus_score(hypotheses, list(zip(*references, strict=True))).score
    return {name: score, f"{name}_signature": str(metric.get_signature())}


def _bleu_tokenizer(language: str | None, references: Sequence[Sequence[str]]) -> str:
    """With no language, the references' script decides. Split at spaces, a line of Chinese would be one word."""
    if language:
        return _BLEU_TOKENIZERS.get(base_language(language), "13a")
    text = "".join(wanted[0] for wanted in references[:_LINES_LOOKED_AT])
    han = len(_HAN.findall(text))
    others = len(_OTHER_UNSPACED.findall(text))
    if 2 * (han + others) <= sum(map(str.isalpha, text)):
        return "13a"
    return "zh" if han > 10 * others else "char"


class _AnyScript:
    """Splits words of any script. rouge-score's own tokenizer throws away all but ASCII; on English, the two agree."""

    def tokenize(self, text: str) -> list[str]:
        return _ROUGE_WORD.findall(text.lower())


def _rouge(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Returns the mean F1 of each kind of ROUGE, with each line's best reference, and no stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    names = {"rouge1": "rouge_1", "rouge2": "rouge_2"}
    scorer = RougeScorer(list(names), tokenizer=_AnyScript())
    lines = [scorer.score_multi(list(wanted), found) for found, wanted in zip(hypotheses, references, strict=True)]
    scores = {ours: 100 * fmean(line[theirs].fmeasure for line in lines) for theirs, ours in names.items()}
    best = (max(_rouge_l(found, each) for each in wanted) for found, wanted in zip(hypotheses, references, strict=True))
    return scores | {"rouge_l": 100 * fmean(best)}


def _rouge_l(hypothesis: str, reference: str) -> float:
    """Returns the F1 of the longest common subsequence of words.

    rouge-score fills a table with a cell for each pair of words, which two long documents don't have the memory for.
    Here one row of that table is the bits of an integer.
    """
    shorter, longer = sorted(map(_AnyScript().tokenize, (hypothesis, reference)), key=len)
    places: dict[str, int] = {}
    for place, word in enumerate(shorter):
        places[word] = places.get(word, 0) | 1 << place
    ones = (1 << len(shorter)) - 1
    row = ones
    for word in longer:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & ones
    common = len(shorter) - row.bit_count()
    return 2 * common / (len(shorter) + len(longer)) if common else 0.0
