"""Gives one prediction for each input, in order, however the inputs are batched."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lmkiln.data.preparing.records import PlainRecords, Records
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.models.builder import quiet_transformers
from lmkiln.util.errors import InputError

Texts = tuple[str, ...]  # An input that has no text is empty, and its prediction is None.
_SORTED_AT_ONCE = 512
_ROWS_IN_A_BATCH = 16


def predictions(inputs: Iterable[Texts], predict: Callable[[list[Texts]], list[Any]]) -> Iterator[Any]:
    """Calls `predict` on batches of like length, and yields its results in the inputs' order."""
    for chunk in portions(inputs, _SORTED_AT_ONCE, lambda texts: sum(map(len, texts))):
        order = sorted((n for n, texts in enumerate(chunk) if texts), key=lambda n: len("".join(chunk[n])))
        results: dict[int, Any] = {}
        with quiet_transformers():
            for start in range(0, len(order), _ROWS_IN_A_BATCH):
                numbers = order[start : start + _ROWS_IN_A_BATCH]
                results |= zip(numbers, predict([chunk[number] for number in numbers]), strict=True)
        yield from map(results.get, range(len(chunk)))


def lines_of(corpus: Corpus) -> Records:
    return PlainRecords(replace(corpus, options=corpus.options.model_copy(update={"documents": "line"})))


def texts_of(records: Records) -> Iterator[Texts]:
    return (() if record.dropped else record.texts for record in records)


def checked(inputs: Iterable[str | Sequence[str]], counts: Sequence[int]) -> Iterator[Texts]:
    """Yields each input as a tuple of texts, of which the model takes one of these `counts`."""
    takes_pairs_only = list(counts) == [2]
    for number, each in enumerate(inputs, 1):
        texts = (each,) if isinstance(each, str) else tuple(each)
        if takes_pairs_only and len(texts) == 1:
            texts = tuple(texts[0].split("\t"))
        if not "".join(texts).strip():
            yield ()
        elif len(texts) in counts:
            yield texts
        else:
            wanted = "a pair: two columns, or two texts with a tab between" if takes_pairs_only else "one text"
            raise InputError(
                f"Input {number} has {len(texts)} text{'s' * (len(texts) > 1)}, but this model takes {wanted}."
            )


def rounded(probability: float) -> float:
    return round(probability, 6)
