"""Encodes text by looking up the words that were seen before, with array operations and no loop over the words.

That is several times as fast as the tokenizer. It gives the same ids for one that splits by SPLIT_PATTERN alone.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

_KEY_BYTES = 16  # A word's bytes and, in the last of these, its length. A longer word is looked up by itself.
_SLOT_BITS = 20
_MOST_BYTES = 50_000_000  # Of memory for words. Past it, all are forgotten.
_BYTES_PER_WORD = 120  # What Python needs for one, besides its text.
_LOOKING_UP = threading.Lock()  # A stream is encoded on a thread of its own.

# For each length, the bits of a key that the word's own bytes fill.
_KEY_MASKS = (0xFF * np.tri(_KEY_BYTES + 1, _KEY_BYTES, -1, np.uint8)).view("<u8").T.copy()
_HASH_FACTORS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F))  # Any large odd numbers would do.


def word_edges(text: np.ndarray, text_edges: np.ndarray) -> np.ndarray:
    """Returns places in UTF-8 bytes that no match of SPLIT_PATTERN crosses. They include the `text_edges`."""
    is_letter = (text | 0x20) - np.uint8(ord("a")) < 26
    # Beyond ASCII, all white space begins with one of these four bytes.
    may_be_space = (text <= ord(" ")) | (text == 0xC2) | (text - np.uint8(0xE1) < 3)
    is_edge = np.zeros(len(text) + 1, bool)
    is_edge[1:-1] = is_letter[:-1] & ~is_letter[1:] & (text[1:] < 0x80)
    is_edge[1:-1] |= (text[:-1] == ord("\n")) & ~may_be_space[1:]
    is_edge[:-2] |= (text[:-1] == ord(" ")) & ~may_be_space[1:]
    is_edge[text_edges - 1] = False  # A text's last space doesn't belong to the next text's first word.
    is_edge[text_edges] = True
    return np.flatnonzero(is_edge)


class WordTable:
    """Numbers each word that it meets, and keeps its ids. `encode` gives the packed ids of words that are new."""

    def __init__(self, encode: Callable[[Sequence[str]], list[bytes]], dtype: np.dtype) -> None:
        self._encode = encode
        self._dtype = dtype
        self._forget()

    def _forget(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._bytes = 0
        self._ids = np.zeros(0, self._dtype)
        self._id_edges = np.zeros(1, np.int64)  # Word n has the ids from edge n to the next.
        # A cache of `_numbers`. Each slot has the two halves of a word's key, and its number.
        self._slots = np.zeros((2**_SLOT_BITS, 3), np.uint64)

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Returns each text's ids, packed."""
        parts = [text.encode() for text in texts]
        text_edges = np.cumsum([0, *map(len, parts)])
        padded = b"".join([*parts, bytes(_KEY_BYTES)])
        edges = word_edges(np.frombuffer(padded, np.uint8, text_edges[-1]), text_edges)
        with _LOOKING_UP:
            if self._bytes > _MOST_BYTES:
                self._forget()
            numbers = self._look_up(padded, edges)
            firsts = self._id_edges.take(numbers)
            counts = self._id_edges.take(numbers + 1) - firsts
            id_edges = np.concatenate([[0], counts.cumsum()])
            ids = self._ids.take(np.repeat(firsts - id_edges[:-1], counts) + np.arange(id_edges[-1]))
        return [ids[start:end].tobytes() for start, end in pairwise(id_edges[edges.searchsorted(text_edges)].tolist())]

    def _look_up(self, padded: bytes, edges: np.ndarray) -> np.ndarray:
        """Returns the number of the word between each two edges."""
        starts = edges[:-1]
        lengths = np.minimum(np.diff(edges), _KEY_BYTES)
        eight_bytes_from = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        low = eight_bytes_from[starts] & _KEY_MASKS[0].take(lengths)
        high = eight_bytes_from[starts + 8] & _KEY_MASKS[1].take(lengths)
        high |= lengths.astype(np.uint64) << np.uint64(56)
        hashes = low * _HASH_FACTORS[0] + high * _HASH_FACTORS[1]
        slots = (hashes >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)

        cached = self._slots.take(slots, 0)
        numbers: np.ndarray = cached[:, 2].astype(np.int64)
        missed = np.flatnonzero((cached[:, 0] != low) | (cached[:, 1] != high) | (lengths == _KEY_BYTES))
        bounds = zip(starts[missed].tolist(), edges[missed + 1].tolist(), strict=True)
        numbers[missed] = self._numbers_of([padded[start:end] for start, end in bounds])
        short = missed[lengths[missed] < _KEY_BYTES]
        short = short[np.unique(slots[short], return_index=True)[1]]  # A slot takes only one of them.
        self._slots[slots[short]] = np.stack([low[short], high[short], numbers[short].astype(np.uint64)], 1)
        return numbers

    def _numbers_of(self, words: list[bytes]) -> list[int]:
        """Returns the words' numbers, after encoding those that are new."""
        known = self._numbers
        if new := [word for word in dict.fromkeys(words) if word not in known]:
            packed = self._encode([word.decode() for word in new])
            ends = len(self._ids) + np.cumsum(list(map(len, packed))) // self._dtype.itemsize
            self._ids = np.concatenate([self._ids, np.frombuffer(b"".join(packed), self._dtype)])
            self._id_edges = np.concatenate([self._id_edges, ends])
            self._bytes += 2 * sum(map(len, new)) + _BYTES_PER_WORD * len(new)
            known.update(zip(new, range(len(known), len(known) + len(new)), strict=True))
        return [known[word] for word in words]
