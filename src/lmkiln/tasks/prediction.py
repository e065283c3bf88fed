"""Gives one prediction for each input, in order, however the inputs are batched."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lmkiln.data.preparing.records import PlainRecords, Records, TableRecords
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.models.builder import quiet_transformers
from lmkiln.util.errors import InputError

Texts = tuple[str, ...]  # An input that has no text is empty, and its prediction is None.
_SORTED_AT_ONCE = 512
_ROWS_IN_A_BATCH = 16
_RECORDS_AT_ONCE = 64  # Few enough for a task to put them through its model together.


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


def records_of(inputs: Iterable[Any] | Corpus) -> Iterator[dict[str, Any]]:
    """Yields each input as a task's `predict` gets it. One that is empty has no fields."""
    if isinstance(inputs, Corpus):
        if inputs.files[0].format != "text":
            yield from (record.fields or {} for record in TableRecords(inputs))
            return
        inputs = _whole_lines(inputs)
    for each in inputs:
        if isinstance(each, str):
            yield {"text": each} if each.strip() else {}
        elif not isinstance(each, Iterable):
            raise InputError(f"An input is {str(each)[:40]}, which is not text.")
        else:
            yield dict(each) if isinstance(each, Mapping) else {"texts": list(each)}


def _whole_lines(corpus: Corpus) -> Iterator[str]:
    """Yields each line uncut, which `lines_of` doesn't."""
    parts = []
    for _, piece in lines_of(corpus).corpora[0].pieces():
        parts.append(piece.text)
        if piece.last:
            yield "".join(parts)
            parts = []


def record_predictions(
    records: Iterable[dict[str, Any]], predict: Callable[[list[dict[str, Any]]], Iterable[Any]]
) -> Iterator[Any]:
    """Calls `predict` on the records a part at a time, without the empty ones, and yields a result for each."""
    for chunk in portions(records, _RECORDS_AT_ONCE, lambda record: len(str(record))):
        filled = list(filter(None, chunk))
        with quiet_transformers(), torch.no_grad():
            results = list(predict(filled)) if filled else []
        if len(results) != len(filled):
            raise InputError(
                f"A task's predict must yield once for each record, but gave {len(results)} for {len(filled)}."
            )
        found = iter(results)
        yield from (next(found) if record else None for record in chunk)


def checked(inputs: Iterable[str | Sequence[str]], counts: Sequence[int]) -> Iterator[Texts]:
    """Yields each input as a tuple of texts, of which the model takes one of these `counts`."""
    takes_pairs_only = list(counts) == [2]
    for number, each in enumerate(inputs, 1):
        texts = tuple(each) if isinstance(each, list | tuple) else (each,)
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"Input {number} is {str(each)[:40]}, which is neither a text nor a pair of texts.")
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
