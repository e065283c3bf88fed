"""An encoder's rows and their masks: a pure function of the tokens and a key."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, starts_of
from lmkiln.data.batching.blocks import stacked
from lmkiln.data.batching.draws import Draws
from lmkiln.data.preparing.ragged import Ragged, columns_before, in_template, joined
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.data.tokenizers.words import Words

VALIDATION_RATE = 0.15  # As in BERT (Devlin et al., 2019).

Keys = Sequence[Sequence[int]] | np.ndarray


@dataclass(frozen=True)
class Masker:
    """Makes rows in which some tokens are hidden, to be predicted. The defaults are those of validation."""

    tokenizer: TextTokenizer
    rate: float = VALIDATION_RATE
    split: tuple[float, float] = (1.0, 0.0)  # Of the chosen tokens, the shares that are masked and swapped.
    whole_word: bool = False

    def packed(
        self, blocks: Sequence[np.ndarray] | np.ndarray, keys: Keys, length: int, part: slice = slice(None)
    ) -> Batch:
        """Cuts blocks of a token sequence into masked rows of `length`, with the tokenizer's own tokens around each.

        `part` picks some of the rows. The empty ones at the end of a short block count in it.
        """
        template = self.tokenizer.single
        blocks = stacked(blocks)
        room = length - template.size
        width = blocks.shape[1]
        sizes = (blocks != NO_TARGET).sum(axis=1)
        # Each row is known by its block's number, and its offset in that block.
        numbers, offsets = (x.ravel()[part] for x in np.mgrid[: len(blocks), :width:room])
        used = offsets < sizes[numbers]
        numbers = numbers[used]
        offsets = offsets[used]
        texts = Ragged(blocks.ravel(), numbers * width + offsets, np.minimum(sizes[numbers] - offsets, room))
        ids, lengths = joined(in_template(template, texts, None, length), self.tokenizer.pad_id)
        real = columns_before(lengths, ids.shape[1])
        opens = np.zeros(ids.shape, bool)  # A document starts after each end token, and the padding is one too.
        opens[:, 1:] = real[:, :-1] & ((ids[:, :-1] == self.tokenizer.end_id) | ~real[:, 1:])
        row_keys = np.column_stack([np.asarray(keys, np.uint64)[numbers], offsets.astype(np.uint64)])
        inputs, labels = self._masked(ids, row_keys, real)
        return Batch(inputs, labels, starts_of(opens), text_tokens=int(texts.lengths.sum()))

    def one_a_row(self, texts: Sequence[list[int]] | Ragged, keys: Keys, length: int) -> Batch:
        """Returns a masked and padded row for each text, cut to `length`."""
        if not isinstance(texts, Ragged):
            texts = Ragged.of(texts)
        ids, lengths = joined(in_template(self.tokenizer.single, texts, None, length), self.tokenizer.pad_id)
        real = columns_before(lengths, ids.shape[1])
        inputs, labels = self._masked(ids, np.asarray(keys, np.uint64), real)
        starts = np.where(real, 0, lengths[:, None])
        return Batch(inputs, labels, starts, {"attention_mask": real * 1}, int(lengths.sum()))

    def _masked(self, ids: np.ndarray, keys: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inputs and the labels.

        A token has three draws: for whether it is chosen, what is then done to it, and which token it is swapped for.
        They go in token order, so that a row's masks don't depend on how far it is padded.
        """
        width = ids.shape[1]
        draws = Draws(keys, 3 * width)
        choice = draws.at(np.arange(len(ids))[:, None], 3 * np.arange(width))
        if self.whole_word:
            choice = np.take_along_axis(choice, starts_of(self._words.starts(ids)), axis=1)
        eligible = real & self._is_ordinary[ids]
        choice = np.where(eligible, choice, 2)
        # The lowest draw is always chosen, as a short row might otherwise teach nothing.
        chosen = np.flatnonzero(eligible & ((choice < self.rate) | (choice == choice.min(axis=1, keepdims=True))))
        inputs = ids.flatten()
        labels = np.full(ids.size, NO_TARGET, np.int64)
        labels[chosen] = inputs[chosen]
        masked = chosen
        if self.split[0] < 1:
            action = draws.at(chosen // width, 3 * (chosen % width) + 1)
            masked = chosen[action < self.split[0]]
            swapped = chosen[(action >= self.split[0]) & (action < sum(self.split))]
            swap = draws.at(swapped // width, 3 * (swapped % width) + 2)
            inputs[swapped] = self._ordinary_ids[(swap * len(self._ordinary_ids)).astype(np.int64)]
        inputs[masked] = self.tokenizer.mask_id
        return inputs.reshape(ids.shape), labels.reshape(ids.shape)

    @cached_property
    def _is_ordinary(self) -> np.ndarray:
        return ~np.isin(np.arange(self.tokenizer.size), self.tokenizer.special_ids)

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self._is_ordinary)

    @cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)
