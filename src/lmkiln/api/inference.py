"""Using and scoring a finished model. Torch is imported only once the arguments have been checked."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import (
    Location,
    Sources,
    files_of_corpus,
    files_of_model,
    locations,
    model_place,
    open_lines,
    open_output,
)
from lmkiln.api.display import display
from lmkiln.api.training import train
from lmkiln.config.commands import EvaluateOptions, GenerateOptions, PredictOptions, ScoreOptions
from lmkiln.config.loader import build
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.languages import language_of
from lmkiln.scoring.texts import text_metrics
from lmkiln.supervisor.commands import new_folder
from lmkiln.tasks import suite_named
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Prompt = str | Sequence[Mapping[str, Any]]  # Text, or for a chat model a list of messages.


def generate(model: Location, prompt: Prompt | Iterable[Prompt] | None = None, **options: Any) -> Any:
    """A decoder's prompt with its continuation, a chat model's reply, or an encoder-decoder's output. For several
    prompts, or an `input` file, a list of them. With `n_best` or `score`, each is a dict.

    With `output`, they are written there instead, one a line, and the list is empty.
    """
    outputs = list(stream_generated(model, prompt, options))
    return outputs[0] if _is_one(prompt) and outputs else outputs


def _is_one(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping))


def open_conversation(model: Location, options: dict[str, Any]) -> Callable[[Prompt, Callable[[str], None]], str]:
    """A function that replies to messages, and shows the reply as it comes."""
    settings = build(GenerateOptions, options)
    place = model_place(model, settings.code)
    from lmkiln.inference import commands_for

    with display(live=False) as sink:
        replier = commands_for(place, Reporter(sink)).conversation(settings)
    if not replier:
        raise InputError('Give a prompt: --prompt "Once upon", or --input FILE, or lines on standard input.')
    return replier


def stream_generated(model: Location, prompt: Any, options: dict[str, Any]) -> Iterator[Any]:
    settings = build(GenerateOptions, options)
    place = model_place(model, settings.code)
    if (prompt is None) == (settings.input is None):
        raise InputError("Give either a --prompt, or an --input file with one prompt a line.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        prompts: Iterable[Prompt | None] = [prompt] if _is_one(prompt) else prompt or []
        if settings.input:
            prompts = (line or None for line in open_lines(settings.input, stack, reporter))
        targets = open_lines(settings.score, stack, reporter) if settings.score else None
        read = [settings.input, settings.score, *settings.code, *files_of_model(place)]
        output = open_output(settings.output, stack, read)
        from lmkiln.inference import commands_for

        for text in commands_for(place, reporter).generate(prompts, targets, settings):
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
    settings = build(PredictOptions, options)
    place = model_place(model, settings.code)
    if (texts is None) == (settings.input is None):
        raise InputError("Give either a --text, or an --input file.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        inputs: Iterable[str | Sequence[str]] | Corpus = texts or []
        corpus = None
        if settings.input:
            is_file = settings.input != "-" and not Path(settings.input).is_fifo()
            corpus = Corpus.find([settings.input], settings.data, reporter) if is_file else None
            is_table = corpus and (len(corpus.files) > 1 or corpus.files[0].format != "text" or settings.data.encoding)
            inputs = corpus if corpus and is_table else open_lines(settings.input, stack, reporter)
        read = [settings.input, *files_of_corpus(corpus), *settings.code, *files_of_model(place)]
        output = open_output(settings.output, stack, read)
        from lmkiln.inference import commands_for

        for result in commands_for(place, reporter).predict(inputs, settings):
            if output:
                output.write(result_line(result).encode() + b"\n")
            else:
                yield result


def result_line(result: Any) -> str:
    return json.dumps(result) if isinstance(result, dict) else "" if result is None else one_line(str(result))


def one_line(text: str) -> str:
    """Line breaks as escapes, so that line i of the output answers line i of the input."""
    return re.sub(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", lambda m: m[0].encode("unicode_escape").decode(), text)


def evaluate(model: Location, *sources: Sources, **options: Any) -> dict[str, Any]:
    """The model's metrics over all of the data. With `suite`, those of a classifier trained for each of its tasks."""
    settings = build(EvaluateOptions, options)
    place = model_place(model, settings.code)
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
        from lmkiln.inference import evaluator_for

        evaluator = evaluator_for(place, reporter)
        return evaluator.evaluate(corpus, settings) if corpus else evaluator.evaluate_files(settings)


def score(**options: Any) -> dict[str, Any]:
    """The `metric`s of a file of `hypotheses` against files of `references`, line by line."""
    settings = build(ScoreOptions, options)
    if not (settings.hypotheses and settings.references):
        raise InputError("Give both files: lmkiln score --hypotheses FILE --references FILE...")
    with ExitStack() as stack:
        reporter, names = (
            Reporter(stack.enter_context(display(live=False))),
            [settings.hypotheses, *settings.references, *filter(None, [settings.sources])],
        )
        hypotheses, *references = files = [list(open_lines(name, stack, reporter)) for name in names]
    if len(set(map(len, files))) > 1:
        counts = ", ".join(f"{name} has {len(lines):,}" for name, lines in zip(names, files, strict=True))
        raise InputError(f"The files have unequal line counts: {counts}. Line i of each must belong together.")
    language = settings.target_language or language_of(settings.references[0])
    sources = references.pop() if settings.sources else None
    metrics = settings.metric or (["sari"] if settings.sources else ["bleu", "chrf"])
    return text_metrics(metrics, hypotheses, list(zip(*references, strict=True)), language, sources)
