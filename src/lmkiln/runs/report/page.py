"""The page. Every value passes through `_text`, and the page forbids itself scripts and the network."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_bytes, format_count, format_seconds
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.report.charts import Axis, Line, Point, chart
from lmkiln.runs.report.history import Course, Row, is_number, read_course
from lmkiln.tasks import TASKS
from lmkiln.util.files import read_json, written

_MOST_ROWS, _MOST_SAMPLES, _MOST_CHARACTERS = 200, 12, 4000
_SCORES = list(dict.fromkeys(name for spec in TASKS.values() for name in spec.scores))
_NUMBER = Axis(lambda value: f"{value:.4g}", from_zero=False)


@dataclass(frozen=True)
class _Run:
    name: str
    state: str
    budget: str
    plan: Plan | None
    summary: Row
    course: Course

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "_Run":
        summary = read_json(folder.summary) if folder.is_finished() else {}
        state = "finished" if summary else "not finished"
        return cls(name, state, folder.options().budget, folder.plan(), summary, read_course(folder))

    def figures(self) -> dict[str, str]:
        validated = [row for row in self.course.notable if "valid_loss" in row]
        last, scores = self.course.last, self.summary or (validated[-1] if validated else {})
        found = {
            _spoken(name): f"{scores[f'valid_{name}']:.4g}"
            for name in ("loss", *_SCORES)
            if is_number(scores.get(f"valid_{name}"))
        }
        seconds = self.summary.get("train_seconds") or last.get("seconds", 0)
        used = {
            "Time": format_seconds(seconds),
            "Tokens": format_count(last.get("tokens", 0)),
            "Steps": f"{last.get('step', 0):,}",
        }
        return found | used | ({"Parameters": format_count(self.plan.model.parameters)} if self.plan else {})


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    names = [folder.path.absolute().name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{folder.path.absolute().parent.name}/{name}" for folder, name in zip(folders, names, strict=True)]
    runs = list(map(_Run.read, folders, names))
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    folded = (f"<details><summary>{_text(run.name)}</summary>{_details(run)}</details>" for run in runs)
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)} - lmkiln</title><style>{style}</style></head>
<body><h1>{_text(title)}</h1>{_overview(runs)}
<section><h2>Curves</h2>
<input type="radio" name="across" id="by-time" checked><label for="by-time">Against time</label>
<input type="radio" name="across" id="by-tokens"><label for="by-tokens">Against tokens</label>
<div class="charts by-time">{"".join(_charts(runs, "seconds")) or "No step has been taken yet."}</div>
<div class="charts by-tokens">{"".join(_charts(runs, "tokens"))}</div></section>
{_details(runs[0]) if len(runs) == 1 else "".join(folded)}
</body></html>
"""
    with written(out) as file:
        file.write(page.encode(errors="replace"))


def _text(value: Any) -> str:
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return escape(text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS))


