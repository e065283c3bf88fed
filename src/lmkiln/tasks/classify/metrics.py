"""How well predicted classes or scores agree with the right ones."""

import numpy as np


class ClassCounts:
    """Counts for each class how often it is predicted, how often it is right, and how often both."""

    def __init__(self, classes: int) -> None:
        self.hits, self.guessed, self.present = np.zeros((3, classes), np.int64)
        self.rows = 0
        self._right_rows = 0

    def add_classes(self, predicted: np.ndarray, right: np.ndarray) -> None:
        """Takes the number of each row's class."""
        is_right = predicted == right
        for counts, classes in ((self.hits, right[is_right]), (self.guessed, predicted), (self.present, right)):
            counts += np.bincount(classes, minlength=len(counts))
        self.rows += len(right)
        self._right_rows += int(is_right.sum())

    def add_label_sets(self, predicted: np.ndarray, right: np.ndarray) -> None:
        """Takes masks of [rows, classes]."""
        self.hits += (predicted & right).sum(0)
        self.guessed += predicted.sum(0)
        self.present += right.sum(0)
        self.rows += len(right)
        self._right_rows += int((predicted == right).all(1).sum())

    def by_class(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each class's precision, recall and F1. One that is not defined is 0."""
        return (
            self.hits / np.maximum(self.guessed, 1),
            self.hits / np.maximum(self.present, 1),
            2 * self.hits / np.maximum(self.guessed + self.present, 1),
        )

    def class_metrics(self) -> dict[str, float]:
        """Returns the accuracy, F1 and Matthews correlation.

        With two classes, F1 is that of the second. With more, it is the mean over those that occur.
        """
        guessed = self.guessed.astype(float)
        present = self.present.astype(float)
        count = float(self.rows)
        _, _, f1 = self.by_class()
        spread = np.sqrt((count**2 - guessed @ guessed) * (count**2 - present @ present))
        return {
            "accuracy": self._right_rows / count,
            "f1": float(f1[1] if len(f1) == 2 else f1[guessed + present > 0].mean()),
            "matthews": float((self._right_rows * count - guessed @ present) / spread) if spread else 0.0,
        }

    def label_set_metrics(self) -> dict[str, float]:
        """Returns the F1 of all labels together, the mean of each one's, and the share of rows that are all right."""
        _, _, f1 = self.by_class()
        return {
            "micro_f1": float(2 * self.hits.sum() / max(1, self.guessed.sum() + self.present.sum())),
            "macro_f1": float(f1.mean()),
            "exact_match": self._right_rows / self.rows,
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
