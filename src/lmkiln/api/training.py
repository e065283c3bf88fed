"""Starting runs, and going on with them."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location, Sources, locations
from lmkiln.api.demo_text import write_demo_text
from lmkiln.api.display import display
from lmkiln.config.checks import check_train_options
from lmkiln.config.commands import (
    DemoOptions,
    ResumeOptions,
)
from lmkiln.config.loader import build, flatten, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.languages import split_language
from lmkiln.distributed.ranks import launched_rank_info
from lmkiln.hub.names import locate
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import DATA_OPTIONS
from lmkiln.supervisor import commands, slurm
from lmkiln.supervisor.rendezvous import gathered
from lmkiln.supervisor.restarts import Launch
from lmkiln.tasks import DEFAULT_TASK, AllOptions, ExampleTask, Task, find_task
from lmkiln.tasks.options import check_task_options, require_task_extras
from lmkiln.util import own_code
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder


def train(
    task: str | type[Task | ExampleTask] | None = None,
    *sources: Sources,
    config: Location | None = None,
    **options: Any,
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
        partial(commands.without_a_run, "dry-run", settings) if settings.dry_run else partial(commands.start, settings),
    )


def prepare(
    task: str | type[Task | ExampleTask] | None = None,
    *sources: Sources,
    config: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fill the cache, so that `train` with the same arguments tokenizes and downloads nothing."""
    settings = _train_options(task, sources, config, options)
    return _launched(settings, partial(commands.without_a_run, "prepare", settings))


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
    return _launched(earlier.model_copy(update=changes), partial(commands.resume, folder, given))


def _launched(options: TrainOptions, work: Callable[[Launch], dict[str, Any]]) -> dict[str, Any]:
    rank_info = launched_rank_info() if options.launcher != "slurm" else None
    if rank_info and options.launcher == "inline":
        raise InputError("--launcher inline is one process alone, and torchrun or srun started several. Leave it out.")
    with display(live=not (rank_info and rank_info.rank)) as sink:
        launch = Launch(sink, options.code, None, options.launcher == "inline", options.processes)
        if not rank_info:
            return work(launch)
        timeout = parse_duration(options.stall_timeout).amount
        return gathered(rank_info, options.out, timeout, sink, lambda leader: work(replace(launch, rank_info=leader)))


def _check_sources(options: TrainOptions) -> None:
    """A misspelt path should not have to wait its turn in the queue."""
    given = flatten(AllOptions, options.model_dump())
    for name in (name for key in DATA_OPTIONS for name in given[key]):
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
    return train(DEFAULT_TASK, text, budget=settings.budget, out=out)


def _train_options(
    task: str | type[Task | ExampleTask] | None,
    sources: Sequence[Sources],
    config: Location | None,
    options: dict[str, Any],
) -> TrainOptions:
    named = {"task": task, "data.sources": locations(sources) or None}
    stored = read_config(AllOptions, config) if config else {}
    settings = build(AllOptions, stored, options, named)
    if not own_code.is_own(settings.task):
        find_task(settings.task)
    if _needs_this_process(settings) and settings.launcher != "inline":
        if "launcher" in settings.model_fields_set:
            raise InputError(
                "No other process can find a class that is defined here. Put it in a file, or use launcher='inline'."
            )
        settings = build(AllOptions, stored, options, named, {"launcher": "inline"})
    # A run's own config may be someone else's, so naming it is not naming its code.
    naming = build(AllOptions, options, named) if config and Path(config).name == "run.toml" else settings
    places = [own_code.place_of(name) for name in (naming.task, naming.model.arch or "") if own_code.is_own(name)]
    settings = settings.model_copy(update={"code": list(map(own_code.anchored, [*places, *naming.code]))})
    check_task_options(settings)
    check_train_options(settings)
    require_task_extras(settings)
    for name, what in ((settings.base, "model"), (settings.named_tokenizer, "tokenizer")):
        if name:
            locate(name, what)
    if settings.optimizer.lr and not settings.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
    return settings
