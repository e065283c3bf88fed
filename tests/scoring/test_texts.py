import pytest
from rouge_score.rouge_scorer import RougeScorer

from lmkiln.scoring.texts import text_metrics


def test_rouge_is_rouge_scores_on_english():
    found = "The cat's on the mat, 2 times."
    wanted = "A cat sat on the_mat 2 times!"
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(wanted, found)
    scores = text_metrics(["rouge"], [found], [["nothing alike", wanted]])
    assert list(scores.values()) == pytest.approx([100 * score.fmeasure for score in expected.values()])


def test_rouge_reads_other_scripts():
    assert text_metrics(["rouge"], ["बिल्ली बगीचे में"], [["बिल्ली घर में"]])["rouge_1"] == pytest.approx(200 / 3)


def test_bleu_splits_chinese_by_character():
    scores = text_metrics(["bleu"], ["猫在花园里看见狗"], [["猫在花园里看见鸟"]], "zh")
    assert 50 < scores["bleu"] < 100 and "tok:zh" in scores["bleu_signature"]
