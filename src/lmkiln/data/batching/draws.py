"""What `np.random.default_rng(key).random()` gives, for thousands of keys at once.

Making a generator for each row would cost more than all the rest of a batch. Both of its parts are fixed arithmetic:
SeedSequence hashes the key, and PCG64 steps a 128-bit state, which can jump straight to any draw.
"""

from functools import lru_cache

import numpy as np

Wide = tuple[np.ndarray, np.ndarray]  # The high and low halves of 128-bit numbers.

# All the constants in this file are numpy's own, from its PCG64 and SeedSequence.
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # PCG64's step is `state * _MULTIPLIER + increment`.
_POOL_WORDS = 4
_LOW_32 = 2**32 - 1


class Draws:
    """Gives any of the uniform random numbers of many generators, each seeded by a row of `keys`."""

    def __init__(self, keys: np.ndarray, count: int) -> None:
        """Prepares the first `count` draws of each generator."""
        seed_high, seed_low, stream_high, stream_low = _seed_sequence(keys)
        increment = stream_high << 1 | stream_low >> 63, stream_low << 1 | 1
        # Seeding ends with one step from here. That step's size gives the size of all later ones.
        self._state = _add((seed_high, seed_low), increment)
        self._first_step = _add(_multiply(self._state, _halves([_MULTIPLIER - 1])), increment)
        self._jumps = _jumps(1 << count.bit_length())

    def at(self, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Returns the draws with these numbers, of these rows' generators. The two arrays are broadcast."""
        distance = _multiply(_pick(self._first_step, rows), _pick(self._jumps, numbers))
        high, low = _add(distance, _pick(self._state, rows))
        # PCG64's output is the two halves' xor, rotated right by the top six bits.
        low ^= high
        high >>= 58
        bits = low >> high | low << (64 - high & 63)
        bits >>= 11
        return np.asarray(bits.view(np.int64) * 2.0**-53)


@lru_cache(maxsize=8)
def _jumps(count: int) -> Wide:
    """Returns how far each draw's state is from the start, in first steps: 1 + m, 1 + m + m**2, and so on."""
    sums = [1]
    for _ in range(count):
        sums.append((sums[-1] * _MULTIPLIER + 1) % 2**128)
    return _halves(sums[1:])


def _halves(numbers: list[int]) -> Wide:
    return np.array([x >> 64 for x in numbers], np.uint64), np.array([x % 2**64 for x in numbers], np.uint64)


def _pick(numbers: Wide, which: np.ndarray) -> Wide:
    return numbers[0][which], numbers[1][which]


def _add(a: Wide, b: Wide) -> Wide:
    low = a[1] + b[1]
    high = a[0] + b[0]
    high += low < b[1]
    return high, low


def _multiply(a: Wide, b: Wide) -> Wide:
    """Multiplies modulo 2**128. What the low halves' product carries over is found from their 32-bit parts."""
    a0 = a[1] & _LOW_32
    a1 = a[1] >> 32
    b0 = b[1] & _LOW_32
    b1 = b[1] >> 32
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a0 * b1 + (middle & _LOW_32) >> 32
    high += middle >> 32
    high += a1 * b1
    high += a[0] * b[1]
    high += a[1] * b[0]
    return high, a[1] * b[1]


class _Hash:
    """SeedSequence's hash of 32-bit words, whose constant changes with each use."""

    def __init__(self, constant: int, multiplier: int) -> None:
        self._constant = constant
        self._multiplier = multiplier

    def __call__(self, words: np.ndarray) -> np.ndarray:
        words = words ^ np.uint32(self._constant)
        self._constant = self._constant * self._multiplier & _LOW_32
        words *= np.uint32(self._constant)
        return np.asarray(words ^ words >> 16)


def _mix(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Mixes two words of the pool, as SeedSequence does."""
    words: np.ndarray = x * np.uint32(0xCA01F9DD) - y * np.uint32(0x4973F715)
    words ^= words >> 16
    return words


def _seed_sequence(keys: np.ndarray) -> list[np.ndarray]:
    """Returns `SeedSequence(key).generate_state(4, np.uint64)` for each key, as four arrays."""
    words, counts = _words_of(keys)
    hash_in = _Hash(0x43B0D7E5, 0x931E8875)
    hash_out = _Hash(0x8B51F9DD, 0x58F38DED)
    pool = [hash_in(word) for word in words[:_POOL_WORDS]]
    for source in range(_POOL_WORDS):
        for target in range(_POOL_WORDS):
            if source != target:
                pool[target] = _mix(pool[target], hash_in(pool[source]))
    for source in range(_POOL_WORDS, counts.max(initial=0)):
        pool = [np.where(source < counts, _mix(word, hash_in(words[source])), word) for word in pool]
    state = [hash_out(word).astype(np.uint64) for word in pool * 2]
    return [high << 32 | low for low, high in zip(state[::2], state[1::2], strict=True)]


def _words_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys' 32-bit words as [words, keys], and how many each key has.

    A number below 2**32 gives just one.
    """
    words = np.zeros((max(_POOL_WORDS, 2 * keys.shape[1]), len(keys)), np.uint32)
    each_key = np.arange(len(keys))
    counts = np.zeros(len(keys), np.int64)
    for numbers in keys.T:
        words[counts, each_key] = numbers & _LOW_32
        words[counts + 1, each_key] = numbers >> 32
        counts += 1 + (numbers > _LOW_32)
    return words, counts
