"""Puts the report's page together. The page forbids itself scripts and the network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln.config.loader import flag
from lmkiln.runs.comparison import compare, setting_text
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.report.charts import COLOURS
from lmkiln.runs.report.curves import curves
from lmkiln.runs.report.markup import cells, table, text
from lmkiln.runs.report.reported_run import ReportedRun
from lmkiln.runs.report.tables import tables
from lmkiln.util.events import Reporter
from lmkiln.util.files import set_aside, written


def keep_anothers_file(out: Path, reporter: Reporter) -> None:
    """Sets aside a file at a report's default place, unless it is an earlier report."""
    if out.is_file() and b" - lmkiln</title>" not in out.read_bytes():
        reporter.notice(f"{out} is not a report of lmkiln's, so it is kept as {set_aside(out)}.")


def write_report(folders: Sequence[RunFolder], out: Path, by: str | None = None) -> None:
    """Writes the page of one run, or a page that compares several."""
    runs = list(map(ReportedRun.read, folders, _names(folders)))
    if len(runs) == 1:
        title = runs[0].name
        overview = _overview(runs[0])
        details = tables(runs[0])
    else:
        title = f"{len(runs)} runs"
        overview = _comparison(runs, compare(folders, by))
        details = "".join(f"<details><summary>{text(run.name)}</summary>{tables(run)}</details>" for run in runs)
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{text(title)} - lmkiln</title><style>{style}</style></head>
<body><h1>{text(title)}</h1>{overview}
<section><h2>Curves</h2>
<input type="radio" name="across" id="by-time" checked><label for="by-time">Against time</label>
<input type="radio" name="across" id="by-tokens"><label for="by-tokens">Against tokens</label>
<div class="charts by-time">{"".join(curves(runs, "seconds")) or "No step has been taken yet."}</div>
<div class="charts by-tokens">{"".join(curves(runs, "tokens"))}</div></section>
{details}
</body></html>
"""
    with written(out) as file:
        file.write(page.encode(errors="replace"))


def _names(folders: Sequence[RunFolder]) -> list[str]:
    """Returns the folders' names, with their parents' if two are alike."""
    paths = [folder.path.absolute() for folder in folders]
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        return [f"{path.parent.name}/{path.name}" for path in paths]
    return names


def _overview(run: ReportedRun) -> str:
    about = [run.plan.task, run.plan.values()["model"]] if run.plan else []
    about += [f"budget {run.budget}", run.state]
    cards = "".join(f"<div><dt>{text(name)}</dt><dd>{text(value)}</dd></div>" for name, value in run.figures().items())
    return f'<div class="faint">{text(" · ".join(about))}</div><dl>{cards}</dl>'


def _comparison(runs: Sequence[ReportedRun], compared: dict[str, Any]) -> str:
    """Returns a table of the runs, with the settings that differ and then the figures."""
    figures = [run.figures() for run in runs]
    titles = list(dict.fromkeys(title for each in figures for title in each))
    rows = []
    verdict = ""
    for number, (run, row) in enumerate(zip(runs, compared["runs"], strict=True)):
        name = f'<td><b class="c{number % COLOURS}">● {text(run.name)}</b></td>'
        values = [*map(setting_text, row["settings"].values()), *(figures[number].get(title, "") for title in titles)]
        rows.append(f"<tr>{name}{cells([*values, run.state])}</tr>")
        if row["run"] == compared["best"]:
            verdict = f'<p id="best">Best by {text(compared["by"].replace("_", " "))}: <b>{text(run.name)}</b></p>'
    return verdict + table(["Run", *map(flag, compared["runs"][0]["settings"]), *titles, "State"], rows, "compared")
