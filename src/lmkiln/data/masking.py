"""An encoder's rows and their masks: a pure function of the tokens and a key."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmkiln.data.rows import NO_TARGET, Batch, padded, starts_of
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.words import Words

VALIDATION_RATE = 0.15


@dataclass(frozen=True)
class Masker:
    """The defaults are those of validation."""

    tokenizer: TextTokenizer
    rate: float = VALIDATION_RATE
    split: tuple[float, float] = (1.0, 0.0)  # Of the chosen tokens, the shares that are masked and swapped.
    whole_word: bool = False

    def packed(self, blocks: Sequence[np.ndarray], keys: Sequence[Sequence[int]], length: int) -> Batch:
        """Blocks of a token sequence, cut into rows of `length` with the tokenizer's own tokens around each."""
        template = self.tokenizer.single
        room, rows, row_keys = length - template.size, [], []
        for block, key in zip(blocks, keys, strict=True):
            ids = block[block != NO_TARGET]
            for start in range(0, len(ids), room):
                rows.append(np.concatenate([template.opening, ids[start : start + room], template.closing]))
                row_keys.append([*key, start])
        ids = padded(rows, self.tokenizer.pad_id)
        real = np.arange(ids.shape[1]) < np.array([len(row) for row in rows])[:, None]
        opens = np.zeros(ids.shape, bool)
        opens[:, 1:] = real[:, :-1] & ((ids[:, :-1] == self.tokenizer.end_id) | ~real[:, 1:])
        inputs, labels = self._masked(ids, row_keys, real)
        return Batch(inputs, labels, starts_of(opens), text_tokens=int(real.sum()) - template.size * len(rows))

    def one_a_row(self, texts: Sequence[list[int]], keys: Sequence[Sequence[int]], length: int) -> Batch:
        template = self.tokenizer.single
        rows = [template.fill(ids, [], length)[0] for ids in texts]
        ids, lengths = padded(rows, self.tokenizer.pad_id), np.array([len(row) for row in rows])[:, None]
        real = np.arange(ids.shape[1]) < lengths
        inputs, labels = self._masked(ids, keys, real)
        return Batch(inputs, labels, np.where(real, 0, lengths), {"attention_mask": real * 1}, int(real.sum()))

    def _masked(
        self, ids: np.ndarray, keys: Sequence[Sequence[int]], real: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Three draws a token, in token order, so that a row's masks don't depend on how far it is padded.
        draws = np.stack([np.random.default_rng(list(key)).random((ids.shape[1], 3)) for key in keys])
        luck, fate, swap = np.moveaxis(draws, 2, 0)
        if self.whole_word:
            luck = np.take_along_axis(luck, starts_of(self._words.starts(ids)), axis=1)
        eligible = real & self._is_ordinary[ids]
        luck = np.where(eligible, luck, 2)
        # The lowest draw is always chosen, as a short row might otherwise teach nothing.
        chosen = eligible & ((luck < self.rate) | (luck == luck.min(axis=1, keepdims=True)))
        ordinary = self._ordinary_ids
        inputs = np.where(chosen & (fate < sum(self.split)), ordinary[(swap * len(ordinary)).astype(np.int64)], ids)
        assert self.tokenizer.mask_id is not None
        inputs = np.where(chosen & (fate < self.split[0]), self.tokenizer.mask_id, inputs)
        return inputs, np.where(chosen, ids, NO_TARGET)

    @cached_property
    def _is_ordinary(self) -> np.ndarray:
        return ~np.isin(np.arange(self.tokenizer.size), self.tokenizer.special_ids)

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self._is_ordinary)

    @cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)
