"""Paths, lists of them, and the files that they name."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from lmkiln import own_code
from lmkiln.data.reading import read_lines
from lmkiln.display import display
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.files import written
from lmkiln.hub import locate
from lmkiln.models.importing import imported

Location = str | os.PathLike[str]
Sources = Location | Sequence[Location]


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
    try:
        return read_lines(
            sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb")), name, reporter
        )
    except OSError as error:
        raise InputError(f"Can't open {name}: {error.strerror}.") from None


def open_output(name: str | None, stack: ExitStack) -> BinaryIO | None:
    try:
        return stack.enter_context(written(Path(name))) if name else None
    except OSError as error:
        raise InputError(f"Can't write {name}: {error.strerror}.") from None
