"""Tags texts of any length with a model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lmkiln.data.batching.batch import padded_examples
from lmkiln.data.batching.length_groups import by_length
from lmkiln.data.reading.columns import listed, matching
from lmkiln.data.reading.rows import Unusable, text_of
from lmkiln.data.reading.types import Row
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.forward.bert import FastEncoder
from lmkiln.models.forward.objective import in_eval_mode
from lmkiln.tasks.example_batches import EVALUATION_BATCH_TOKENS
from lmkiln.tasks.prediction import rounded
from lmkiln.tasks.tag.columns import TEXTS, WORDS, as_list
from lmkiln.tasks.tag.reader import checked_words
from lmkiln.tasks.tag.spans import from_label_studio
from lmkiln.tasks.tag.tags import Entity, entities_of, in_bio, tags_of
from lmkiln.tasks.tag.words import Words, windows
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Input = tuple[Words, bool]  # The second says that the user gave the words, and not a text.


def words_in(record: Mapping[str, Any], column: str | None) -> Input:
    """Returns the words of a record's text, or those of its list."""
    fields = from_label_studio(dict(record))
    names = [column] if column else [*TEXTS, "texts", *WORDS]
    found = [each for name in names for each in matching(name, fields)] or list(fields)[: len(fields) == 1]
    if not found:
        raise InputError(f"No column plainly holds the text.\n{listed(list(fields))}\nName it with --data.column.")
    is_for_words = any(matching(name, found[:1]) for name in WORDS)
    value = as_list(fields[found[0]]) if is_for_words else fields[found[0]]
    try:
        if isinstance(value, list):
            return Words.of_list(checked_words(value)), True
        return Words.of_text(text_of(Row(fields, 0, ()), found[0])), False
    except Unusable as error:
        raise InputError(f"An input can't be tagged: {error}.") from None


class Tagger:
    """Gives each word the likeliest tag of its first token, as validation does."""

    def __init__(
        self,
        model: Model,
        tokenizer: TextTokenizer,
        length: int,
        reporter: Reporter,
        encoder: FastEncoder | None = None,
    ) -> None:
        """An `encoder` takes the place of the stock backbone."""
        self._model = model
        self._tokenizer = tokenizer
        self._length = length
        self._reporter = reporter
        self._tags = tags_of(model.config)
        self._encoder = encoder

    def predictions(self, inputs: Sequence[Input]) -> Iterator[dict[str, Any]]:
        """Yields each text's entities, or with a model of word classes its words."""
        tokenized = [words.tokenized(self._tokenizer) for words, _ in inputs]
        best = self._likeliest([ids for ids, _ in tokenized])
        for (words, are_given), (_, sizes), of_tokens in zip(inputs, tokenized, best, strict=True):
            numbers, chances = of_tokens[:, np.cumsum(sizes) - sizes]
            tags = [self._tags.names[number] for number in numbers.astype(int)]
            if self._tags.mark_entities:
                found = list(entities_of(tags))
                tags = in_bio(found, len(tags))
            else:
                found = [Entity(tag, number, number + 1) for number, tag in enumerate(tags)]
            described = [_described(each, words, chances) for each in found]
            result = {"entities" if self._tags.mark_entities else "words": described}
            yield {"text": words.text, "tags": tags, **result} if are_given else result

    def _likeliest(self, texts: list[np.ndarray]) -> list[np.ndarray]:
        """Returns for each text its tokens' likeliest outputs, and their probabilities: [2, tokens]."""
        results = [np.zeros((2, len(ids)), np.float32) for ids in texts]
        rows = [
            (window, result)
            for ids, result in zip(texts, results, strict=True)
            for window in windows(ids, self._tokenizer, self._length)
        ]
        if not rows:
            return results
        order, bounds = by_length(np.array([[len(window.input_ids)] for window, _ in rows]), EVALUATION_BATCH_TOKENS)
        for start, stop in pairwise(bounds):
            chosen = [rows[number] for number in order[start:stop]]
            shares = self._probabilities([window.input_ids for window, _ in chosen])
            for (window, result), row in zip(chosen, shares, strict=True):
                result[:, window.tagged] = row[window.in_row].argmax(1), row[window.in_row].max(1)
            self._reporter.progress()
        return results

    def _probabilities(self, rows: list[np.ndarray]) -> np.ndarray:
        batch = padded_examples([{"input_ids": row} for row in rows], self._tokenizer.pad_id)
        arrays = {"input_ids": batch.input_ids, **batch.extra}
        inputs = {name: torch.from_numpy(x).to(self._model.device) for name, x in arrays.items()}
        with in_eval_mode(self._model):
            if encoder := self._encoder:
                packing = encoder.pack(**inputs)
                logits = self._model.classifier(encoder.unpack(encoder.run(encoder.embed(packing), packing), packing))
            else:
                logits = self._model(**inputs).logits
        return np.asarray(logits.float().softmax(-1).cpu())


def _described(entity: Entity, words: Words, chances: np.ndarray) -> dict[str, Any]:
    """An entity is only as sure as its least sure word."""
    start = int(words.offsets[entity.start, 0])
    end = int(words.offsets[entity.stop - 1, 1])
    confidence = rounded(float(chances[entity.start : entity.stop].min()))
    return {"text": words.text[start:end], "label": entity.type, "start": start, "end": end, "confidence": confidence}
