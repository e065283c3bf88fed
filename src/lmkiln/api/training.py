"""Starting runs, and going on with them."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location, Sources, locations
from lmkiln.config.checks import check_train_options
from lmkiln.config.commands import (
    DemoOptions,
    ResumeOptions,
)
from lmkiln.config.loading import build, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.demo_text import write_demo_text
from lmkiln.display import display
from lmkiln.events import Reporter
from lmkiln.files import cache_folder
from lmkiln.hub import locate
from lmkiln.run_folder import RunFolder
from lmkiln.runtime import runs
from lmkiln.tasks import task_class


def train(task: str | None = None, *sources: Sources, config: Location | None = None, **options: Any) -> dict[str, Any]:
    """Train a model, or go on with the run in `out`. Returns the summary, with the folder under "run"."""
    settings = _train_options(task, sources, config, options)
    with display() as sink:
        return dict(runs.without_a_run("dry-run", settings, sink) if settings.dry_run else runs.start(settings, sink))


def prepare(
    task: str | None = None, *sources: Sources, config: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Fill the cache, so that `train` with the same arguments tokenizes and downloads nothing."""
    settings = _train_options(task, sources, config, options)
    with display() as sink:
        return dict(runs.without_a_run("prepare", settings, sink))


def resume(run: Location, **options: Any) -> dict[str, Any]:
    """Go on with a run. `budget` is a new total, which extends even a finished run."""
    budget = build(ResumeOptions, options).budget
    with display() as sink:
        return runs.resume(RunFolder.existing(os.fspath(run)), budget, sink)


def demo(**options: Any) -> dict[str, Any]:
    """Train for a minute on Python's own documentation, with no download."""
    settings = build(DemoOptions, options)
    text = cache_folder() / "demo" / f"python-{sys.version_info.major}.{sys.version_info.minor}.txt"
    if not text.exists():
        write_demo_text(text)
    names = (Path("runs") / (f"demo-{number}" if number > 1 else "demo") for number in itertools.count(1))
    out = settings.out or next(name for name in names if not name.exists())
    return train("causal", text, budget=settings.budget, out=out)


def _train_options(
    task: str | None, sources: Sequence[Sources], config: Location | None, options: dict[str, Any]
) -> TrainOptions:
    named = {"task": task, "data.sources": locations(sources) or None}
    settings = build(TrainOptions, read_config(TrainOptions, config) if config else {}, options, named)
    task_class(settings.task)
    check_train_options(settings)
    for name, what in ((settings.base, "model"), (settings.named_tokenizer, "tokenizer")):
        if name:
            locate(name, what)
    if settings.optimizer.lr and not settings.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
    return settings
