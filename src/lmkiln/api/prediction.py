"""Labels text, or fills its masks, with a finished model. Torch is imported only once the arguments are checked."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location, files_of_corpus, files_of_model, open_lines, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.api.output_lines import write_or_yield
from lmkiln.api.output_tables import PredictsTables, table_delimiter, write_table
from lmkiln.config.commands import PredictOptions
from lmkiln.config.loader import build
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def predict(model: Location, texts: str | Iterable[str | Sequence[str]] | None = None, **options: Any) -> list[Any]:
    """Returns a prediction for each text or pair, or for each row of an `input` file.

    That is a classifier's label, list of labels or score, a tagger's entities, or with an encoder the text with its
    masks filled. With `probabilities`, each is a dict. With `output`, they are written there instead: a classifier's,
    to a name that ends in .csv or .tsv, as a table with the input's own columns.
    """
    return list(stream_predicted(model, [texts] if isinstance(texts, str) else texts, options))


def stream_predicted(
    model: Location, texts: Iterable[str | Sequence[str]] | None, options: dict[str, Any]
) -> Iterator[Any]:
    """Yields each of the results of `predict` as soon as it is ready."""
    settings = build(PredictOptions, options)
    place = resolve_model(model, settings.code)
    if (texts is None) == (settings.input is None):
        raise InputError("Give either a --text, or an --input file.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        inputs: Iterable[str | Sequence[str]] | Corpus = texts or []
        corpus = None
        if settings.input:
            inputs, corpus = open_input(settings.input, settings.data, stack, reporter)
        files_read = [settings.input, *files_of_corpus(corpus), *settings.code, *files_of_model(place)]
        output = open_output(settings.output, stack, files_read)
        from lmkiln.inference import predictor_for

        commands = predictor_for(place, reporter)
        delimiter = table_delimiter(settings.output)
        if output and delimiter and isinstance(commands, PredictsTables):
            write_table(commands.predict_table(inputs, settings), output, delimiter)
        else:
            yield from write_or_yield(commands.predict(inputs, settings), output)


def open_input(
    name: str, reading: ReadOptions, stack: ExitStack, reporter: Reporter
) -> tuple[Iterator[str] | Corpus, Corpus | None]:
    """Returns what to read for --input, which is its lines or else a corpus, and the files that it was found to be."""
    corpus = None
    if name != "-" and not Path(name).is_fifo():
        corpus = Corpus.find([name], reading, reporter)
    if corpus and not _is_plain_lines(corpus, reading):
        return corpus, corpus
    return open_lines(name, stack, reporter), corpus


def _is_plain_lines(corpus: Corpus, reading: ReadOptions) -> bool:
    """Tells whether the input is one text file, which is read as standard input would be."""
    return len(corpus.files) == 1 and corpus.files[0].format == "text" and not reading.encoding
