"""Texts as words, and words as windows of tokens. Training and `predict` both come here, so they read alike."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.batch_source import room_for_text

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_FOLLOWS_CLOSELY = re.compile(r"[.,;:!?%)\]}]|['’](s|d|m|re|ve|ll)|n['’]t", re.IGNORECASE)
_IS_UNSPACED = re.compile(f"[{_UNSPACED}\u3000-\u303f\uff00-\uffef]")
_WORDS_AT_ONCE = 50_000  # It bounds the memory that tokenizing a long text takes.
_MARGIN_SHARE = 1 / 8  # Of a window, at each side. An estimate of the context that a word needs.


class Words(NamedTuple):
    """A text, and where its words are."""

    text: str
    offsets: np.ndarray  # [words, 2]: each word's first character, and the one after its last.

    @classmethod
    def of_text(cls, text: str) -> "Words":
        """Splits raw text into runs of letters and digits, numbers, and single other characters."""
        edges = chain.from_iterable(found.span() for found in _word_pattern().finditer(text))
        return cls(text, np.fromiter(edges, np.int64).reshape(-1, 2))

    @classmethod
    def of_list(cls, words: Sequence[str]) -> "Words":
        """Joins words as they would be written, because many tokenizers tell "," from " ,"."""
        spaced = [
            word if _are_close(before, word) else f" {word}" for before, word in zip(["(", *words], words, strict=False)
        ]
        ends = np.cumsum([len(word) for word in spaced], dtype=np.int64)
        lengths = np.array([len(word) for word in words], np.int64)
        return cls("".join(spaced), np.column_stack([ends - lengths, ends]))

    def split_at(self, places: Iterable[int]) -> "Words":
        """Returns the words with each one that has any of these places inside it split there."""
        starts, ends = self.offsets.T
        cuts = np.unique(np.fromiter(places, np.int64))
        is_inside = np.searchsorted(starts, cuts, "left") > np.searchsorted(ends, cuts, "right")
        edges = [np.sort(np.concatenate([side, cuts[is_inside]])) for side in (starts, ends)]
        return Words(self.text, np.column_stack(edges))

    def tokenized(self, tokenizer: TextTokenizer) -> tuple[np.ndarray, np.ndarray]:
        """Returns the text's ids, and how many each word has. Every word has at least one, and shares none."""
        stand_in = tokenizer.end_id if tokenizer.unknown_id is None else tokenizer.unknown_id
        nothing = np.array([stand_in], tokenizer.dtype).tobytes()
        content = bytearray()
        sizes: list[int] = []
        for first in range(0, len(self.offsets), _WORDS_AT_ONCE):
            words = [self._with_its_space(*each) for each in self.offsets[first : first + _WORDS_AT_ONCE].tolist()]
            encoded = [ids or nothing for ids in tokenizer.encode(words)]
            content += b"".join(encoded)
            sizes += map(len, encoded)
        return np.frombuffer(content, tokenizer.dtype), np.array(sizes, np.int64) // tokenizer.dtype.itemsize

    def _with_its_space(self, start: int, end: int) -> str:
        word = self.text[start:end]
        return f" {word}" if start and self.text[start - 1].isspace() else word


def _are_close(before: str, word: str) -> bool:
    """Tells whether no space is written between two words."""
    if before in ("(", "[", "{") or _FOLLOWS_CLOSELY.fullmatch(word):
        return True
    return bool(_IS_UNSPACED.match(before[-1:]) and _IS_UNSPACED.match(word))


@cache
def _word_pattern() -> re.Pattern[str]:
    """Python's \\w leaves out combining marks, which would break up nearly every word of Hindi."""
    marks = "".join(each for each in map(chr, range(sys.maxunicode // 8)) if unicodedata.category(each)[0] == "M")
    return re.compile(rf"\d++(?:[.,]\d++)++|(?:[^\W_{_UNSPACED}][{marks}\u200c\u200d]*+)++|\S[{marks}]*+")


class Window(NamedTuple):
    """One row of a text's tokens. Windows overlap, but each token is tagged in only one."""

    input_ids: np.ndarray  # With the tokenizer's own tokens around them.
    tagged: slice  # The tokens that it tags, counted in the text.
    in_row: slice  # The same tokens, counted in `input_ids`.


def windows(ids: np.ndarray, tokenizer: TextTokenizer, length: int) -> Iterator[Window]:
    """Yields rows of at most `length` that cover the ids, with some context on both sides of each cut."""
    template = tokenizer.single
    opening = np.array(template.opening, np.int64)
    closing = np.array(template.closing, np.int64)
    room = room_for_text(length, template.size)
    margin = int(room * _MARGIN_SHARE)
    done = 0
    while done < len(ids):
        start = max(0, done - margin)
        end = start + room
        stop = len(ids) if end >= len(ids) else end - margin
        shift = len(opening) - start
        row = np.concatenate([opening, ids[start:end], closing])
        yield Window(row, slice(done, stop), slice(done + shift, stop + shift))
        done = stop
