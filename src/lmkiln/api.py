"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
Torch is imported only by the functions that run a model in this process.
"""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmkiln.config.checks import check_train_options
from lmkiln.config.loading import build, read_config
from lmkiln.config.options import (
    BatchesOptions,
    DemoOptions,
    EvaluateOptions,
    GenerateOptions,
    RecordsOptions,
    ResumeOptions,
    TrainOptions,
)
from lmkiln.data import cache as data_cache
from lmkiln.data.corpus import Corpus
from lmkiln.data.reading import read_lines
from lmkiln.demo_text import write_demo_text
from lmkiln.display import display
from lmkiln.errors import InputError, did_you_mean
from lmkiln.events import Reporter
from lmkiln.files import cache_folder, written
from lmkiln.hub import locate
from lmkiln.run_folder import RunFolder
from lmkiln.runtime import runs
from lmkiln.runtime.doctor import diagnose
from lmkiln.runtime.jobs import open_data
from lmkiln.tasks import task_class

Location = str | os.PathLike[str]
Sources = Location | Sequence[Location]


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


def generate(model: Location, prompt: str | Iterable[str] | None = None, **options: Any) -> str | list[str]:
    """The prompt with its continuation; or for several prompts, or an `input` file, a list of them.

    With `output`, they are written there instead, one a line, and the list is empty.
    """
    outputs = list(stream_generated(model, prompt, options))
    return outputs[0] if isinstance(prompt, str) and outputs else outputs


def stream_generated(model: Location, prompt: str | Iterable[str] | None, options: dict[str, Any]) -> Iterator[str]:
    settings, place = build(GenerateOptions, options), locate(os.fspath(model), "model")
    if (prompt is None) == (settings.input is None):
        raise InputError("Give either a --prompt, or an --input file with one prompt a line.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        prompts: Iterable[str | None] = [prompt] if isinstance(prompt, str) else prompt or []
        try:
            if settings.input:
                file = (
                    sys.stdin.buffer if settings.input == "-" else stack.enter_context(Path(settings.input).open("rb"))
                )
                prompts = (line or None for line in read_lines(file, settings.input, reporter))
            output = stack.enter_context(written(Path(settings.output))) if settings.output else None
        except OSError as error:
            raise InputError(f"Can't open {error.filename}: {error.strerror}.") from None
        from lmkiln.inference import generating

        for text in generating.generate(place, prompts, settings, reporter):
            if output:
                output.write(one_line(text).encode() + b"\n")
            else:
                yield text


def one_line(text: str) -> str:
    """Line breaks as escapes, so that line i of the output answers line i of the input."""
    return re.sub(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", lambda m: m[0].encode("unicode_escape").decode(), text)


def evaluate(model: Location, *sources: Sources, **options: Any) -> dict[str, float]:
    """`loss`, `perplexity` and `bits_per_byte` over every token of the data."""
    settings, place = build(EvaluateOptions, options), locate(os.fspath(model), "model")
    with display() as sink:
        reporter = Reporter(sink)
        corpus = Corpus.find(_locations(sources, required=True), settings.data, reporter)
        from lmkiln.inference import evaluating

        return evaluating.evaluate(place, corpus, settings, reporter)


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
        corpus = Corpus.find(_locations(sources, required=True), settings.data, Reporter(sink))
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
    steps = build(BatchesOptions, options).steps
    if not (bounds := re.fullmatch(r"(\d*):(\d*)", steps)) or int(bounds[1] or 0) > float(bounds[2] or "inf"):
        raise InputError(f"--steps {steps} is not START:END. The first ten steps are 0:10.")
    folder = RunFolder.existing(os.fspath(run))
    if (plan := folder.plan()) is None:
        raise InputError(f"The run in {run} has not taken a step yet.")
    with display(live=False) as sink:
        settings = folder.options()
        task = task_class(plan.task)(settings, open_data(folder, settings, Reporter(sink), read_only=True))
        for row in itertools.islice(folder.steps(), int(bounds[1] or 0), int(bounds[2]) if bounds[2] else None):
            batch = task.batch(plan.block_length, row["position"], row["blocks"], row["length"])
            for input_ids, labels in zip(batch.input_ids.tolist(), batch.labels.tolist(), strict=True):
                yield {"step": row["step"], "input_ids": input_ids, "labels": labels}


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


def _locations(sources: Sequence[Sources], required: bool = False) -> list[str]:
    groups = ([each] if isinstance(each, str | os.PathLike) else each for each in sources)
    locations = [os.fspath(location) for group in groups for location in group]
    if required and not locations:
        raise InputError("No data was given. Name files, folders or URLs.")
    return locations


def _train_options(
    task: str | None, sources: Sequence[Sources], config: Location | None, options: dict[str, Any]
) -> TrainOptions:
    named = {"task": task, "data.sources": _locations(sources) or None}
    settings = build(TrainOptions, read_config(TrainOptions, config) if config else {}, options, named)
    task_class(settings.task)
    check_train_options(settings)
    for name, what in ((settings.base, "model"), (settings.tokenizer, "tokenizer")):
        if name:
            locate(name, what)
    if settings.optimizer.lr and not settings.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
    return settings
