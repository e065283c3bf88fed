"""Turns texts into token ids, and those into a batch with a row for each text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, padded
from lmkiln.data.preparing.layouts import Example
from lmkiln.data.preparing.ragged import columns_before
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.batch_source import room_for_text
from lmkiln.tasks.embed.modules import Modules
from lmkiln.util.errors import InputError

Ids = Sequence[int] | np.ndarray
LONGEST_TEXT = 2**16 - 1  # In tokens. A text's length is stored in the width of a token id.


class Tokenized(NamedTuple):
    ids: list[int]
    is_cut: bool


@dataclass(frozen=True)
class TextReader:
    """Gives a text the ids that sentence-transformers would: with its prompt and special tokens, and cut to length."""

    tokenizer: TextTokenizer
    modules: Modules
    length: int

    def read(self, texts: Sequence[str], prompt: str) -> list[Tokenized]:
        template = self.tokenizer.single
        room = room_for_text(self.length, template.size)
        if prompt and len(self._ids([prompt], room)[0]) >= room:
            raise InputError(f"Rows of {self.length} tokens have no room for text after a prompt. Raise --data.length.")
        found = self._ids([prompt + text for text in texts], room + 1)
        return [Tokenized([*template.opening, *ids[:room], *template.closing], len(ids) > room) for ids in found]

    def unpooled(self, prompt: str) -> int:
        """Returns how many tokens at the start of a text with this prompt are left out of the pooling."""
        if self.modules.pools_prompt or not prompt:
            return 0
        ids = self.read([""], prompt)[0].ids
        return len(ids) - (ids[-1] in self.tokenizer.special_ids)

    def _ids(self, texts: list[str], count: int) -> list[list[int]]:
        return self.tokenizer.first_ids([text.lower() for text in texts] if self.modules.lowercases else texts, count)


class Pair(NamedTuple):
    """Holds an example's texts as ids. Only a pair that was made from plain text has more than one query."""

    queries: list[np.ndarray]
    passage: np.ndarray
    negatives: list[np.ndarray]
    score: float  # It is NaN unless the data has scores.

    @classmethod
    def of(cls, example: Example) -> "Pair":
        """Unpacks what `stored` made."""
        _, queries, *lengths = example["parts"].tolist()
        texts = np.split(example["input_ids"], np.cumsum(lengths)[:-1])
        return cls(texts[:queries], texts[queries], texts[queries + 1 :], example["label"])


def stored(texts: Sequence[Tokenized], queries: int, score: float) -> Example:
    """Returns an example with the texts end to end: its queries, their passage, and any negatives.

    Its `parts` are whether any text was cut, the number of queries, and each text's length.
    """
    parts = [any(text.is_cut for text in texts), queries, *(len(text.ids) for text in texts)]
    return {"input_ids": np.concatenate([text.ids for text in texts]), "parts": parts, "label": score}


def batch_of_texts(texts: Sequence[Ids], unpooled: int | np.ndarray, pad_id: int) -> Batch:
    """Returns a row for each text, with no labels. `unpooled` says where in each the pooling starts."""
    ids = padded(texts, pad_id)
    is_real = columns_before(np.array(list(map(len, texts))), ids.shape[1])
    extra = {"attention_mask": is_real * 1, "unpooled": np.full(len(texts), unpooled, np.int64)}
    labels = np.full(len(texts), NO_TARGET)
    return Batch(ids, labels, np.zeros_like(ids), extra, can_be_padded=False, skips_padding=True)


def batch_of_pairs(pairs: Sequence[Pair], reader: TextReader) -> Batch:
    """Returns a row for each query, and one for each passage, however often that occurs.

    Equal texts have the same `text_number`. A query's label is that of its passage, and a passage has none.
    """
    numbers: dict[bytes, int] = {}
    passages: set[int] = set()
    rows: list[tuple[np.ndarray, int, int, float]] = []

    def number_of(text: np.ndarray) -> int:
        return numbers.setdefault(text.tobytes(), len(numbers))

    for pair in pairs:
        rows += [(query, number_of(query), number_of(pair.passage), pair.score) for query in pair.queries]
        for passage in (pair.passage, *pair.negatives):
            if number_of(passage) not in passages:
                passages.add(number_of(passage))
                rows.append((passage, number_of(passage), NO_TARGET, 0.0))

    texts, text_numbers, right_numbers, scores = zip(*rows, strict=True)
    labels = np.array(right_numbers, np.int64)
    is_query = labels != NO_TARGET
    unpooled = map(reader.unpooled, (reader.modules.query_prompt, reader.modules.document_prompt))
    batch = batch_of_texts(texts, np.where(is_query, *unpooled), reader.tokenizer.pad_id)
    extra = {**batch.extra, "text_number": np.array(text_numbers, np.int64)}
    if not np.isnan(pairs[0].score):
        extra["score"] = np.array(scores, np.float32)
    return replace(batch, labels=labels, extra=extra, loss_divisor=int(is_query.sum()))
