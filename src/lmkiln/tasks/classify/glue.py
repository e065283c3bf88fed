"""The GLUE suite, which fine-tunes a base model on each task and scores it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lmkiln.config.commands import EvaluateOptions
from lmkiln.util.errors import InputError

Command = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class _GlueTask:
    metrics: tuple[str, ...]  # Its score is their mean, as on the leaderboard.
    data: dict[str, str] = field(default_factory=dict)  # The --data options that its files need.
    dev: tuple[str, ...] = ("dev",)


_GLUE = {
    "CoLA": _GlueTask(("matthews",), {"column": "4", "label": "2"}),
    "SST-2": _GlueTask(("accuracy",)),
    "MRPC": _GlueTask(("accuracy", "f1")),
    "STS-B": _GlueTask(("pearson", "spearman")),
    "QQP": _GlueTask(("accuracy", "f1")),
    "MNLI": _GlueTask(("accuracy",), dev=("dev_matched", "dev_mismatched")),
    "QNLI": _GlueTask(("accuracy",)),
    "RTE": _GlueTask(("accuracy",)),
    "WNLI": _GlueTask(("accuracy",)),
}


def run_glue(
    base: str, options: EvaluateOptions, train: Command, evaluate: Command, new_folder: Callable[[str], Path]
) -> dict[str, Any]:
    """Returns the score of each task that --suite-data has a folder for, and their average."""
    found = _find_tasks(Path(options.suite_data or "").expanduser())
    out = Path(options.out).expanduser() if options.out else new_folder("glue")
    results = {}
    for name, (training, *devs) in found.items():
        task = _GLUE[name]
        run = out / name.lower()
        settings = {"data": task.data, "device": options.device}
        train("classify", training, base=base, valid=devs[0], budget=options.budget or "3epochs", out=run, **settings)
        scores = [evaluate(run, dev, **settings) for dev in devs]
        score = fmean(each[metric] for each in scores for metric in task.metrics)
        scores[0].pop("sections", None)  # The run's report has them.
        results[name.lower()] = {"score": score, "metric": " and ".join(task.metrics), **scores[0], "run": str(run)}
    return {"tasks": results, "average": fmean(result["score"] for result in results.values())}


def _find_tasks(folder: Path) -> dict[str, list[Path]]:
    """Returns each task's training file, then its dev files. All are found before any training starts."""
    present = {path.name.lower().replace("-", ""): path for path in folder.glob("*") if path.is_dir()}
    found = {}
    for name, task in _GLUE.items():
        if place := present.get(name.lower().replace("-", "")):
            found[name] = [_file(place, stem) for stem in ("train", *task.dev)]
    if not found:
        raise InputError(f"--suite-data {folder} has no folder named for a GLUE task: {', '.join(_GLUE)}.")
    return found


def _file(folder: Path, stem: str) -> Path:
    for name in (stem, stem.replace("dev", "validation")):
        if files := sorted(folder.glob(f"{name}.*")):
            return files[0]
    raise InputError(f"{folder} has no {stem}.tsv. Add it, or move that task's folder away.")
