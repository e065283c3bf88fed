"""BLEU and chrF, which are sacreBLEU's, and ROUGE, which is rouge-score's."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from lmkiln.errors import InputError
from lmkiln.scoring.simplicity import sari, surface_figures

# sacreBLEU's own choices for Japanese and Korean need MeCab.
_BLEU_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char", "th": "char"}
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
    """`references[i]` holds the alternatives for hypothesis i. Scores run from 0 to 100."""
    if not hypotheses:
        raise InputError("There is nothing to score: the files have no lines.")
    scores: dict[str, Any] = {}
    for name in names:
        if name == "sari":
            if sources is None:
                raise InputError("SARI compares each output with its input too. Give that file with --sources.")
            scores |= sari(sources, hypotheses, references) | surface_figures(sources, hypotheses)
            name = "bleu"  # Deleting too much raises SARI, and lowers this.
        scores |= _rouge(hypotheses, references) if name == "rouge" else _sacre(name, hypotheses, references, language)
    return scores


def _sacre(
    name: str, hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str | None
) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    metric = CHRF() if name == "chrf" else BLEU(force=True, tokenize=_BLEU_TOKENIZERS.get((language or "")[:2], "13a"))
    score = metric.corpus_score(hypotheses, list(zip(*references, strict=True))).score
    return {name: score, f"{name}_signature": str(metric.get_signature())}


class _AnyScript:
    """rouge-score's own tokenizer throws away all but ASCII. On English, this gives the same words."""

    def tokenize(self, text: str) -> list[str]:
        return _ROUGE_WORD.findall(text.lower())


def _rouge(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """The mean F1, with each line's best reference, and no stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    names = {"rouge1": "rouge_1", "rouge2": "rouge_2", "rougeL": "rouge_l"}
    scorer = RougeScorer(list(names), tokenizer=_AnyScript())
    lines = [scorer.score_multi(list(wanted), found) for found, wanted in zip(hypotheses, references, strict=True)]
    return {ours: 100 * fmean(line[theirs].fmeasure for line in lines) for theirs, ours in names.items()}
