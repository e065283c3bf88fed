"""Which block comes at which position: a pure function of the seed, with no index in memory."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import TypeVar

import numpy as np

Index = TypeVar("Index", int, np.ndarray)

_ROUNDS = 6
_MASK = 2**64 - 1


@lru_cache(maxsize=256)
def _round_keys(key: tuple[int, ...]) -> list[int]:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8 * _ROUNDS).digest()
    return [int.from_bytes(digest[start : start + 8]) for start in range(0, len(digest), 8)]


def shuffled(index: int, count: int, key: tuple[int, ...]) -> int:
    """Item `index` of a random permutation of range(count).

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    while (index := _permuted(index, count, key)) >= count:
        pass
    return index


def shuffled_all(indices: np.ndarray, count: int, key: tuple[int, ...]) -> np.ndarray:
    """`shuffled` for each of many."""
    result = _permuted(indices.astype(np.uint64), count, key)
    while len(outside := np.flatnonzero(result >= count)):
        result[outside] = _permuted(result[outside], count, key)
    return result.astype(np.int64)


def _permuted(index: Index, count: int, key: tuple[int, ...]) -> Index:
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    left, right = index >> half, index & (1 << half) - 1
    for round_key in _round_keys(key):
        mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _MASK
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
        left, right = right, left ^ mixed >> (64 - half)
    permuted: Index = left << half | right
    return permuted


class Mixture:
    """Deals positions out to sources, so that any run of positions holds each in nearly its exact share."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / sum(exact[index:])).as_integer_ratio() for index, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at this position, and how many of its blocks came before."""
        for source, (part, whole) in enumerate(self._shares):
            taken = position * part // whole
            if (position + 1) * part // whole > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")
