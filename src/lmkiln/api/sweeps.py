"""Trains once for each combination of some options' values, and names the best run."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Data, Location
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData
from lmkiln.api.train_options import train_options
from lmkiln.api.training import start
from lmkiln.config.limits import MAX_SWEEP_RUNS
from lmkiln.config.loader import fields_of, flag, flatten, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.config.values import takes_list
from lmkiln.runs.comparison import compare, differences
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import DATA_OPTIONS, anchored
from lmkiln.runs.report.page import keep_anothers_file, write_report
from lmkiln.tasks import AllOptions, ExampleTask, Task
from lmkiln.util.errors import InputError, LmkilnError, Stopped
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for

_NOT_VARIED = ("task", "out", "code", "dry_run", "track", "data.column", "data.label", *DATA_OPTIONS)
_LONGEST_NAME = 80


def sweep(
    task: str | type[Task | ExampleTask] | None = None,
    *sources: Data,
    config: Location | None = None,
    by: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Takes the arguments of `train`, with lists of values. Returns the `runs`, and the `best` of them `by` a metric.

    Repeating the call goes on with the runs that have not finished.
    """
    with GivenData() as given, display(live=False) as sink:
        reporter = Reporter(sink)
        places, options = given.for_training(sources, options)
        varied = _varied((read_config(AllOptions, config) if config else {}) | options)
        combinations = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
        every = [train_options(task, places, config, options | each) for each in combinations]
        if every[0].dry_run:
            raise InputError("A sweep has no --dry-run. Try one of its combinations with `lmkiln train --dry-run`.")
        out = Path(every[0].out or _default_folder(every[0], varied, given.files)).expanduser()
        if RunFolder(out).is_lmkilns():
            raise InputError(f"{out} is a run, and a sweep needs a folder for its runs. Give another --out.")
        runs = [RunFolder(out / _folder_name(each)) for each in combinations]
        errors = {}
        for number, (run, settings) in enumerate(zip(runs, every, strict=True), 1):
            reporter.say(f"Run {number} of {len(runs)}: {run.path}")
            try:
                start(settings.model_copy(update={"out": str(run.path)}), given.files)
            except Stopped as stop:
                stop.args = (f"Stopped in run {number} of {len(runs)}. To go on, repeat the command.",)
                raise
            except LmkilnError as error:  # A rate that diverges, or a shape that doesn't fit, is a result too.
                reporter.notice(f"{run.path} failed: {error}")
                errors[str(run.path)] = error
            if by and run.is_finished():
                compare([run], by)  # A misspelt metric should not wait for the last run.
        if len(errors) == len(runs):
            raise errors[str(runs[0].path)]
        started = [run for run in runs if run.started]
        result = compare(started, by)
        report = out / "report.html"
        keep_anothers_file(report, reporter)
        write_report(started, report, by)
    # A run that was refused has left no folder to read its settings from.
    found = {row["run"]: row for row in result["runs"]}
    rows = []
    for run, differing in zip(runs, differences(every), strict=True):
        name = str(run.path)
        failure = {"state": "failed", "error": str(errors[name])} if name in errors else {}
        rows.append({"run": name, "scores": {}, **found.get(name, {}), "settings": differing, **failure})
    return {"out": str(out), "report": str(report), **result, "runs": rows}


def _varied(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns the options that have several values. One that takes a list has several only as a list of lists."""
    fields = dict(fields_of(AllOptions))
    varied = {}
    for key in sorted(options.keys() - set(_NOT_VARIED)):
        if not isinstance(values := options[key], list | tuple | range):
            continue
        if takes_list(fields[key]) and not any(isinstance(each, list | tuple | dict) for each in values):
            continue
        if not values:
            raise InputError(f"{flag(key)} has an empty list of values. Give some, or leave it out.")
        varied[key] = list({str(each): each for each in values[: MAX_SWEEP_RUNS + 1]}.values())
    count = math.prod(map(len, varied.values()))
    if not varied:
        raise InputError("Nothing varies. Give an option several values, as in --seed 0,1,2 or seed=[0, 1, 2].")
    if count > MAX_SWEEP_RUNS:
        raise InputError(f"These values make more runs than the limit of {MAX_SWEEP_RUNS:,}. Give fewer.")
    return varied


def _default_folder(first: TrainOptions, varied: Mapping[str, Any], given: list[Path]) -> Path:
    """Names the folder by all that doesn't vary, so that the same command finds it again, even with more values."""
    names = {str(file): file.name for file in given}
    fixed = flatten(AllOptions, anchored(first).model_dump(exclude_unset=True))
    fixed |= {key: [names.get(name, name) for name in fixed[key]] for key in DATA_OPTIONS if key in fixed}
    return Path("runs") / f"sweep-{name_for(sorted((fixed | dict.fromkeys(varied)).items()))[:8]}"


def _folder_name(combination: Mapping[str, Any]) -> str:
    """Returns a name such as lr-0.001_seed-2. A hash tells apart values that a file's name can't hold."""
    name = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in combination.items())
    plain = re.sub(r"[^a-z0-9_.-]+", "-", name.lower()).strip("-.")[:_LONGEST_NAME]
    return name if name == plain else f"{plain}-{name_for(name)[:6]}"
