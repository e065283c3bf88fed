"""Tells whether a file holds sources with their targets."""

from lmkiln.tasks.recognition import Claim, FileSample, Fit

_SOURCES = ("source", "src", "article", "document", "dialogue", "text", "complex")
_TARGETS = ("target", "tgt", "trg", "highlights", "summary", "simple")


def recognise(sample: FileSample) -> Claim | None:
    """Any two columns of text can be a pair, but only some names say that they are."""
    if sample.file.format == "text":  # It may be one side of the pairs.
        return Claim(Fit.POSSIBLE)
    is_translated = any(isinstance(value, dict) for value in sample.values(sample.column("translation")))
    if is_translated or (sample.is_text(sample.column(*_SOURCES)) and sample.is_text(sample.column(*_TARGETS))):
        return Claim(Fit.PLAIN, "sources with their targets")
    columns = [sample.column(name) for name in sample.asked] or sample.names
    return Claim(Fit.POSSIBLE) if len(columns) == 2 and all(map(sample.is_text, columns)) else None


def recognise_without_inviting(sample: FileSample) -> Claim | None:
    """Serves a task that can read any pairs, but is right for only some."""
    return Claim(Fit.POSSIBLE) if recognise(sample) else None
