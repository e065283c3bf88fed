"""Finds how readily a model should mark an entity.

Most words are in no entity, so a model that is unsure says O, and misses more than it gets wrong. Lowering the O
output's bias trades some precision for recall. Each validation scores a few such shifts, at no cost in passes.
"""

import math

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.base import Example, Metrics
from lmkiln.tasks.tag.metrics import TagScores
from lmkiln.tasks.tag.tags import OUTSIDE, Tags

# These are estimates. A larger shift would mark words that the model gives under a tenth of a chance.
_SHIFTS = (0.0, 0.5, 1.0, 1.5, 2.0)
_FEWEST_ENTITIES = 10
_NOISE = 0.4  # Over the root of the entities, it is how much chance changes F1 between shifts that differ by one.


class ShiftedScores:
    """Scores a model's logits as they are, and if it `may_shift` with each of the shifts too."""

    def __init__(self, tags: Tags, may_shift: bool) -> None:
        self._names = tags.names
        self._is_outside = np.array(tags.names) == OUTSIDE
        shifts = _SHIFTS if may_shift and tags.mark_entities else _SHIFTS[:1]
        self._scores = {shift: TagScores(tags.mark_entities) for shift in shifts}
        self._losses = dict.fromkeys(shifts, 0.0)
        self._targets = 0

    def add(self, example: Example, logits: np.ndarray) -> None:
        """Takes a window's logits, [tokens, tags]."""
        positions = np.flatnonzero(example["labels"] != NO_TARGET)
        self._targets += len(positions)
        window = example["window"]
        for shift, scores in self._scores.items():
            shifted = logits - shift * self._is_outside
            predicted = [self._names[number] for number in shifted[example["first_tokens"]].argmax(1)]
            scores.add(window["text"], window["number"], window["count"], example["tags"], predicted)
            if shift:
                right = shifted[positions, example["labels"][positions]]
                self._losses[shift] += float((np.logaddexp.reduce(shifted[positions], 1) - right).sum())

    def finish(self) -> tuple[Metrics, Findings]:
        """Returns the unshifted metrics, and findings for the model as it would be saved."""
        metrics = {shift: scores.finish() for shift, scores in self._scores.items()}
        best = _best_shift(metrics) if len(metrics) > 1 else 0.0
        findings = Findings(sections=[self._scores[best].by_type()])
        if best:
            loss = self._losses[best] / max(1, self._targets)
            findings.calibration = {"shift": best, "metrics": {"loss": loss, **metrics[best]}}
        return metrics[0], findings


def _best_shift(metrics: dict[float, Metrics]) -> float:
    """Returns the shift with the best F1, drawn towards the one that theory expects where entities are few.

    A guess raises F1 if its chance is over half of that F1. So a poor model should guess far more than a good one.
    """
    entities = metrics[0]["entities"]
    best_f1 = max(each["f1"] for each in metrics.values())
    if entities < _FEWEST_ENTITIES or not best_f1:
        return 0.0
    expected = math.log(2 / best_f1 - 1)
    noise = _NOISE / math.sqrt(entities)
    return max(metrics, key=lambda shift: metrics[shift]["f1"] - noise * abs(shift - expected))
