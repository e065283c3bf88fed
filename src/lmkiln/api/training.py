"""The functions that start runs, and go on with them."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Data, Location
from lmkiln.api.demo_text import write_demo_text
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData
from lmkiln.api.train_options import needs_this_process, train_options
from lmkiln.config.commands import DemoOptions, ResumeOptions
from lmkiln.config.languages import split_language
from lmkiln.config.loader import build, flatten
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.reading.corpus import Corpus
from lmkiln.distributed.ranks import launched_rank_info
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import DATA_OPTIONS
from lmkiln.supervisor import commands, slurm
from lmkiln.supervisor.rendezvous import run_on_all_ranks
from lmkiln.supervisor.restarts import Launch
from lmkiln.tasks import DEFAULT_TASK, AllOptions, ExampleTask, Task
from lmkiln.util import own_code
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder


def train(
    task: str | type[Task | ExampleTask] | None = None,
    *sources: Data,
    config: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains a model, or goes on with the run in `out`. Returns the summary, with the folder under "run"."""
    with GivenData() as given:
        places, options = given.for_training(sources, options)
        return start(train_options(task, places, config, options), given.files)


def start(settings: TrainOptions, given: Sequence[Path]) -> dict[str, Any]:
    """Does the work of `train`, once its options are checked. `given` are the files that hold data from memory."""
    if settings.launcher == "slurm":
        _check_sources(settings)
        script = slurm.batch_script(Path(settings.out or "runs/RUN"), settings)  # It refuses before a run is made.
        if settings.dry_run:
            return {"script": script}
    if settings.dry_run:
        return _launch(settings, partial(commands.run_in_scratch_folder, "dry-run", settings))
    return _launch(settings, partial(commands.start, settings, given))


def prepare(
    task: str | type[Task | ExampleTask] | None = None,
    *sources: Data,
    config: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fills the cache, so that `train` with the same arguments tokenizes and downloads nothing."""
    with GivenData() as given:
        places, options = given.for_training(sources, options)
        settings = train_options(task, places, config, options)
        return _launch(settings, partial(commands.run_in_scratch_folder, "prepare", settings))


def resume(run: Location, **options: Any) -> dict[str, Any]:
    """Goes on with a run. `budget` is a new total, which extends even a finished run.

    `device` and `precision` replace the run's own from here on.
    """
    given = build(ResumeOptions, options)
    folder = RunFolder.existing(os.fspath(run))
    earlier = folder.options()
    code = list(map(own_code.anchored, given.code)) or own_code.remembered(folder.path)
    is_inline = given.launcher == "inline" or (not given.launcher and needs_this_process(earlier))
    changes = {
        "code": code,
        "out": str(folder.path),
        "processes": given.processes,
        "launcher": "inline" if is_inline else "local",
    }
    return _launch(earlier.model_copy(update=changes), partial(commands.resume, folder, given))


def _launch(options: TrainOptions, work: Callable[[Launch], dict[str, Any]]) -> dict[str, Any]:
    """Calls `work` with the display open. Under torchrun or srun rank 0 calls it, and the other ranks follow."""
    rank_info = launched_rank_info() if options.launcher != "slurm" else None
    if rank_info and options.launcher == "inline":
        raise InputError("--launcher inline is one process alone, and torchrun or srun started several. Leave it out.")
    is_leader = rank_info is None or rank_info.rank == 0
    with display(live=is_leader) as sink:
        launch = Launch(sink, options.code, inline=options.launcher == "inline", processes=options.processes)
        if not rank_info:
            return work(launch)
        timeout = parse_duration(options.stall_timeout).amount
        return run_on_all_ranks(
            rank_info, options.out, timeout, sink, lambda leader: work(replace(launch, rank_info=leader))
        )


def _check_sources(options: TrainOptions) -> None:
    """Looks for the local data now, so that a misspelt path does not have to wait its turn in the queue."""
    given = flatten(AllOptions, options.model_dump())
    for key in DATA_OPTIONS:
        for name in given[key]:
            if "://" not in name:
                Corpus.find([split_language(name)[1]], options.data, Reporter())


def demo(**options: Any) -> dict[str, Any]:
    """Trains for a minute on Python's own documentation, with no download."""
    settings = build(DemoOptions, options)
    text = cache_folder() / "demo" / f"python-{sys.version_info.major}.{sys.version_info.minor}.txt"
    if not text.exists():
        write_demo_text(text)
    names = (Path("runs") / (f"demo-{number}" if number > 1 else "demo") for number in itertools.count(1))
    out = settings.out or next(name for name in names if not name.exists())
    return train(DEFAULT_TASK, text, budget=settings.budget, out=out)
