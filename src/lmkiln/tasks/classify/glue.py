"""The GLUE and SuperGLUE suites, which fine-tune a base model on each task and score it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lmkiln.config.commands import EvaluateOptions
from lmkiln.tasks.classify import superglue
from lmkiln.util.errors import InputError

Command = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class _GlueTask:
    metrics: tuple[str, ...]  # Its score is their mean, as on the leaderboard.
    data: dict[str, str] = field(default_factory=dict)  # The --data options that its files need.
    dev: tuple[str, ...] = ("dev",)
    reshape: superglue.Reshape | None = None
    trained_as: str = "classify"

    def rows(self, file: Path) -> Any:
        return list(superglue.reshaped(file, self.reshape)) if self.reshape else file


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
_SUPERGLUE = {
    "BoolQ": _GlueTask(("accuracy",), reshape=superglue.boolq),
    "CB": _GlueTask(("accuracy", "f1"), reshape=superglue.entailment),
    "COPA": _GlueTask(("accuracy",), trained_as="choose"),
    "MultiRC": _GlueTask(("f1",), reshape=superglue.multirc),
    "RTE": _GlueTask(("accuracy",), reshape=superglue.entailment),
    "WiC": _GlueTask(("accuracy",), reshape=superglue.wic),
    "WSC": _GlueTask(("accuracy",), reshape=superglue.wsc),
}
_SUITES = {"glue": _GLUE, "superglue": _SUPERGLUE}


def run_glue(
    base: str, options: EvaluateOptions, train: Command, evaluate: Command, new_folder: Callable[[str], Path]
) -> dict[str, Any]:
    """Returns the score of each task that --suite-data has a folder for, and their average."""
    suite = options.suite or "glue"
    found = _find_tasks(Path(options.suite_data or "").expanduser(), _SUITES[suite])
    out = Path(options.out).expanduser() if options.out else new_folder(suite)
    results = {}
    for name, files in found.items():
        task = _SUITES[suite][name]
        training, *devs = map(task.rows, files)
        run = out / name.lower()
        settings = {"data": task.data, "device": options.device}
        budget = options.budget or "3epochs"
        train(task.trained_as, training, base=base, valid=devs[0], budget=budget, out=run, **settings)
        scores = [evaluate(run, dev, **settings) for dev in devs]
        score = fmean(each[metric] for each in scores for metric in task.metrics)
        scores[0].pop("sections", None)  # The run's report has them.
        results[name.lower()] = {"score": score, "metric": " and ".join(task.metrics), **scores[0], "run": str(run)}
    return {"tasks": results, "average": fmean(result["score"] for result in results.values())}


def _find_tasks(folder: Path, tasks: dict[str, _GlueTask]) -> dict[str, list[Path]]:
    """Returns each task's training file, then its dev files. All are found before any training starts."""
    present = {path.name.lower().replace("-", ""): path for path in folder.glob("*") if path.is_dir()}
    found = {}
    for name, task in tasks.items():
        if place := present.get(name.lower().replace("-", "")):
            found[name] = [_file(place, stem) for stem in ("train", *task.dev)]
    if not found:
        raise InputError(f"--suite-data {folder} has no folder named for a task of the suite: {', '.join(tasks)}.")
    return found


def _file(folder: Path, stem: str) -> Path:
    for name in (stem, stem.replace("dev", "validation"), stem.replace("dev", "val")):
        if files := sorted(folder.glob(f"{name}.*")):
            return files[0]
    raise InputError(f"{folder} has no {stem}.tsv. Add it, or move that task's folder away.")
