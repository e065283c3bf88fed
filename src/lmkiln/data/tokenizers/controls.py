"""A simplification's controls: their values, and the tokens that stand for those."""

from collections.abc import Iterable, Mapping

import numpy as np

Controls = dict[str, float]
Calibration = list[tuple[float, float]]  # Length tokens' values, each with the ratio that it really gives. Both rise.

NAMES = ("length", "levenshtein", "word_rank", "depth")
# A token for every 0.05 from 0 to 2, as in ACCESS (Martin et al. 2020).
STEP = 0.05
LEVELS = 41


def level_of(value: float) -> int:
    """Returns the number of the step that is nearest to a control's value."""
    return min(LEVELS - 1, round(value / STEP))


def value_of(level: int) -> float:
    """Returns the value of the step with this number."""
    return round(level * STEP, 2)


def spelling(name: str, value: float) -> str:
    """Returns the token for a control's value, such as <length_0.80>."""
    return f"<{name}_{value_of(level_of(value)):.2f}>"


def spellings(names: Iterable[str]) -> list[str]:
    """Returns every token of these controls."""
    return [spelling(name, value_of(level)) for name in names for level in range(LEVELS)]


def calibration_from(ratios: Mapping[float, float], anchor: float) -> Calibration:
    """Returns those of the tokens' measured ratios that rise steadily through the anchor's, or none if it is alone."""
    points = [(anchor, ratios[anchor])]
    for value in sorted(ratios, key=lambda value: abs(value - anchor)):
        if value > anchor and ratios[value] >= points[-1][1] + STEP:
            points.append((value, ratios[value]))
        elif value < anchor and ratios[value] <= points[0][1] - STEP:
            points.insert(0, (value, ratios[value]))
    return points if len(points) > 1 and points[-1][1] <= value_of(LEVELS - 1) else []


def calibrated(length: float, calibration: Calibration) -> float:
    """Returns the value of the length token that really gives this ratio."""
    if not calibration:
        return length
    values, ratios = np.array(calibration).T
    return max(0.0, length + float(np.interp(length, ratios, values - ratios)))


def packed(controls: Mapping[str, float]) -> int:
    """Returns the controls as one number, which an example keeps as its label."""
    return sum(level_of(value) * int(LEVELS ** NAMES.index(name)) for name, value in controls.items())


def unpacked(number: float, names: Iterable[str]) -> Controls:
    """Returns the named controls from a number that `packed` made."""
    return {name: value_of(int(number) // LEVELS ** NAMES.index(name) % LEVELS) for name in names}
