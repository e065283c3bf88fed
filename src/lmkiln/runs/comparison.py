"""Says which settings differ between runs, what each scored, and which is best."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln.config.loader import flatten
from lmkiln.config.options import TrainOptions
from lmkiln.runs.folder import UNRECORDED_OPTIONS, RunFolder
from lmkiln.runs.locations import DATA_OPTIONS
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.files import read_json
from lmkiln.util.files.provenance import GIVEN_DATA

Scores = dict[str, float]
_LOWER_IS_BETTER = {"loss", "perplexity", "bits", "error", "mse", "rmse", "mae", "fkgl"}  # As words of a name.


def compare(runs: Sequence[RunFolder], by: str | None = None) -> dict[str, Any]:
    """Returns each run's state, scores and differing settings, and the `best` run `by` some metric."""
    options = [run.options() for run in runs]
    scores = [_scores(run) for run in runs]
    rows: list[dict[str, Any]] = [
        {"run": str(run.path), "state": _state(run), "settings": settings, "scores": found}
        for run, settings, found in zip(runs, differences(options), scores, strict=True)
    ]
    finished = [row for row, found in zip(rows, scores, strict=True) if found]
    if not finished or (not by and len({each.task for each in options}) > 1):
        return {"runs": rows, "best": None, "by": None}
    by = _metric(by, options[0].task, list(filter(None, scores)))
    sign = 1 if _LOWER_IS_BETTER & set(by.split("_")) else -1
    # Scores on a few examples often tie.
    best = min(finished, key=lambda row: (sign * row["scores"][by], row["scores"].get("loss", 0)))
    return {"runs": rows, "best": best["run"], "by": by}


def differences(options: Sequence[TrainOptions]) -> list[dict[str, Any]]:
    """Returns for each run its values of the options that are not the same in all. One that is derived is None."""
    given = [flatten(AllOptions, each.model_dump(exclude=UNRECORDED_OPTIONS)) for each in options]
    for values in given:  # Each run has its own copy of data from memory, which is named by its content.
        for key in values.keys() & set(DATA_OPTIONS):
            values[key] = [Path(name).name if GIVEN_DATA.fullmatch(Path(name).name) else name for name in values[key]]
    keys = dict.fromkeys(key for values in given for key in values)
    differing = [key for key in keys if any(values.get(key) != given[0].get(key) for values in given)]
    return [{key: values.get(key) for key in differing} for values in given]


def setting_text(value: Any) -> str:
    """Returns an option's value as a table shows it."""
    if value is None or value in ([], {}):
        return "default"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _state(run: RunFolder) -> str:
    if not run.is_finished():
        return "not finished"
    return "diverged" if read_json(run.summary).get("diverged") else "finished"


def _scores(run: RunFolder) -> Scores:
    summary = read_json(run.summary) if run.is_finished() else {}
    numbers = {name: value for name, value in summary.items() if isinstance(value, int | float)}
    return {
        name.removeprefix("valid_"): value
        for name, value in numbers.items()
        if name.startswith("valid_") and math.isfinite(value)
    }


def _metric(wanted: str | None, task: str, scores: Sequence[Scores]) -> str:
    """Returns the metric that was asked for, or else the task's main one. All the runs must have it."""
    common = [name for name in scores[0] if all(name in each for each in scores)]
    if wanted is None:
        return next((name for name in (TASKS[task].scores if task in TASKS else ()) if name in common), "loss")
    name = wanted.lower().removeprefix("valid_")
    if name not in common:
        raise InputError(
            f"These runs have no metric {wanted}.{did_you_mean(name, common)} They have: {', '.join(common)}."
        )
    return name
