"""Writes the files that a user names for results, as with --output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lmkiln.util.errors import InputError
from lmkiln.util.files.atomic import remove_leftovers, staged
from lmkiln.util.files.provenance import belongs_to_a_run, is_ours


def check_output(path: Path, inputs: Iterable[Path | int] = ()) -> None:
    """Refuses a place whose file is still needed. `inputs` are the files and descriptors that the command reads."""
    real = Path(os.path.realpath(path))
    if real.name != "report.html" and (belongs_to_a_run(real) or (real.is_file() and is_ours(real))):
        raise InputError(f"{path} belongs to a run or a model, so it can't be the output. Name another file.")
    if not path.is_file():
        return
    for each in inputs:
        with suppress(OSError):  # An input that is missing has its own error.
            if os.path.samestat(os.stat(each), path.stat()):  # noqa: PTH116 - It may be a descriptor.
                raise InputError(f"{path} is also an input, and writing to it would destroy it. Name another file.")
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Name another file.")


@contextmanager
def written(path: Path, inputs: Iterable[Path | int] = ()) -> Iterator[BinaryIO]:
    """Yields a file to write to, which replaces an earlier one at `path` only once it is complete."""
    check_output(path, inputs)
    # A pipe can't be replaced, and /dev/stdout may stand for a log that the shell is adding to.
    if (path.exists() and not path.is_file()) or path.as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/")):
        with path.open("ab") as file:
            yield file
        return
    with output_file(path) as staging, staging.open("wb") as file:
        yield file


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a place to write the file at `path`, for a library that opens it by name.

    If `path` is a link, the file behind it is the one replaced.
    """
    real = Path(os.path.realpath(path))
    real.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(real.parent, of=real)
    with staged(real) as staging:
        yield staging
