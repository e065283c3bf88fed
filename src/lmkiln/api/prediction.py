"""Labels text, or fills its masks, with a finished model. Torch is imported only once the arguments are checked."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from lmkiln.api.arguments import Data, Location, files_of_corpus, files_of_model, held, open_lines, open_output
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData
from lmkiln.api.output_lines import write_or_yield
from lmkiln.api.output_tables import PredictsTables, table_delimiter, write_table
from lmkiln.config.commands import EmbedOptions, PredictOptions
from lmkiln.config.loader import build
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.inference.held_model import HeldModel
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def predict(model: Location | HeldModel, texts: Data = None, **options: Any) -> list[Any]:
    """Returns a prediction for each text or pair, or for each row of a table or an `input` file.

    That is a classifier's label, list of labels or score, a tagger's entities, or with an encoder the text with its
    masks filled. With `probabilities`, each is a dict. With `output`, they are written there instead: a classifier's,
    to a name that ends in .csv or .tsv, as a table with the input's own columns.
    """
    return list(stream_predicted(model, texts, options))


def stream_predicted(model: Location | HeldModel, texts: Data, options: dict[str, Any]) -> Iterator[Any]:
    """Yields each of the results of `predict` as soon as it is ready."""
    settings = build(PredictOptions, options)
    found = held(model, settings.code)
    with GivenData() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        inputs, output = open_inputs_and_output(found, texts, settings, stack, reporter)
        from lmkiln.inference.finders import predictor_for

        commands = found.commands(predictor_for, reporter)
        delimiter = table_delimiter(settings.output)
        if output and delimiter and isinstance(commands, PredictsTables):
            write_table(commands.predict_table(inputs, settings), output, delimiter)
        else:
            yield from write_or_yield(commands.predict(inputs, settings), output)


def open_inputs_and_output(
    model: HeldModel, texts: Data, settings: PredictOptions | EmbedOptions, stack: GivenData, reporter: Reporter
) -> tuple[Iterable[Any] | Corpus, BinaryIO | None]:
    """Returns the texts or the rows that a model is given, and any file for its results."""
    if (texts is None) == (settings.input is None):
        raise InputError("Give either a --text, or an --input file.")
    given, table = stack.inputs(texts)
    inputs: Iterable[Any] | Corpus = () if given is None else given
    corpus = None
    if name := table or settings.input:
        inputs, corpus = _open_input(name, settings.data, stack, reporter)
    if not settings.output:
        return inputs, None
    files_read = [settings.input, *files_of_corpus(corpus), *settings.code, *files_of_model(model.place)]
    return inputs, open_output(settings.output, stack, files_read)


def _open_input(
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
    first = corpus.files[0]
    is_itself = first.location == Path(corpus.sources[0]).absolute()  # It may be a document's text, or a download.
    return len(corpus.files) == 1 and first.format == "text" and is_itself and not reading.encoding
