"""A simplification's controls: their values, and the tokens that stand for those."""

from collections.abc import Iterable, Mapping

Controls = dict[str, float]

NAMES = ("length", "levenshtein", "word_rank", "depth")
STEP, LEVELS = 0.05, 41  # From 0 to 2.


def level_of(value: float) -> int:
    return min(LEVELS - 1, round(value / STEP))


def value_of(level: int) -> float:
    return round(level * STEP, 2)


def spelling(name: str, value: float) -> str:
    return f"<{name}_{value_of(level_of(value)):.2f}>"


def spellings(names: Iterable[str]) -> list[str]:
    return [spelling(name, value_of(level)) for name in names for level in range(LEVELS)]


def packed(controls: Mapping[str, float]) -> int:
    """As one number, which an example keeps as its label."""
    return sum(level_of(value) * int(LEVELS ** NAMES.index(name)) for name, value in controls.items())


def unpacked(number: float, names: Iterable[str]) -> Controls:
    return {name: value_of(int(number) // LEVELS ** NAMES.index(name) % LEVELS) for name in names}
