"""Which block comes at which position: a pure function of the seed, with no index in memory."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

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
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    low_bits = (1 << half) - 1
    while True:
        left, right = index >> half, index & low_bits
        for round_key in _round_keys(key):
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < count:
            return index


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
