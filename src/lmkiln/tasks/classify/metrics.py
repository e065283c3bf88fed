"""How well predicted classes or scores agree with the right ones."""

import numpy as np


def class_metrics(predicted: np.ndarray, right: np.ndarray, classes: int) -> dict[str, float]:
    """Returns the accuracy, F1 and Matthews correlation.

    With two classes, F1 is that of the second. With more, it is the mean over those that occur.
    """

    def per_class(labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels.astype(np.int64), minlength=classes).astype(float)

    hits = per_class(right[predicted == right])
    guessed = per_class(predicted)
    present = per_class(right)
    count = float(len(right))
    f1 = 2 * hits / np.maximum(guessed + present, 1)
    spread = np.sqrt((count**2 - guessed @ guessed) * (count**2 - present @ present))
    return {
        "accuracy": float(hits.sum() / count),
        "f1": float(f1[1] if classes == 2 else f1[guessed + present > 0].mean()),
        "matthews": float((hits.sum() * count - guessed @ present) / spread) if spread else 0.0,
    }


def score_metrics(predicted: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """Returns the Pearson and Spearman correlations, and the mean squared error."""
    predicted = predicted.astype(np.float64)  # The squares of large or tiny scores don't fit fp32.
    right = right.astype(np.float64)
    return {
        "pearson": _correlation(predicted, right),
        "spearman": _correlation(_ranks(predicted), _ranks(right)),
        "mse": float(np.mean((predicted - right) ** 2)),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns each value's rank. Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.take(np.cumsum(counts) - (counts - 1) / 2, which)
