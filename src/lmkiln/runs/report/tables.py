"""The report's tables on one run: its task's own, its samples, its plan, its data and its events."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lmkiln.config.units import format_bytes, format_count
from lmkiln.runs.report.history import History, Row, is_number
from lmkiln.runs.report.markup import titled_table
from lmkiln.runs.report.reported_run import ReportedRun
from lmkiln.scoring.findings import cell_text

_MOST_SAMPLES = 12  # Enough to see the model change, and few enough to read.


def tables(run: ReportedRun) -> str:
    """Returns the HTML of them all."""
    ledger = _ledger(run)
    unit = str(ledger.get("unit", "records")).capitalize()
    events = sorted(_event_rows(run.history), key=lambda row: row[0])
    parts = [
        *map(_section, run.summary.get("sections", [])),
        titled_table("Samples", ["Step", "Text"], _sample_rows(run.history), "text"),
        titled_table("Plan", ["", "Value", "Reason"], _plan_rows(run)),
        titled_table("Data", ["", unit, "Size"], _ledger_rows(ledger)),
        titled_table("Events", ["Step", "Event"], events, "text") or "<h2>Events</h2>None.",
    ]
    return "".join(parts)


def _section(section: Row) -> str:
    rows = [list(map(cell_text, row)) for row in section["rows"]]
    return titled_table(section["title"], section["columns"], rows, "found")


def _sample_rows(history: History) -> list[tuple[int, str]]:
    """Returns evenly spaced samples, with the first and the last."""
    samples = list({row["step"]: row["sample"] for row in history.events if "sample" in row}.items())
    if not samples:
        return []
    chosen = np.unique(np.linspace(0, len(samples) - 1, _MOST_SAMPLES, dtype=int))
    return [samples[index] for index in chosen]


def _plan_rows(run: ReportedRun) -> list[tuple[str, str, str]]:
    """Returns each choice with its reason. The plan is made once, so an extension's changes are added here."""
    if not run.plan:
        return []
    rows = {name: (value, run.plan.reasons.get(name, "")) for name, value in run.plan.values().items()}
    if extensions := [row for row in run.history.events if "earlier_budget" in row]:
        first = extensions[0]["earlier_budget"]
        last = extensions[-1]
        tokens = format_count(run.history.last_step.get("tokens", 0))
        if not run.summary:
            tokens += " so far"
        rows["tokens"] = (tokens, f"extended to {last['budget']}; the choices below were made for {first}")
        rows["schedule"] = (rows["schedule"][0], f"begun again after step {last['step']:,}, for the rest of the budget")
    return [(name, *row) for name, row in rows.items()]


def _ledger(run: ReportedRun) -> Row:
    """Returns the data's ledger from the summary or, for a live run, as it was logged at the start."""
    logged = (row["ledger"] for row in reversed(run.history.events) if "ledger" in row)
    return dict(run.summary.get("ledger") or next(logged, {}))


def _ledger_rows(ledger: Row) -> Iterator[tuple[str, Any, str]]:
    if not ledger:
        return
    sizes = ledger["bytes"]
    for name, title in (("read", "Read"), ("kept", "Kept"), ("held_out", "Held out")):
        yield title, ledger[name], format_bytes(sizes[name]) if sizes[name] else ""
    for reason, count in ledger["dropped"].items():
        yield f"Dropped: {reason.replace('_', ' ')}", count, format_bytes(sizes["dropped"].get(reason, 0))
    if ledger.get("truncated"):
        yield "Kept, but truncated", ledger["truncated"], ""
    yield "To train on", "", f"{format_count(ledger['kept_tokens'])} tokens"


def _event_rows(history: History) -> Iterator[tuple[int, str]]:
    for row in history.events:
        if "resumed" in row:
            processes = "" if row["resumed"] == 1 else f", on {row['resumed']} processes"
            yield row["step"], f"Resumed from this step's checkpoint{processes}."
        if "earlier_budget" in row:
            yield row["step"], f"The budget was changed from {row['earlier_budget']} to {row.get('budget')}."
    for row in history.notable_steps:
        if "skipped" in row:
            yield row["step"], f"Skipped: a {row['skipped']} update."
    for row in history.notices:
        if " was skipped: " not in str(row["text"]):  # Those are listed above.
            step = row["step"] if is_number(row.get("step")) else 0
            yield step, row["text"]