def _spoken(name: str) -> str:
    words = {"bleu": "BLEU", "chrf": "chrF", "sari": "SARI", "rouge_l": "ROUGE-L", "loss": "Validation loss"}
    return words.get(name) or name.replace("_", " ").capitalize()


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]], kind: str = "") -> str:
    lines = ["<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows]
    if len(lines) > _MOST_ROWS:
        half = _MOST_ROWS // 2
        lines[half:-half] = [f'<tr><td></td><td class="faint">{len(lines) - _MOST_ROWS:,} more</td></tr>']
    header = "".join(f"<th>{_text(name)}</th>" for name in head)
    return (
        f'<h2>{title}</h2><div class="scroll"><table class="{kind}"><tr>{header}</tr>{"".join(lines)}</table></div>'
        * bool(lines)
    )


def _overview(runs: Sequence[_Run]) -> str:
    figures = [run.figures() for run in runs]
    if len(runs) == 1:
        run = runs[0]
        about = [*([run.plan.task, run.plan.values()["model"]] if run.plan else []), f"budget {run.budget}", run.state]
        cards = "".join(
            f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>" for name, value in figures[0].items()
        )
        return f'<div class="faint">{_text(" · ".join(about))}</div><dl>{cards}</dl>'
    names = list(dict.fromkeys(name for each in figures for name in each))
    rows = (
        f'<tr><td><b class="c{number % 8}">● {_text(run.name)}</b></td>'
        + "".join(f"<td>{_text(cell)}</td>" for cell in (*(each.get(name, "") for name in names), run.state))
        + "</tr>"
        for number, (run, each) in enumerate(zip(runs, figures, strict=True))
    )
    header = "".join(f"<th>{_text(name)}</th>" for name in ("Run", *names, "State"))
    return f'<div class="scroll"><table class="compared"><tr>{header}</tr>{"".join(rows)}</table></div>'


def _charts(runs: Sequence[_Run], by: str) -> Iterator[str]:
    across = Axis(format_seconds, is_time=True) if by == "seconds" else Axis(format_count)

    def lines(name: str, validated: bool = False) -> list[Line]:
        tables = (run.course.notable if validated else run.course.steps for run in runs)
        points = ([(row[by], row[name]) for row in rows if is_number(row.get(name))] for rows in tables)
        return [Line(each, colour + (validated and len(runs) == 1), validated) for colour, each in enumerate(points)]

    yield chart("Loss", lines("loss") + lines("valid_loss", True), across, _NUMBER, "line: training, dots: validation")
    for name in _SCORES:
        if any(len(line.points) > 1 for line in lines(f"valid_{name}", True)):
            yield chart(_spoken(name), lines(f"valid_{name}", True), across, _NUMBER, "validation")
    yield chart("Learning rate", lines("lr"), across, Axis(lambda value: f"{value:.2g}"))
    yield chart(
        "Throughput",
        [Line(_speeds(run.course, by), n) for n, run in enumerate(runs)],
        across,
        Axis(format_count),
        "tokens a second",
    )
    yield chart(
        "Memory",
        [Line(_memory(run.course, by), n) for n, run in enumerate(runs)],
        across,
        Axis(lambda size: format_bytes(size) if size else "0"),
    )
    yield chart("Gradient norm", lines("grad_norm"), across, _NUMBER)


def _speeds(course: Course, by: str) -> list[Point]:
    spans = pairwise(course.steps[:: len(course.steps) // 80 + 1])
    return [
        (b[by], (b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]))
        for a, b in spans
        if b["seconds"] > a["seconds"]
    ]


def _memory(course: Course, by: str) -> list[Point]:
    rows = [row for row in course.history if is_number(row.get("memory")) and row["memory"] and course.steps]
    steps, places = ([row[name] for row in course.steps] for name in ("step", by))
    return [(float(np.interp(row["step"], steps, places)), row["memory"]) for row in rows]


def _details(run: _Run) -> str:
    samples = list({row["step"]: row["sample"] for row in run.course.history if "sample" in row}.items())
    shown = (
        [samples[n] for n in np.unique(np.linspace(0, len(samples) - 1, _MOST_SAMPLES, dtype=int))] if samples else []
    )
    return (
        _table("Samples", ["Step", "Text"], shown, "text")
        + _table("Plan", ["", "Value", "Reason"], _plan_rows(run))
        + _table(
            "Data", ["", str(_ledger(run).get("unit", "records")).capitalize(), "Size"], _ledger_rows(_ledger(run))
        )
        + (
            _table("Events", ["Step", "Event"], sorted(_events(run.course), key=lambda row: row[0]), "text")
            or "<h2>Events</h2>None."
        )
    )


def _plan_rows(run: _Run) -> list[tuple[str, str, str]]:
    """The plan is made once, so an extended run's rows say what the new budget has changed."""
    if not run.plan:
        return []
    rows = {name: (value, run.plan.reasons.get(name, "")) for name, value in run.plan.values().items()}
    if extensions := [row for row in run.course.history if "earlier_budget" in row]:
        first = extensions[0]["earlier_budget"]
        last = extensions[-1]
        so_far = format_count(run.course.last.get("tokens", 0)) + ("" if run.summary else " so far")
        rows["tokens"] = so_far, f"extended to {last['budget']}; the choices below were made for {first}"
        rows["schedule"] = rows["schedule"][0], f"begun again after step {last['step']:,}, for the rest of the budget"
    return [(name, *row) for name, row in rows.items()]


def _ledger(run: _Run) -> Row:
    """A live run noted it as it began."""
    return dict(
        run.summary.get("ledger")
        or next((row["ledger"] for row in reversed(run.course.history) if "ledger" in row), {})
    )


def _ledger_rows(ledger: Row) -> Iterator[tuple[str, Any, str]]:
    if not ledger:
        return
    sizes = ledger["bytes"]
    for name in ("read", "kept", "held_out"):
        yield _spoken(name), ledger[name], format_bytes(sizes[name]) if sizes[name] else ""
    for reason, count in ledger["dropped"].items():
        yield f"Dropped: {reason.replace('_', ' ')}", count, format_bytes(sizes["dropped"].get(reason, 0))
    if ledger.get("truncated"):
        yield "Kept, but truncated", ledger["truncated"], ""
    yield "To train on", "", f"{format_count(ledger['kept_tokens'])} tokens"


def _events(course: Course) -> Iterator[tuple[int, str]]:
    for row in course.history:
        if "resumed" in row:
            yield (
                row["step"],
                "Resumed from this step's checkpoint"
                + f", on {row['resumed']} processes" * (row["resumed"] != 1)
                + ".",
            )
        if "earlier_budget" in row:
            yield row["step"], f"The budget was changed from {row['earlier_budget']} to {row.get('budget')}."
    for row in course.notable:
        if "skipped" in row:
            yield row["step"], f"Skipped: a {row['skipped']} update."
    yield from (
        (row["step"] if is_number(row.get("step")) else 0, row["text"])
        for row in course.notices
        if " was skipped: " not in str(row["text"])
    )
