"""Writes data that is given in memory to temporary files, so that the one reader reads it like any other."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmkiln.config.loader import flatten, keys_naming
from lmkiln.data.reading.in_memory import are_paths, is_splits, is_table, peeked, plain, rows_of
from lmkiln.tasks import AllOptions
from lmkiln.util.errors import InputError
from lmkiln.util.files import rename
from lmkiln.util.files.provenance import given_data_name

_TABLE_OPTIONS = ("data.sources", "valid")  # The other options that name data take lines.
_VALIDATION_SPLITS = ("validation", "valid", "dev")


class GivenData(ExitStack):
    """Holds the files until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[Path] = []

    def places(self, data: Any, takes_lines: bool = False) -> list[str]:
        """Returns a path, or a list of paths, as it is, and otherwise the path of a file with the data.

        With `takes_lines`, a list of lists stands for several files.
        """
        if data is None:
            return []
        if isinstance(data, str | os.PathLike):
            return [os.fspath(data)]
        if is_table(data):
            return [self.file_of(data)]
        sample, items = peeked(data)
        if are_paths(sample):
            return list(map(os.fspath, items))
        if any(_is_data_itself(each, takes_lines) for each in sample):
            return [place for each in items for place in self.places(each)]
        return [self.file_of(items)]

    def sources(self, sources: Sequence[Any], required: bool = False) -> list[str]:
        """Returns the places of all of a function's positional data."""
        found = [place for each in sources for place in self.places(each)]
        if required and not found:
            raise InputError("No data was given. Name files, folders or URLs.")
        return found

    def for_training(self, sources: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """Returns the sources and options of `train`, with places for all data. A dict of splits gives two of them."""
        flat = flatten(AllOptions, options)
        if len(sources) == 1 and is_splits(splits := sources[0]):
            sources = [splits.get(flat.get("data.split", "train"), splits)]
            if held_out := next((name for name in _VALIDATION_SPLITS if name in splits), None):
                flat.setdefault("valid", splits[held_out])
        for key in flat.keys() & set(keys_naming(AllOptions, "data", "validation data")):
            flat[key] = self.places(flat[key], takes_lines=key not in _TABLE_OPTIONS)
        return self.sources(sources), flat

    def file_of(self, data: Any) -> str:
        """Writes a table or a list as JSON Lines, so that line n is row n. The file is named by its content."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True)))
        digest = hashlib.sha256()
        with (folder / "rows").open("wb") as file:
            for row in rows_of(data):
                line = json.dumps(row).encode() + b"\n"
                digest.update(line)
                file.write(line)
            if not file.tell():
                raise InputError("The data that was given has no rows.")
        self.files.append(folder / given_data_name(digest.hexdigest()))
        rename(folder / "rows", self.files[-1])
        return str(self.files[-1])

    def inputs(self, texts: Any) -> tuple[Iterable[Any] | None, str | None]:
        """Returns the inputs for a model as plain values, or for rows with named columns the file that holds them."""
        if texts is None:
            return None, None
        if isinstance(texts, str):
            return [texts], None
        sample, items = (None, texts) if is_table(texts) else peeked(texts)
        if sample is None or any(isinstance(each, Mapping) for each in sample):
            if sample:  # Among records, a blank text is an empty row.
                items = ({} if isinstance(each, str) and not each.strip() else each for each in items)
            sample, rows = peeked(rows_of(items))
            return (None, self.file_of(rows)) if sample else ([], None)
        return ("" if each is None else each for each in map(plain, items)), None


def texts_in(data: Any) -> Iterator[str]:
    """Yields each text of a list or a series, with an empty one for each that is missing."""
    if is_table(data):
        raise InputError("This takes one column of a table, such as table['text'].")
    for number, text in enumerate(map(plain, peeked(data)[1]), 1):
        if not isinstance(text, str | None):
            raise InputError(f"Input {number} is {str(text)[:40]}, which is not text. Give a list of strings.")
        try:
            (text or "").encode()
        except UnicodeError:
            raise InputError(f"Input {number} is not valid Unicode. Give it in UTF-8.") from None
        yield text or ""


def _is_data_itself(item: Any, takes_lines: bool) -> bool:
    """Tells whether an item of a list is a source, and not a row."""
    if isinstance(item, str | Mapping):
        return False
    is_series = hasattr(type(item), "to_frame")
    return isinstance(item, os.PathLike) or is_table(item) or is_series or (takes_lines and isinstance(item, Iterable))
