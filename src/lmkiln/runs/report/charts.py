"""Draws line charts as plain SVG, which needs no script."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from statistics import fmean

Point = tuple[float, float]
COLOURS = 8  # style.css has the classes c0 to c7.

# The picture's size, and the margins around its plot, in SVG's units.
_WIDTH = 400
_HEIGHT = 230
_LEFT = 54
_RIGHT = 18
_TOP = 10
_BOTTOM = 26
_PLOT_WIDTH = _WIDTH - _LEFT - _RIGHT
_PLOT_HEIGHT = _HEIGHT - _TOP - _BOTTOM

_MOST_POINTS = 240  # A plot of that width can show no more.
_MOST_DOTS = 40  # More would touch each other.
_MOST_INTERVALS = 5  # Between the ticks of an axis.
_HEADROOM = 0.06  # The share of the values' range that stays empty beyond them.
_DAY = 86400
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY)


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    colour: int
    is_dotted: bool = False


@dataclass(frozen=True)
class Axis:
    label: Callable[[float], str]  # It gives the text of a tick.
    is_time: bool = False
    from_zero: bool = True


@dataclass(frozen=True)
class _Scale:
    """Maps values to places in the picture. The x axis starts at zero."""

    x_end: float
    y_low: float
    y_high: float

    def x(self, value: float) -> float:
        return round(_LEFT + _PLOT_WIDTH * value / self.x_end, 1)

    def y(self, value: float) -> float:
        return round(_TOP + _PLOT_HEIGHT * (self.y_high - value) / (self.y_high - self.y_low), 1)


def chart(title: str, lines: Sequence[Line], x_axis: Axis, y_axis: Axis, legend: str = "") -> str:
    """Returns a figure of these lines, or nothing if none of them has a point."""
    lines = [replace(line, points=_thinned(line.points)) for line in lines if line.points]
    if not lines:
        return ""
    x_end = max(x for line in lines for x, _ in line.points) or 1
    scale = _Scale(x_end, *_y_range(lines, y_axis))
    parts = list(_draw_axes(scale, x_axis, y_axis))
    parts += [_draw_line(line, scale, x_axis) for line in lines]
    return (
        f"<figure><figcaption>{escape(title)} <small>{escape(legend)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Averages neighbouring points, until few enough are left."""
    count = min(len(points), _MOST_POINTS)
    parts = (points[n * len(points) // count : (n + 1) * len(points) // count] for n in range(count))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def _y_range(lines: Sequence[Line], axis: Axis) -> tuple[float, float]:
    """Returns the lowest and the highest value that the plot shows."""
    if axis.from_zero:
        values = [y for line in lines for _, y in line.points]
        return min(0, *values), (1 + _HEADROOM) * max(values) or 1
    # A loss begins far above all that follows, so the first fortieth of a line may run off the top.
    values = [y for line in lines for _, y in line.points[len(line.points) // 40 :]]
    low = min(values)
    high = max(values)
    margin = _HEADROOM * (high - low) or _HEADROOM * abs(high) or 1
    return low - margin, high + margin


def _ticks(low: float, high: float, is_time: bool = False) -> list[float]:
    """Returns a few round values between these two."""
    least_step = (high - low) / _MOST_INTERVALS
    if is_time:
        steps = [*_ROUND_SECONDS, _DAY * math.ceil(least_step / _DAY)]
    else:
        unit = 10 ** math.floor(math.log10(least_step))
        steps = [unit, 2 * unit, 5 * unit, 10 * unit]
    step = next(each for each in steps if each >= least_step)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _draw_axes(scale: _Scale, x_axis: Axis, y_axis: Axis) -> Iterator[str]:
    for value in _ticks(scale.y_low, scale.y_high):
        y = scale.y(value)
        yield f'<path class="rule" d="M{_LEFT} {y}h{_PLOT_WIDTH}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{escape(y_axis.label(value))}</text>'
    for value in _ticks(0, scale.x_end, x_axis.is_time):
        yield f'<text x="{scale.x(value)}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x_axis.label(value))}</text>'


def _draw_line(line: Line, scale: _Scale, x_axis: Axis) -> str:
    path = " ".join(f"{scale.x(x)},{scale.y(y)}" for x, y in line.points)
    style = " class=dotted" if line.is_dotted else ""
    parts = [f'<polyline points="{path}"{style} />']
    if len(line.points) == 1 or (line.is_dotted and len(line.points) <= _MOST_DOTS):
        for x, y in line.points:
            tooltip = escape(f"{y:.4g} at {x_axis.label(x)}")
            parts.append(f'<circle cx="{scale.x(x)}" cy="{scale.y(y)}" r="3.5"><title>{tooltip}</title></circle>')
    return f'<g class="c{line.colour % COLOURS}">{"".join(parts)}</g>'
