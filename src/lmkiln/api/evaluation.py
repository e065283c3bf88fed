"""Scores a finished model, or a file of outputs. Torch is imported only once the arguments have been checked."""

import os
from contextlib import ExitStack
from typing import Any

from lmkiln.api.arguments import Data, Location, open_lines, resolve_model
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData, texts_in
from lmkiln.api.training import train
from lmkiln.config.commands import EvaluateOptions, ScoreOptions
from lmkiln.config.languages import language_of
from lmkiln.config.loader import build
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.in_memory import are_paths, is_table, peeked, plain
from lmkiln.scoring.texts import text_metrics
from lmkiln.supervisor.commands import new_folder
from lmkiln.tasks import procedure_named
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def evaluate(model: Location, *sources: Data, **options: Any) -> dict[str, Any]:
    """Returns the model's metrics over all of the data.

    With `suite`, it trains a classifier for each of the suite's tasks, and returns the metrics of those.
    """
    with GivenData() as given:
        for name in options.keys() & {"references", "corpus"}:
            options[name] = given.places(options[name], takes_lines=True)
        for name in options.keys() & {"source", "target"}:
            options[name] = given.file_of(options[name]) if _is_in_memory(options[name]) else options[name]
        return _evaluate(model, given.sources(sources), build(EvaluateOptions, options))


def _is_in_memory(data: Data) -> bool:
    return not isinstance(data, str | os.PathLike | None)


def _evaluate(model: Location, sources: list[str], settings: EvaluateOptions) -> dict[str, Any]:
    place = resolve_model(model, settings.code)
    if settings.suite:
        if sources or not settings.suite_data or settings.data.model_fields_set:
            raise InputError("A suite brings its own data. Give only its folder: --suite glue --suite-data FOLDER")
        return dict(procedure_named(settings.suite)(place, settings, train, evaluate, new_folder))
    if settings.suite_data or settings.budget or settings.out:
        raise InputError("--suite-data, --budget and --out are for a suite. Add --suite glue, or leave them out.")
    with display() as sink:
        reporter = Reporter(sink)
        names_files = settings.source or settings.target or settings.references
        if names_files and (sources or not settings.source or not (settings.target or settings.references)):
            raise InputError("Give either DATA, or --source FILE with its --target FILE.")
        if not (names_files or sources):
            raise InputError("No data was given. Name files, folders or URLs.")
        corpus = None if names_files else Corpus.find(sources, settings.data, reporter)
        from lmkiln.inference.finders import base_to_compare, embedder_for, evaluator_for

        evaluator = (embedder_for if settings.corpus else evaluator_for)(place, reporter)
        if evaluator.compares_with_base(corpus):
            settings = settings.model_copy(update={"base": base_to_compare(place, settings.base, reporter)})
        elif settings.base:
            raise InputError(
                "--base is for embeddings or preferences. Leave it out, and evaluate the other model by itself."
            )
        return evaluator.evaluate(corpus, settings) if corpus else evaluator.evaluate_files(settings)


def score(**options: Any) -> dict[str, Any]:
    """Returns the `metric`s of `hypotheses` against `references`, line by line. Each is a file, or a list of texts."""
    lists = _take_lists(options)
    settings = build(ScoreOptions, options)
    if not (settings.hypotheses and settings.references):
        raise InputError("Give both files: lmkiln score --hypotheses FILE --references FILE...")
    names = [settings.hypotheses, *settings.references]
    if settings.sources:
        names.append(settings.sources)
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        files = [lists[name] if name in lists else list(open_lines(name, stack, reporter)) for name in names]
    if len(set(map(len, files))) > 1:
        counts = ", ".join(f"{name} has {len(lines):,}" for name, lines in zip(names, files, strict=True))
        raise InputError(f"The files have unequal line counts: {counts}. Line i of each must belong together.")
    hypotheses, *references = files
    sources = references.pop() if settings.sources else None
    language = settings.target_language or language_of(settings.references[0])
    metrics = settings.metric or (["sari"] if settings.sources else ["bleu", "chrf"])
    return text_metrics(metrics, hypotheses, list(zip(*references, strict=True)), language, sources)


def _take_lists(options: dict[str, Any]) -> dict[str, list[str]]:
    """Puts a name in the place of each list of texts among the options of `score`, and returns the lists by name."""
    lists: dict[str, list[str]] = {}

    def named(name: str, data: Data) -> Any:
        if not _is_in_memory(data):
            return data
        name = f"the list of {name}"
        lists[name] = list(texts_in(data))
        return name

    for name in options.keys() & {"hypotheses", "sources"}:
        options[name] = named(name, options[name])
    references: Data = options.get("references")
    if _is_in_memory(references):
        items: list[Any] = [references]
        if not is_table(references):
            items = [each if isinstance(each, os.PathLike) else plain(each) for each in peeked(references)[1]]
        hypotheses = lists.get(options.get("hypotheses", ""))
        if hypotheses is not None and len(items) == len(hypotheses) and all(map(_is_in_memory, items)):
            items = _by_file(list(map(list, items)))
        elif not any(map(_is_in_memory, items)) and not _are_files(items, hypotheses):
            items = [items]
        options["references"] = [named(f"references {number}", each) for number, each in enumerate(items, 1)]
    return lists


def _are_files(references: list[Any], hypotheses: list[str] | None) -> bool:
    """References of one word each can look like names of files, but there is one for each hypothesis."""
    if hypotheses is not None and len(references) == len(hypotheses):
        return all(each and os.path.lexists(each) for each in references)
    return are_paths(references)


def _by_file(references: list[list[Any]]) -> list[Any]:
    """Takes as many lists as there are hypotheses for each one's own references, unless they could be like files."""
    sizes = set(map(len, references))
    if len(sizes) > 1 or (sizes == {len(references)} and len(references) > 1):
        raise InputError(
            "It is not clear which references belong to which hypothesis. Give every hypothesis equally many. "
            "If that is also the number of hypotheses, put them in files."
        )
    return list(zip(*references, strict=True))
