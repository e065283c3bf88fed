"""Tells whether a file holds preferences."""

from lmkiln.data.reading.columns import is_prose, simplified
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.prefer.columns import SIDES
from lmkiln.tasks.recognition import Claim, FileSample, Fit


def recognise(sample: FileSample) -> Claim | None:
    """Another task would ignore one reply or both. Columns of these names that hold counts or flags are no replies."""
    for names in SIDES:
        chosen, rejected = (sample.values(sample.column(name)) for name in names)
        if chosen and rejected and not any(isinstance(value, bool) for value in chosen):
            has_words = is_prose(chosen) or is_prose(rejected) or any(isinstance(x, dict | list) for x in chosen)
            is_plain = has_words or bool(sample.column("prompt", "instruction", "question"))
            return Claim(Fit.EXCLUSIVE, "chosen and rejected replies") if is_plain else Claim(Fit.POSSIBLE)
    return Claim(Fit.POSSIBLE) if len(sample.asked) > 1 and all(map(sample.column, sample.asked)) else None


def holds_pairs(corpus: Corpus) -> bool:
    """Tells whether a decoder is to be evaluated on preferences. Columns that the user names must be the two sides."""
    sample = FileSample.of(corpus.files[0], corpus.options)
    if sample.asked:
        return any(list(names) == [simplified(name) for name in sample.asked[-2:]] for names in SIDES)
    claim = recognise(sample)
    return bool(claim and claim.fit == Fit.EXCLUSIVE)
