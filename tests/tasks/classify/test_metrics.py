import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from lmkiln.tasks.classify.metrics import ClassCounts, score_metrics


def class_metrics(predicted, right, classes):
    counts = ClassCounts(classes)
    for part in (slice(2), slice(2, None)):
        counts.add_classes(predicted[part], right[part])
    return counts.class_metrics()


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_are_scikit_learns(classes):
    choices = np.random.default_rng(classes)
    right = choices.integers(0, classes, 200)
    predicted = np.where(choices.random(200) < 0.6, right, choices.integers(0, classes, 200))
    expected = {
        "accuracy": metrics.accuracy_score(right, predicted),
        "f1": metrics.f1_score(right, predicted, average="binary" if classes == 2 else "macro"),
        "matthews": metrics.matthews_corrcoef(right, predicted),
    }
    assert class_metrics(predicted, right, classes) == pytest.approx(expected)


def test_correlations_are_scipys_with_ties():
    choices = np.random.default_rng(0)
    right = choices.integers(0, 6, 100).astype(float)
    predicted = (right + choices.normal(size=100)).round(1)
    found = score_metrics(predicted, right)
    assert found["pearson"] == pytest.approx(stats.pearsonr(predicted, right)[0])
    assert found["spearman"] == pytest.approx(stats.spearmanr(predicted, right)[0])


def test_a_constant_prediction_scores_zero():
    right = np.array([0, 1, 1])
    assert class_metrics(np.zeros(3, int), right, 2)["matthews"] == score_metrics(np.ones(3), right)["pearson"] == 0
