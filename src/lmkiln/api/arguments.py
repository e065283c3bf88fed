"""Turns the arguments of the public functions into paths, models and open files."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from lmkiln.api.display import display
from lmkiln.data.reading import read_lines
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import locate
from lmkiln.inference.held_model import HeldModel
from lmkiln.models.foreign_checkpoints import imported
from lmkiln.util import own_code
from lmkiln.util.events import Reporter
from lmkiln.util.files import written

Location = str | os.PathLike[str]
Data = Any  # A path or a list of them, or a list, frame, series or data set.
_MODEL_FILES = (
    "*config.json",
    "*.safetensors*",
    "*.bin",
    "*.onnx*",
    "*.model",
    "*.spm",
    "*.jinja",
    "lmkiln*.json",
    "tokenizer.json",
    "*tokens*.json",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
)


def resolve_model(model: Location, code: Sequence[str] = (), tokenizer: str | None = None) -> str:
    """Returns the model's folder or Hub name. It imports the user's `code`, and converts another trainer's file."""
    own_code.allow(code)
    with display(live=False) as sink:
        return imported(locate(os.fspath(model), "model"), tokenizer, Reporter(sink))


def held(model: Location | HeldModel, code: Sequence[str] = ()) -> HeldModel:
    """Returns the model that `load` holds, or else one for this call alone."""
    return model if isinstance(model, HeldModel) else HeldModel(resolve_model(model, code))


def open_lines(name: str, stack: ExitStack, reporter: Reporter) -> Iterator[str]:
    """Opens a file, or for - standard input, and returns its lines."""
    if name == "-":
        return read_lines(sys.stdin.buffer, name, reporter)
    return read_lines(stack.enter_context(Path(name).open("rb")), name, reporter)


def open_output(name: str | None, stack: ExitStack, inputs: Iterable[Location | None] = ()) -> BinaryIO | None:
    """Opens the file for a command's results, unless it is one of the `inputs`. Among those, - is standard input."""
    if not name:
        return None
    files = [0 if each == "-" else Path(each).expanduser() for each in inputs if each]
    return stack.enter_context(written(Path(name), files))


def files_of_model(place: str) -> Iterator[Path]:
    """Yields the files that loading this model may read."""
    folder = Path(place)
    return (file for pattern in _MODEL_FILES for file in folder.glob(pattern))


def files_of_corpus(corpus: Corpus | None) -> list[Path]:
    """Lists the corpus's local files."""
    return [file.location for file in corpus.files if isinstance(file.location, Path)] if corpus else []
