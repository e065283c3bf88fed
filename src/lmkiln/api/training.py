"""Starting runs, and going on with them."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln import own_code
from lmkiln.api.arguments import Location, Sources, locations
from lmkiln.config.checks import check_train_options
from lmkiln.config.commands import (
    DemoOptions,
    ResumeOptions,
)
from lmkiln.config.loading import build, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.corpus import Corpus
from lmkiln.data.languages import split_language
from lmkiln.demo_text import write_demo_text
from lmkiln.display import display
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.files import cache_folder
from lmkiln.hub import locate
from lmkiln.run_folder import RunFolder
from lmkiln.runtime import runs, slurm
from lmkiln.runtime.gathering import gathered
from lmkiln.runtime.supervisor import Launch
from lmkiln.seat import launched_seat
from lmkiln.tasks import Task, task_class


def train(
    task: str | type[Task] | None = None, *sources: Sources, config: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Train a model, or go on with the run in `out`. Returns the summary, with the folder under "run"."""
    settings = _train_options(task, sources, config, options)
    if settings.launcher == "slurm":
        _check_sources(settings)
        script = slurm.batch_script(Path(settings.out or "runs/RUN"), settings)  # It refuses before a run is made.
        if settings.dry_run:
            return {"script": script}
    return _launched(
        settings,
        partial(runs.without_a_run, "dry-run", settings) if settings.dry_run else partial(runs.start, settings),
    )


def prepare(
    task: str | type[Task] | None = None, *sources: Sources, config: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Fill the cache, so that `train` with the same arguments tokenizes and downloads nothing."""
    settings = _train_options(task, sources, config, options)
    return _launched(settings, partial(runs.without_a_run, "prepare", settings))


def resume(run: Location, **options: Any) -> dict[str, Any]:
    """Go on with a run. `budget` is a new total, which extends even a finished run.

    `device` and `precision` replace the run's own from here on.
    """
    given, folder = build(ResumeOptions, options), RunFolder.existing(os.fspath(run))
    earlier = folder.options()
    code = list(map(own_code.anchored, given.code)) or own_code.remembered(folder.path)
    is_inline = given.launcher == "inline" or (not given.launcher and _needs_this_process(earlier))
    changes = {
        "code": code,
        "out": str(folder.path),
        "processes": given.processes,
        "launcher": "inline" if is_inline else "local",
    }
    return _launched(earlier.model_copy(update=changes), partial(runs.resume, folder, given))


def _launched(options: TrainOptions, work: Callable[[Launch], dict[str, Any]]) -> dict[str, Any]:
    seat = launched_seat() if options.launcher != "slurm" else None
    if seat and options.launcher == "inline":
        raise InputError("--launcher inline is one process alone, and torchrun or srun started several. Leave it out.")
    with display(live=not (seat and seat.rank)) as sink:
        launch = Launch(sink, options.code, None, options.launcher == "inline", options.processes)
        if not seat:
            return work(launch)
        timeout = parse_duration(options.stall_timeout).amount
        return gathered(seat, options.out, timeout, sink, lambda leader: work(replace(launch, seat=leader)))


def _check_sources(options: TrainOptions) -> None:
    """A misspelt path should not have to wait its turn in the queue."""
    sides = (options.source, options.target, options.valid_source, options.valid_target, options.valid_references)
    for name in (name for names in (options.data.sources, options.valid, *sides) for name in names):
        if "://" not in name:
            Corpus.find([split_language(name)[1]], options.data, Reporter())


def _needs_this_process(options: TrainOptions) -> bool:
    return any(name.startswith(f"{own_code.IN_THIS_PROCESS}:") for name in (options.task, options.model.arch or ""))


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
    task: str | type[Task] | None, sources: Sequence[Sources], config: Location | None, options: dict[str, Any]
) -> TrainOptions:
    named = {"task": task, "data.sources": locations(sources) or None}
    stored = read_config(TrainOptions, config) if config else {}
    settings = build(TrainOptions, stored, options, named)
    if not own_code.is_own(settings.task):
        task_class(settings.task)
    if _needs_this_process(settings) and settings.launcher != "inline":
        if "launcher" in settings.model_fields_set:
            raise InputError(
                "No other process can find a class that is defined here. Put it in a file, or use launcher='inline'."
            )
        settings = build(TrainOptions, stored, options, named, {"launcher": "inline"})
    # A run's own config may be someone else's, so naming it is not naming its code.
    naming = build(TrainOptions, options, named) if config and Path(config).name == "run.toml" else settings
    places = [own_code.place_of(name) for name in (naming.task, naming.model.arch or "") if own_code.is_own(name)]
    settings = settings.model_copy(update={"code": list(map(own_code.anchored, [*places, *naming.code]))})
    check_train_options(settings)
    for name, what in ((settings.base, "model"), (settings.named_tokenizer, "tokenizer")):
        if name:
            locate(name, what)
    if settings.optimizer.lr and not settings.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
    return settings
