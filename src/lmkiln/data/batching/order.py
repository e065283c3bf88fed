"""Which block comes at which position: a pure function of the seed, with no index in memory."""

import hashlib
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np

_ROUNDS = 6  # Four make a Feistel network pseudorandom (Luby and Rackoff 1988). Two more are a margin for small counts.


@lru_cache(maxsize=256)
def _round_keys(key: tuple[int, ...]) -> list[int]:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8 * _ROUNDS).digest()
    return [int.from_bytes(digest[start : start + 8]) for start in range(0, len(digest), 8)]


def shuffled(indices: np.ndarray, count: int, key: tuple[int, ...]) -> np.ndarray:
    """Returns the items at these indices of a random permutation of range(count).

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    rounds: list[Callable[[np.ndarray], np.ndarray]] = [partial(_scrambled, each, half) for each in _round_keys(key)]
    if len(indices) > 2**half:  # There are then fewer halves than indices, so a table of them is quicker.
        rounds = [scramble(np.arange(2**half)).take for scramble in rounds]
    result = indices.astype(np.int64)
    outside = np.arange(len(indices))
    while len(outside):
        values = result[outside]
        left = values >> half
        right = values & (2**half - 1)
        for scramble in rounds:
            left ^= scramble(right)
            left, right = right, left
        values = left << half | right
        result[outside] = values
        outside = outside[np.flatnonzero(values >= count)]
    return result


def _scrambled(round_key: int, bits: int, values: np.ndarray) -> np.ndarray:
    """Returns a hash of each value, of this many bits."""
    mixed = (values.astype(np.uint64) + round_key) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93
    return np.asarray(mixed >> (64 - bits), np.int64)


def in_epochs(positions: np.ndarray, count: int, key: tuple[int, ...] | None) -> np.ndarray:
    """Returns which of `count` items is at each of these rising positions.

    With a key, they are shuffled anew each epoch.
    """
    if key is None or not len(positions):
        return np.asarray(positions % count)
    epochs = range(positions[0] // count, positions[-1] // count + 1)
    epoch_starts = np.searchsorted(positions, np.multiply(epochs[1:], count))
    parts = zip(epochs, np.split(positions, epoch_starts), strict=True)
    return np.concatenate([shuffled(part - epoch * count, count, (*key, epoch)) for epoch, part in parts])


class Mixture:
    """Deals positions out to sources, so that any run of positions holds each in nearly its exact share."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / sum(exact[index:])).as_integer_ratio() for index, weight in enumerate(exact)]

    def taken_before(self, position: int) -> list[int]:
        """Returns how many of the earlier positions each source has."""
        counts = []
        for part, whole in self._shares:
            counts.append(position * part // whole)
            position -= counts[-1]
        return counts

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source at this position, and how many of its blocks came before."""
        for source, (part, whole) in enumerate(self._shares):
            taken = position * part // whole
            if (position + 1) * part // whole > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")
