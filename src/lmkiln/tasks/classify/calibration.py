"""Finds from validation logits how to make a classifier's confidences honest, and each label's threshold."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LARGEST_SCALE = 100
_BISECTIONS = 14  # They find the scale to a twentieth of a percent.
# A label with so many examples in validation gets a cut midway between its own and the shared one. Of 0 to 30, this
# gave the best macro F1 for a linear model on GoEmotions, when fitted on 200 or 1,000 rows and scored on others.
_PRIOR_EXAMPLES = 2


class Calibration(NamedTuple):
    """The saved model gives `scale * (logits - cuts)`, or with no bias in its last layer `scale * logits`."""

    scale: float
    cuts: np.ndarray | None = None  # For each of several labels, the logit above which it is given.


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def cross_entropy(logits: np.ndarray, right: np.ndarray) -> float:
    """Returns the summed loss, for each row's class or for its row of 0 and 1."""
    logits = logits.astype(np.float64)
    if right.ndim == 2:
        return float((np.logaddexp(0, logits) - logits * right).sum())
    logits -= logits.max(1, keepdims=True)
    return float((np.log(np.exp(logits).sum(1)) - logits[np.arange(len(right)), right]).sum())


def calibrate_classes(logits: np.ndarray, right: np.ndarray) -> Calibration:
    """Scales the logits by the temperature with the least loss (Guo et al., 2017). No prediction changes."""
    of_right = logits[np.arange(len(right)), right].sum(dtype=np.float64)
    return Calibration(_best_scale(lambda scale: (softmax(scale * logits) * logits).sum(dtype=np.float64) - of_right))


def calibrate_labels(logits: np.ndarray, right: np.ndarray, can_shift: bool) -> Calibration:
    """Finds each label's cut with the best F1, and then the scale with the least loss.

    A rare label's own best cut is mostly chance, so it is drawn towards the one that is best for all labels together.
    """
    shared = _best_cut(logits.ravel(), right.ravel())
    own = np.array([_best_cut(*column) for column in zip(logits.T, right.T, strict=True)])
    examples = right.sum(0)
    cuts = shared + (own - shared) * examples / (examples + _PRIOR_EXAMPLES)
    saved = logits - cuts if can_shift else logits
    return Calibration(_best_scale(lambda scale: ((sigmoid(scale * saved) - right) * saved).sum()), cuts)


def _best_cut(logits: np.ndarray, right: np.ndarray) -> float:
    """Returns the cut with the highest F1, midway between two of the logits."""
    order = np.argsort(-logits)
    falling = logits[order].astype(np.float64)
    below = np.append(falling[1:], falling[-1] - 2)
    f1 = 2 * right[order].cumsum() / (np.arange(1, len(right) + 1) + right.sum())
    best = np.where(below < falling, f1, -1).argmax()  # No cut can part equal logits.
    return float((falling[best] + below[best]) / 2)


def _best_scale(slope: Callable[[float], float]) -> float:
    """Returns the scale at which the summed loss, whose `slope` is given, is least.

    Its logarithm has a standard normal prior, or a validation without errors would make every answer certain.
    """
    low = -math.log(_LARGEST_SCALE)
    high = -low
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        scale = math.exp(middle)
        if scale * slope(scale) + middle > 0:
            high = middle
        else:
            low = middle
    return math.exp((low + high) / 2)
