"""Turns texts into vectors with a finished model. Torch is imported only once the arguments are checked."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from lmkiln.api.arguments import Location, files_of_corpus, files_of_model, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.api.prediction import open_input
from lmkiln.config.commands import EmbedOptions
from lmkiln.config.loader import build
from lmkiln.data.reading.corpus import Corpus
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def embed(model: Location, texts: str | Iterable[str] | None = None, **options: Any) -> np.ndarray | None:
    """Returns an array in fp32 with a row for each text, or for each line or row of an `input` file.

    With `output`, it is written there as a .npy file instead.
    """
    parts = list(stream_embedded(model, [texts] if isinstance(texts, str) else texts, options))
    return np.concatenate(parts) if parts else None


def stream_embedded(model: Location, texts: Iterable[str] | None, options: dict[str, Any]) -> Iterator[np.ndarray]:
    """Yields the rows of `embed`'s result, some at a time."""
    settings = build(EmbedOptions, options)
    place = resolve_model(model, settings.code)
    if (texts is None) == (settings.input is None):
        raise InputError("Give either a --text, or an --input file.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=bool(settings.output))))
        inputs: Iterable[str] | Corpus = _checked(() if texts is None else texts)
        corpus = None
        if settings.input:
            inputs, corpus = open_input(settings.input, settings.data, stack, reporter)
        files_read = [settings.input, *files_of_corpus(corpus), *settings.code, *files_of_model(place)]
        output = open_output(settings.output, stack, files_read)
        from lmkiln.inference import embedder_for

        parts = embedder_for(place, reporter).embed(inputs, settings)
        if output:
            rows, width = _write_array(parts, output)
            reporter.say(f"Wrote {settings.output}: {rows:,} vectors of {width:,} numbers.")
        else:
            yield from parts


def _checked(texts: Iterable[Any]) -> Iterator[str]:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"Input {number} is {str(text)[:40]}, which is not text. Give a list of strings.")
        try:
            text.encode()
        except UnicodeError:
            raise InputError(f"Input {number} is not valid Unicode. Give it in UTF-8.") from None
        yield text


def _write_array(parts: Iterable[np.ndarray], output: BinaryIO) -> tuple[int, int]:
    """Writes the parts as one array, and returns its shape. That opens the file, so the rows wait on disk."""
    shape = (0, 0)
    with tempfile.TemporaryFile() as waiting:
        for part in parts:
            waiting.write(part.astype("<f4").tobytes())
            shape = (shape[0] + len(part), part.shape[1])
        np.lib.format.write_array_header_1_0(output, {"descr": "<f4", "fortran_order": False, "shape": shape})
        waiting.seek(0)
        shutil.copyfileobj(waiting, output)
    return shape
