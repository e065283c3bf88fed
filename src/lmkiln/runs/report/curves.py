"""Chooses the report's charts, and the points on each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from lmkiln.config.units import format_bytes, format_count, format_seconds
from lmkiln.runs.report.charts import Axis, Line, Point, chart
from lmkiln.runs.report.history import History, Row, is_number
from lmkiln.runs.report.reported_run import ReportedRun, metric_title

Against = Literal["seconds", "tokens"]
_X_AXES = {"seconds": Axis(format_seconds, is_time=True), "tokens": Axis(format_count)}
_NUMBER = Axis(lambda value: f"{value:.4g}", from_zero=False)
_RATE = Axis(lambda value: f"{value:.2g}")
_BYTES = Axis(lambda size: format_bytes(size) if size else "0")
_SPEED_SPANS = 80  # Each speed is the mean over one of about this many spans, since single steps vary too much.


def curves(runs: Sequence[ReportedRun], against: Against) -> Iterator[str]:
    """Yields each chart, with a line for each run."""
    x_axis = _X_AXES[against]

    def training(key: str) -> list[Line]:
        return [Line(_points(run.history.steps, against, key), colour) for colour, run in enumerate(runs)]

    def validation(key: str) -> list[Line]:
        first_colour = 1 if len(runs) == 1 else 0  # A run alone has one colour for training and one for validation.
        points = [_points(run.history.notable_steps, against, key) for run in runs]
        return [Line(each, colour, is_dotted=True) for colour, each in enumerate(points, first_colour)]

    losses = training("loss") + validation("valid_loss")
    yield chart("Loss", losses, x_axis, _NUMBER, "line: training, dots: validation")
    for name in dict.fromkeys(name for run in runs for name in run.score_names()):
        lines = validation(f"valid_{name}")
        if any(len(line.points) > 1 for line in lines):
            title = metric_title(name)
            yield chart(title, lines, x_axis, _NUMBER, "" if title.startswith("Validation") else "validation")
    yield chart("Learning rate", training("lr"), x_axis, _RATE)
    speeds = [Line(_speeds(run.history, against), colour) for colour, run in enumerate(runs)]
    yield chart("Throughput", speeds, x_axis, Axis(format_count), "tokens a second")
    memory = [Line(_memory(run.history, against), colour) for colour, run in enumerate(runs)]
    yield chart("Memory", memory, x_axis, _BYTES)
    yield chart("Gradient norm", training("grad_norm"), x_axis, _NUMBER)


def _points(rows: Sequence[Row], against: Against, key: str) -> list[Point]:
    return [(row[against], row[key]) for row in rows if is_number(row.get(key))]


def _speeds(history: History, against: Against) -> list[Point]:
    stride = len(history.steps) // _SPEED_SPANS + 1
    points = []
    for start, end in pairwise(history.steps[::stride]):
        seconds = end["seconds"] - start["seconds"]
        if seconds > 0:
            points.append((end[against], (end["tokens"] - start["tokens"]) / seconds))
    return points


def _memory(history: History, against: Against) -> list[Point]:
    """Returns the memory in use. It is logged by step, so its place on the x axis is interpolated."""
    if not history.steps:
        return []
    steps = [row["step"] for row in history.steps]
    places = [row[against] for row in history.steps]
    rows = [row for row in history.events if is_number(row.get("memory")) and row["memory"]]
    return [(float(np.interp(row["step"], steps, places)), row["memory"]) for row in rows]
