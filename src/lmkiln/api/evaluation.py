"""Scores a finished model, or a file of outputs. Torch is imported only once the arguments have been checked."""

from contextlib import ExitStack
from typing import Any

from lmkiln.api.arguments import Location, Sources, locations, open_lines, resolve_model
from lmkiln.api.display import display
from lmkiln.api.training import train
from lmkiln.config.commands import EvaluateOptions, ScoreOptions
from lmkiln.config.loader import build
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.languages import language_of
from lmkiln.scoring.texts import text_metrics
from lmkiln.supervisor.commands import new_folder
from lmkiln.tasks import suite_named
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def evaluate(model: Location, *sources: Sources, **options: Any) -> dict[str, Any]:
    """Returns the model's metrics over all of the data.

    With `suite`, it trains a classifier for each of the suite's tasks, and returns the metrics of those.
    """
    settings = build(EvaluateOptions, options)
    place = resolve_model(model, settings.code)
    if settings.suite:
        if sources or not settings.suite_data or settings.data.model_fields_set:
            raise InputError("A suite brings its own data. Give only its folder: --suite glue --suite-data FOLDER")
        return suite_named(settings.suite)(place, settings, train, evaluate, new_folder)
    if settings.suite_data or settings.budget or settings.out:
        raise InputError("--suite-data, --budget and --out are for a suite. Add --suite glue, or leave them out.")
    with display() as sink:
        reporter = Reporter(sink)
        names_files = settings.source or settings.target or settings.references
        if names_files and (sources or not settings.source or not (settings.target or settings.references)):
            raise InputError("Give either DATA, or --source FILE with its --target FILE.")
        corpus = None if names_files else Corpus.find(locations(sources, required=True), settings.data, reporter)
        from lmkiln.inference import base_to_compare, embedder_for, evaluator_for

        evaluator = (embedder_for if settings.corpus else evaluator_for)(place, reporter)
        if evaluator.compares_with_base(corpus):
            settings = settings.model_copy(update={"base": base_to_compare(place, settings.base, reporter)})
        elif settings.base:
            raise InputError(
                "--base is for embeddings or preferences. Leave it out, and evaluate the other model by itself."
            )
        return evaluator.evaluate(corpus, settings) if corpus else evaluator.evaluate_files(settings)


def score(**options: Any) -> dict[str, Any]:
    """Returns the `metric`s of a file of `hypotheses` against files of `references`, line by line."""
    settings = build(ScoreOptions, options)
    if not (settings.hypotheses and settings.references):
        raise InputError("Give both files: lmkiln score --hypotheses FILE --references FILE...")
    names = [settings.hypotheses, *settings.references]
    if settings.sources:
        names.append(settings.sources)
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        files = [list(open_lines(name, stack, reporter)) for name in names]
    if len(set(map(len, files))) > 1:
        counts = ", ".join(f"{name} has {len(lines):,}" for name, lines in zip(names, files, strict=True))
        raise InputError(f"The files have unequal line counts: {counts}. Line i of each must belong together.")
    hypotheses, *references = files
    sources = references.pop() if settings.sources else None
    language = settings.target_language or language_of(settings.references[0])
    metrics = settings.metric or (["sari"] if settings.sources else ["bleu", "chrf"])
    return text_metrics(metrics, hypotheses, list(zip(*references, strict=True)), language, sources)
