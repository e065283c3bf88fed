"""Tells whether a file holds texts with labels."""

from lmkiln.data.reading.columns import is_prose
from lmkiln.tasks.recognition import Claim, FileSample, Fit


def recognise(sample: FileSample) -> Claim | None:
    """A label is a class or a number, or a list of those. Nested lists mark parts of the text, and are no labels."""
    labels = sample.values(sample.column("label", "labels", "gold_label", "class", "sentiment", "score"))
    if not labels or not any(map(sample.is_text, sample.names)):
        return None
    items = [item for label in labels for item in (label if isinstance(label, list) else [label])]
    if any(isinstance(item, dict | list) for item in items):
        return None
    if any(isinstance(label, list) for label in labels):
        has_prose = any(sample.is_text(name) and is_prose(sample.values(name)) for name in sample.names)
        return Claim(Fit.POSSIBLE) if has_prose else None
    return Claim(Fit.PLAIN, "texts with labels")
