"""Line charts as plain SVG, which needs no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

Point = tuple[float, float]
Spelling = Callable[[float], str]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 230, 54, 18, 10, 26
_MOST_POINTS = 240
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    colour: int
    is_dotted: bool = False


@dataclass(frozen=True)
class Axis:
    spell: Spelling
    is_time: bool = False
    from_zero: bool = True


def _thinned(points: Sequence[Point]) -> list[Point]:
    count = min(len(points), _MOST_POINTS)
    parts = (points[n * len(points) // count : (n + 1) * len(points) // count] for n in range(count))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def _ticks(low: float, high: float, is_time: bool) -> list[float]:
    wanted = (high - low) / 5
    unit = 10 ** math.floor(math.log10(wanted))
    sizes = (*_ROUND_SECONDS, 86400 * math.ceil(wanted / 86400)) if is_time else (unit, 2 * unit, 5 * unit, 10 * unit)
    size = next(each for each in sizes if each >= wanted)
    return [n * size for n in range(math.ceil(low / size), math.floor(high / size) + 1)]


def _range(lines: Sequence[Line], axis: Axis) -> tuple[float, float]:
    """A loss begins far above all that follows, so its first steps may run off the top."""
    values = [
        y for line in lines for _, y in (line.points if axis.from_zero else line.points[len(line.points) // 40 :])
    ]
    low, high = min(values), max(values)
    margin = 0.06 * (high - low) or 0.06 * abs(high) or 1
    return (min(0, low), 1.06 * high or 1) if axis.from_zero else (low - margin, high + margin)


def chart(title: str, lines: Sequence[Line], across: Axis, up: Axis, key: str = "") -> str:
    lines = [Line(_thinned(line.points), line.colour, line.is_dotted) for line in lines if line.points]
    if not lines:
        return ""
    end, (low, high) = max(x for line in lines for x, _ in line.points) or 1, _range(lines, up)
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def place(x: float, y: float) -> Point:
        return round(_LEFT + width * x / end, 1), round(_TOP + height * (high - y) / (high - low), 1)

    parts = []
    for value in _ticks(low, high, False):
        y = place(0, value)[1]
        parts.append(f'<path class="rule" d="M{_LEFT} {y}h{width}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{escape(up.spell(value))}</text>')
    for value in _ticks(0, end, across.is_time):
        x, label = place(value, 0)[0], escape(across.spell(value))
        parts.append(f'<text x="{x}" y="{_HEIGHT - 6}" text-anchor="middle">{label}</text>')
    for line in lines:
        path = " ".join("{},{}".format(*place(*point)) for point in line.points)
        parts.append(f'<g class="c{line.colour % 8}"><polyline points="{path}"{" class=dotted" * line.is_dotted} />')
        for x, y in line.points if (line.is_dotted and len(line.points) <= 40) or len(line.points) == 1 else ():
            hint = escape(f"{y:.4g} at {across.spell(x)}")
            parts.append('<circle cx="{}" cy="{}" r="3.5"><title>{}</title></circle>'.format(*place(x, y), hint))
        parts.append("</g>")
    return (
        f"<figure><figcaption>{escape(title)} <small>{escape(key)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )
