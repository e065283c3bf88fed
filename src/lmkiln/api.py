"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
Torch is imported only by the functions that run a model in this process.
"""

import itertools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from lmkiln.config.checks import check_train_options
from lmkiln.config.loading import build, read_config
from lmkiln.config.options import (
    BatchesOptions,
    DemoOptions,
    EvaluateOptions,
    GenerateOptions,
    PredictOptions,
    RecordsOptions,
    ResumeOptions,
    ScoreOptions,
    TrainOptions,
)
from lmkiln.data import cache as data_cache
from lmkiln.data.corpus import Corpus
from lmkiln.data.languages import language_of
from lmkiln.data.parallel import PartFinder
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
from lmkiln.scoring.texts import text_metrics
from lmkiln.suites import run_glue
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


def generate(model: Location, prompt: str | Iterable[str] | None = None, **options: Any) -> Any:
    """A decoder's prompt with its continuation, or an encoder-decoder's output. For several prompts, or an `input`
    file, a list of them. With `n_best` or `score`, each is a dict.

    With `output`, they are written there instead, one a line, and the list is empty.
    """
    outputs = list(stream_generated(model, prompt, options))
    return outputs[0] if isinstance(prompt, str) and outputs else outputs


def stream_generated(model: Location, prompt: str | Iterable[str] | None, options: dict[str, Any]) -> Iterator[Any]:
    settings, place = build(GenerateOptions, options), locate(os.fspath(model), "model")
    if (prompt is None) == (settings.input is None):
        raise InputError("Give either a --prompt, or an --input file with one prompt a line.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        prompts: Iterable[str | None] = [prompt] if isinstance(prompt, str) else prompt or []
        if settings.input:
            prompts = (line or None for line in _lines(settings.input, stack, reporter))
        targets = _lines(settings.score, stack, reporter) if settings.score else None
        output = _output(settings.output, stack)
        from lmkiln.inference import generating

        for text in generating.generate(place, prompts, targets, settings, reporter):
            if output:
                output.write(result_line(text).encode() + b"\n")
            else:
                yield text


def predict(model: Location, texts: str | Iterable[str | Sequence[str]] | None = None, **options: Any) -> list[Any]:
    """For each text or pair, or each row of an `input` file: a classifier's label or score, or with an encoder the
    text with its masks filled. With `probabilities`, dicts. With `output`, they are written there instead."""
    return list(stream_predicted(model, [texts] if isinstance(texts, str) else texts, options))


def stream_predicted(
    model: Location, texts: Iterable[str | Sequence[str]] | None, options: dict[str, Any]
) -> Iterator[Any]:
    settings, place = build(PredictOptions, options), locate(os.fspath(model), "model")
    if (texts is None) == (settings.input is None):
        raise InputError("Give either a --text, or an --input file.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        inputs: Iterable[str | Sequence[str]] | Corpus = texts or []
        if settings.input:
            is_file = settings.input != "-" and not Path(settings.input).is_fifo()
            corpus = Corpus.find([settings.input], settings.data, reporter) if is_file else None
            is_table = corpus and (len(corpus.files) > 1 or corpus.files[0].format != "text" or settings.data.encoding)
            inputs = corpus if corpus and is_table else _lines(settings.input, stack, reporter)
        output = _output(settings.output, stack)
        from lmkiln.inference import predicting

        for result in predicting.predict(place, inputs, settings, reporter):
            if output:
                output.write(result_line(result).encode() + b"\n")
            else:
                yield result


def _lines(name: str, stack: ExitStack, reporter: Reporter) -> Iterator[str]:
    try:
        return read_lines(
            sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb")), name, reporter
        )
    except OSError as error:
        raise InputError(f"Can't open {name}: {error.strerror}.") from None


def _output(name: str | None, stack: ExitStack) -> BinaryIO | None:
    try:
        return stack.enter_context(written(Path(name))) if name else None
    except OSError as error:
        raise InputError(f"Can't write {name}: {error.strerror}.") from None


def result_line(result: Any) -> str:
    return json.dumps(result) if isinstance(result, dict) else "" if result is None else one_line(str(result))


def one_line(text: str) -> str:
    """Line breaks as escapes, so that line i of the output answers line i of the input."""
    return re.sub(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", lambda m: m[0].encode("unicode_escape").decode(), text)


def evaluate(model: Location, *sources: Sources, **options: Any) -> dict[str, Any]:
    """The model's metrics over all of the data. With `suite`, those of a classifier trained for each of its tasks."""
    settings, place = build(EvaluateOptions, options), locate(os.fspath(model), "model")
    if settings.suite:
        if sources or not settings.suite_data or settings.data.model_fields_set:
            raise InputError("A suite brings its own data. Give only its folder: --suite glue --suite-data FOLDER")
        return run_glue(place, settings, train, evaluate)
    if settings.suite_data or settings.budget or settings.out:
        raise InputError("--suite-data, --budget and --out are for a suite. Add --suite glue, or leave them out.")
    with display() as sink:
        reporter = Reporter(sink)
        if settings.source or settings.target or settings.references:
            return _evaluate_files(place, sources, settings, reporter)
        corpus = Corpus.find(_locations(sources, required=True), settings.data, reporter)
        from lmkiln.inference import evaluating

        return evaluating.evaluate(place, corpus, settings, reporter)


def _evaluate_files(
    place: str, sources: Sequence[Sources], settings: EvaluateOptions, reporter: Reporter
) -> dict[str, Any]:
    if sources or not settings.source or not (settings.target or settings.references):
        raise InputError("Give either DATA, or --source FILE with its --target FILE.")
    finder = PartFinder(settings.data, (settings.source_language, settings.target_language), reporter)
    parts = finder.aligned([settings.source], [settings.target] if settings.target else [], settings.references)
    from lmkiln.inference import converting

    return converting.evaluate_pairs(place, parts, settings, reporter)


def score(**options: Any) -> dict[str, Any]:
    """The `metric`s of a file of `hypotheses` against files of `references`, line by line."""
    settings = build(ScoreOptions, options)
    if not (settings.hypotheses and settings.references):
        raise InputError("Give both files: lmkiln score --hypotheses FILE --references FILE...")
    with ExitStack() as stack:
        reporter, names = (
            Reporter(stack.enter_context(display(live=False))),
            [settings.hypotheses, *settings.references],
        )
        hypotheses, *references = files = [list(_lines(name, stack, reporter)) for name in names]
    if len(set(map(len, files))) > 1:
        counts = ", ".join(f"{name} has {len(lines):,}" for name, lines in zip(names, files, strict=True))
        raise InputError(f"The files have unequal line counts: {counts}. Line i of each must belong together.")
    language = settings.target_language or language_of(settings.references[0])
    return text_metrics(settings.metric, hypotheses, list(zip(*references, strict=True)), language)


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
        task = open_data(folder, folder.options(), Reporter(sink), read_only=True)
        for row in itertools.islice(folder.steps(), int(bounds[1] or 0), int(bounds[2]) if bounds[2] else None):
            batch = task.batch(plan, row["position"], row["blocks"], row["length"])
            arrays = {"input_ids": batch.input_ids, "labels": batch.labels, **batch.extra}
            for index in range(len(batch.labels)):
                yield {"step": row["step"], **{name: array[index].tolist() for name, array in arrays.items()}}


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
    for name, what in ((settings.base, "model"), (settings.named_tokenizer, "tokenizer")):
        if name:
            locate(name, what)
    if settings.optimizer.lr and not settings.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
    return settings
