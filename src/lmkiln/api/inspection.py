"""Looking at data, runs, the machine and the cache."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location, Sources, locations
from lmkiln.api.display import display
from lmkiln.config.commands import (
    BatchesOptions,
    RecordsOptions,
)
from lmkiln.config.loader import build
from lmkiln.data.cache import entries as data_cache
from lmkiln.data.reading.corpus import Corpus
from lmkiln.runs.claims import is_claimed
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import relocated
from lmkiln.runs.report.history import read_course
from lmkiln.supervisor import slurm
from lmkiln.supervisor.doctor import diagnose
from lmkiln.training.jobs import open_data
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder


def records(*sources: Sources, **options: Any) -> Iterator[dict[str, str]]:
    """Each record as it is read: {"text": ...}."""
    parts = []
    for text, last in record_pieces(sources, options):
        parts.append(text)
        if last:
            yield {"text": "".join(parts)}
            parts = []


def record_pieces(sources: Sequence[Sources], options: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    settings, dropped = build(RecordsOptions, options), Counter[str]()
    with display(live=False) as sink:
        corpus = Corpus.find(locations(sources, required=True), settings.data, Reporter(sink))
        if corpus.holds_tokens:
            raise InputError(f"{corpus.about} holds token ids, not records. `lmkiln batches` shows a run's ids.")
        for _, piece in corpus.pieces():
            if piece.dropped:
                dropped[f"{piece.dropped} records"] += 1
            else:
                yield piece.text, piece.last
        dropped.update({f"{why.replace('_', ' ')} files": count for why, count in corpus.skipped.items()})
        if dropped:
            corpus.reporter.say("Skipped: " + ", ".join(f"{count:,} {what}" for what, count in dropped.items()))


def batches(run: Location, **options: Any) -> Iterator[dict[str, Any]]:
    """Each row that a run trained on: {"step", "input_ids", "labels"}. `steps="0:10"` is the first ten steps."""
    settings = build(BatchesOptions, options)
    steps = settings.steps
    if not (bounds := re.fullmatch(r"(\d*):(\d*)", steps)) or int(bounds[1] or 0) > float(bounds[2] or "inf"):
        raise InputError(f"--steps {steps} is not START:END. The first ten steps are 0:10.")
    folder = RunFolder.existing(os.fspath(run))
    if (plan := folder.plan()) is None:
        raise InputError(f"The run in {run} has not taken a step yet.")
    own_code.allow(settings.code or own_code.remembered(folder.path))
    with display(live=False) as sink:
        task = open_data(folder, relocated(folder), Reporter(sink), read_only=True)
        for row in itertools.islice(folder.steps(), int(bounds[1] or 0), int(bounds[2]) if bounds[2] else None):
            batch = task.batches.batch(plan, row["position"], row["blocks"], row["length"])
            arrays = {"input_ids": batch.input_ids, "labels": batch.labels, **batch.extra}
            for index in range(len(batch.labels)):
                yield {"step": row["step"], **{name: array[index].tolist() for name, array in arrays.items()}}


def status(run: Location) -> dict[str, Any]:
    """Whether a run is going on, how far it has come, and any Slurm job's state and latest output."""
    folder = RunFolder.existing(os.fspath(run))
    job, last = slurm.job_of(folder) or {}, read_course(folder).last
    state = (
        "running"
        if is_claimed(folder.path)
        else "queued"
        if job.get("is_live")
        else "finished"
        if folder.is_finished()
        else "stopped"
    )
    if job and Path(job["log"]).exists():
        with Path(job["log"]).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
            job["output"] = "\n".join(file.read().decode(errors="replace").splitlines()[-15:])
    reached: dict[str, Any] = {name: last[name] for name in ("step", "tokens", "seconds", "loss") if name in last}
    return {"run": str(folder.path), "state": state, "budget": folder.options().budget, **reached, **job}


def doctor() -> dict[str, Any]:
    """Try the devices, compiler, memory, disk, cache and a collective. Each check that fails has a remedy."""
    with display() as sink:
        return diagnose(sink)


def cache(action: str = "list", *names: str) -> dict[str, Any]:
    """List the cache's entries, or with "clear" delete the named ones, or all."""
    if action not in ("list", "clear"):
        raise InputError(f"`lmkiln cache` can list or clear, not {action}.{did_you_mean(action, ['list', 'clear'])}")
    if action == "clear":
        return {"folder": str(cache_folder()), "cleared": data_cache.clear_entries(names)}
    return {"folder": str(cache_folder()), "entries": data_cache.list_entries()}
