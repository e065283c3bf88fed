"""The functions that show data, runs, the machine and the cache."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Data, Location
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData
from lmkiln.config.commands import BatchesOptions, RecordsOptions
from lmkiln.config.loader import build
from lmkiln.data.cache import entries as data_cache
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.types import Piece
from lmkiln.runs.claims import is_claimed
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import relocated
from lmkiln.runs.report.history import read_history
from lmkiln.supervisor import slurm
from lmkiln.supervisor.doctor import diagnose
from lmkiln.tasks.shown_records import task_records
from lmkiln.tasks.spec import ShownRecord
from lmkiln.training.jobs import open_data
from lmkiln.util import own_code
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder

_LOG_TAIL_BYTES = 4000
_LOG_TAIL_LINES = 15


def records(*sources: Data, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields each record as it is read: {"text": ...}, or a task's own form such as {"messages": [...]}."""
    parts = []
    for piece in record_pieces(sources, options):
        if isinstance(piece, dict):
            yield piece
            continue
        parts.append(piece.text)
        if piece.last:
            yield {"text": "".join(parts)}
            parts = []


def record_pieces(sources: Sequence[Data], options: dict[str, Any]) -> Iterator[Piece | dict[str, Any]]:
    """Yields each piece of each record's text, or each whole record of a task that reads more than a text."""
    settings = build(RecordsOptions, options)
    dropped: Counter[str] = Counter()
    with GivenData() as given, display(live=False) as sink:
        corpus = Corpus.find(given.sources(sources, required=True), settings.data, Reporter(sink))
        if corpus.holds_tokens:
            raise InputError(f"{corpus.about} holds token ids, not records. `lmkiln batches` shows a run's ids.")
        found: Iterable[Piece | ShownRecord] | None = task_records(corpus, settings.task)
        if found is None:
            found = (piece.dropped or piece for _, piece in corpus.pieces())
        for each in found:
            if isinstance(each, str):
                dropped[f"{each.replace('_', ' ')} records"] += 1
            else:
                yield each
        dropped.update({f"{why.replace('_', ' ')} files": count for why, count in corpus.skipped.items()})
        if dropped:
            corpus.reporter.say("Skipped: " + ", ".join(f"{count:,} {what}" for what, count in dropped.items()))


def batches(run: Location, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields each row that a run trained on: {"step", "input_ids", "labels"}. `steps="0:10"` is the first ten steps."""
    settings = build(BatchesOptions, options)
    start, end = _step_range(settings.steps)
    folder = RunFolder.existing(os.fspath(run))
    if (plan := folder.plan()) is None:
        raise InputError(f"The run in {run} has not taken a step yet.")
    own_code.allow(settings.code or own_code.remembered(folder.path))
    with display(live=False) as sink:
        task = open_data(folder, relocated(folder), Reporter(sink), read_only=True)
        for row in itertools.islice(folder.steps(), start, end):
            batch = task.batches.batch(plan, row["position"], row["blocks"], row["length"])
            arrays = {"input_ids": batch.input_ids, "labels": batch.labels, **batch.extra}
            for index in range(len(batch.labels)):
                yield {"step": row["step"], **{name: array[index].tolist() for name, array in arrays.items()}}


def _step_range(text: str) -> tuple[int, int | None]:
    """Parses START:END, either of which may be left out."""
    if bounds := re.fullmatch(r"(\d*):(\d*)", text):
        start = int(bounds[1] or 0)
        end = int(bounds[2]) if bounds[2] else None
        if end is None or start <= end:
            return start, end
    raise InputError(f"--steps {text} is not START:END. The first ten steps are 0:10.")


def status(run: Location) -> dict[str, Any]:
    """Returns whether a run is going on, how far it has come, and any Slurm job's state and latest output."""
    folder = RunFolder.existing(os.fspath(run))
    job = slurm.job_of(folder) or {}
    last = read_history(folder).last_step
    if is_claimed(folder.path):
        state = "running"
    elif job.get("is_live"):
        state = "queued"
    elif folder.is_finished():
        state = "finished"
    else:
        state = "stopped"
    if job and Path(job["log"]).exists():
        job["output"] = _last_lines(Path(job["log"]))
    reached: dict[str, Any] = {name: last[name] for name in ("step", "tokens", "seconds", "loss") if name in last}
    return {"run": str(folder.path), "state": state, "budget": folder.options().budget, **reached, **job}


def _last_lines(log: Path) -> str:
    with log.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join(lines[-_LOG_TAIL_LINES:])


def doctor() -> dict[str, Any]:
    """Tries the devices, compiler, memory, disk, cache and a collective. Each check that fails has a remedy."""
    with display() as sink:
        return diagnose(sink)


def cache(action: str = "list", *names: str) -> dict[str, Any]:
    """Lists the cache's entries, or with "clear" deletes the named ones, or all."""
    if action not in ("list", "clear"):
        raise InputError(f"`lmkiln cache` can list or clear, not {action}.{did_you_mean(action, ['list', 'clear'])}")
    if action == "clear":
        return {"folder": str(cache_folder()), "cleared": data_cache.clear_entries(names)}
    return {"folder": str(cache_folder()), "entries": data_cache.list_entries()}
