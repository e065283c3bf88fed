"""Paths, lists of them, and the files that they name."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from lmkiln.api.display import display
from lmkiln.data.reading import read_lines
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import locate
from lmkiln.models.foreign_checkpoints import imported
from lmkiln.util import own_code
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import written

Location = str | os.PathLike[str]
Sources = Location | Sequence[Location]
_MODEL_FILES: tuple[str, ...] = (
    "*config.json",
    "*.safetensors*",
    "*.bin",
    "*.model",
    "*.spm",
    "*.jinja",
    "lmkiln*.json",
)
_MODEL_FILES += ("tokenizer.json", "*tokens*.json", "*vocab*.json", "vocab.txt", "merges.txt")


def model_place(model: Location, code: Sequence[str] = (), tokenizer: str | None = None) -> str:
    own_code.allow(code)
    with display(live=False) as sink:
        return imported(locate(os.fspath(model), "model"), tokenizer, Reporter(sink))


def locations(sources: Sequence[Sources], required: bool = False) -> list[str]:
    groups = ([each] if isinstance(each, str | os.PathLike) else each for each in sources)
    found = [os.fspath(location) for group in groups for location in group]
    if required and not found:
        raise InputError("No data was given. Name files, folders or URLs.")
    return found


def open_lines(name: str, stack: ExitStack, reporter: Reporter) -> Iterator[str]:
    return read_lines(sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb")), name, reporter)


def open_output(name: str | None, stack: ExitStack, inputs: Iterable[Location | None] = ()) -> BinaryIO | None:
    """Opens the file for a command's results, unless it is one of the `inputs`. Among those, - is standard input."""
    if not name:
        return None
    files = [0 if each == "-" else Path(each).expanduser() for each in inputs if each]
    return stack.enter_context(written(Path(name), files))


def files_of_model(place: str) -> list[Path]:
    """Lists the files that loading this model may read."""
    folder = Path(place)
    return [file for pattern in _MODEL_FILES for file in folder.glob(pattern)]


def files_of_corpus(corpus: Corpus | None) -> list[Path]:
    return [file.location for file in corpus.files if isinstance(file.location, Path)] if corpus else []
