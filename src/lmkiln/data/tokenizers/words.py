"""Where words and sentences begin in a sequence of ids, for any tokenizer."""

import unicodedata
from functools import cached_property

import numpy as np

from lmkiln.data.tokenizers.tokenizer import TextTokenizer

_SENTENCE_ENDS = tuple(".!?\n\N{DEVANAGARI DANDA}\N{IDEOGRAPHIC FULL STOP}\N{ARABIC QUESTION MARK}！？")


class Words:
    """Finds words and sentences in ids. A word is a run of letters and digits, and any other token stands alone."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer

    def starts(self, ids: np.ndarray) -> np.ndarray:
        """Tells for each token whether it starts a word, along the last axis."""
        joins_left, joins_right, _ = self._edges
        starts = np.ones(ids.shape, bool)
        starts[..., 1:] = ~(joins_right[ids[..., :-1]] & joins_left[ids[..., 1:]])
        return starts

    def sentences(self, ids: np.ndarray) -> list[np.ndarray]:
        """Splits the ids after each sentence's end."""
        _, _, ends_sentence = self._edges
        ends = ends_sentence[ids]
        return np.split(ids, np.flatnonzero(ends[:-1] & ~ends[1:]) + 1)

    @cached_property
    def _edges(self) -> np.ndarray:
        """Three rows that say of each token whether it can continue a word, a word can go on after it, and it ends a
        sentence.

        Decoding it after a letter shows that for every kind of tokenizer, however it marks spaces.
        """
        tokenizer = self._tokenizer
        letter = tokenizer.ids(["a"])[0]
        before = len(tokenizer.decode(letter))
        texts = (tokenizer.decode([*letter, token])[before:] or " " for token in range(tokenizer.size))
        return np.array(
            [(_in_a_word(x[0]), _in_a_word(x[-1]), x.rstrip("\"'”’").endswith(_SENTENCE_ENDS)) for x in texts]
        ).T


def _in_a_word(character: str) -> bool:
    """Tells whether a character can be part of a word. A token that holds only part of one decodes to U+FFFD."""
    return unicodedata.category(character)[0] in "LMN" or character == "\N{REPLACEMENT CHARACTER}"
