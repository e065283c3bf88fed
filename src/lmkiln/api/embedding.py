"""Turns texts into vectors with a finished model. Torch is imported only once the arguments are checked."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from lmkiln.api.arguments import Data, Location, held
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData, texts_in
from lmkiln.api.prediction import open_inputs_and_output
from lmkiln.config.commands import EmbedOptions
from lmkiln.config.loader import build
from lmkiln.data.reading.corpus import Corpus
from lmkiln.inference.held_model import HeldModel
from lmkiln.util.events import Reporter


def embed(model: Location | HeldModel, texts: Data = None, **options: Any) -> np.ndarray | None:
    """Returns an array in fp32 with a row for each text, or for each line or row of an `input` file.

    With `output`, it is written there as a .npy file instead.
    """
    parts = list(stream_embedded(model, texts, options))
    return np.concatenate(parts) if parts else None


def stream_embedded(model: Location | HeldModel, texts: Data, options: dict[str, Any]) -> Iterator[np.ndarray]:
    """Yields the rows of `embed`'s result, some at a time."""
    settings = build(EmbedOptions, options)
    found = held(model, settings.code)
    with GivenData() as stack:
        reporter = Reporter(stack.enter_context(display(live=bool(settings.output))))
        inputs, output = open_inputs_and_output(found, texts, settings, stack, reporter)
        from lmkiln.inference.finders import embedder_for

        commands = found.commands(embedder_for, reporter)
        parts = commands.embed(inputs if isinstance(inputs, Corpus) else texts_in(inputs), settings)
        if output:
            rows, width = _write_array(parts, output)
            reporter.say(f"Wrote {settings.output}: {rows:,} vectors of {width:,} numbers.")
        else:
            yield from parts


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
