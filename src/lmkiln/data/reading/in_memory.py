"""Lists, frames, series and data sets as rows. No library is imported for it: each is known by its methods."""

import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lmkiln.config.languages import split_language
from lmkiln.data.reading.columns import UNSPACED_SCRIPT
from lmkiln.util.errors import InputError

Row = dict[str, Any]
_SAMPLE = 200
_MOST_BARE_NAMES = 20  # A longer list of single words that name no file is a list of words.
_ROWS_AT_ONCE = 1024
_SPELT_LIKE_A_PATH = re.compile(r"\S*[/\\]\S*|[^\n]*[^\s.]\.[A-Za-z][A-Za-z0-9]{0,7}|[~.]*/[^\n]*")


def is_table(data: Any) -> bool:
    """Tells whether this has named columns: a frame, a data set, an Arrow table or a dict of lists."""
    return isinstance(data, Mapping) or any(hasattr(type(data), name) for name in ("columns", "column_names"))


def is_splits(data: Any) -> bool:
    """Tells whether this is a dict of data sets, as `datasets.load_dataset` returns."""
    return isinstance(data, Mapping) and bool(data) and all(hasattr(each, "features") for each in data.values())


def peeked(items: Iterable[Any]) -> tuple[list[Any], Iterator[Any]]:
    """Returns the first items, and an iterator over all of them."""
    if isinstance(items, bytes) or not isinstance(items, Iterable):
        raise InputError(f"{str(items)[:40]} is not data. Give paths, a list, a frame, a series or a data set.")
    rest = iter(items)
    first = list(islice(rest, _SAMPLE))
    return first, chain(first, rest)


def are_paths(sample: Sequence[Any]) -> bool:
    """Tells a list of paths from a list of texts. A misspelt path must be an error, and never text to train on."""
    if not all(isinstance(each, str | os.PathLike) for each in sample):
        return False
    others = [each for each in sample if not _is_like_a_path(each)]
    if len(sample) <= _MOST_BARE_NAMES:
        others = [each for each in others if len(each.split()) > 1 or UNSPACED_SCRIPT.search(each)]
    return 2 * len(others) <= len(sample)


def _is_like_a_path(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str):
        return True
    if len(name) > 4096 or "\0" in name:
        return False
    place = os.path.expanduser(split_language(name)[1] if len(name) < 255 else name)  # noqa: PTH111
    return bool(_SPELT_LIKE_A_PATH.fullmatch(place)) or os.path.lexists(place) or any(glob.iglob(place))  # noqa: PTH207


def rows_of(data: Any) -> Iterator[Row]:
    """Yields a row of plain values for each row of a table, or each item of anything else."""
    if is_splits(data):
        raise InputError(f"This holds several splits. Choose one, as in data[{next(iter(data))!r}].")
    rows = _table_rows(data) if is_table(data) else map(_as_row, data)
    return ({str(name): plain(value) for name, value in row.items()} for row in rows)


def _table_rows(table: Any) -> Iterable[Mapping[Any, Any]]:
    if hasattr(type(table), "features"):  # datasets
        return (_with_class_names(row, table.features) for row in table.with_format(None))
    if hasattr(type(table), "collect"):  # Polars, lazy
        table = table.collect()
    if hasattr(type(table), "iter_rows"):  # Polars
        return table.iter_rows(named=True)  # type: ignore[no-any-return]
    if hasattr(type(table), "to_batches"):  # Arrow
        return chain.from_iterable(batch.to_pylist() for batch in table.to_batches(_ROWS_AT_ONCE))
    return _zipped(list(table.items()))  # pandas, or a dict


def _zipped(columns: list[tuple[Any, Any]]) -> Iterator[Row]:
    names = [str(name) for name, _ in columns]
    if len(set(names)) < len(names):
        raise InputError(f"Several columns are called {max(names, key=names.count)!r}. Rename or drop one.")
    are_lists = all(hasattr(cells, "__len__") and not isinstance(cells, str | Mapping) for _, cells in columns)
    if not are_lists or len({len(cells) for _, cells in columns}) > 1:
        raise InputError("A dict must hold a list for each column, all of one length. For one row, give [row].")
    return (dict(zip(names, row, strict=True)) for row in zip(*(cells for _, cells in columns), strict=True))


def _with_class_names(value: Any, feature: Any) -> Any:
    """A data set holds a class as a number, and -1 for none, and keeps the names in its features."""
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {name: _with_class_names(each, feature.get(name)) for name, each in value.items()}
    if isinstance(value, list) and hasattr(getattr(feature, "feature", None), "names"):
        return [_with_class_names(each, feature.feature) for each in value]
    if isinstance(value, int) and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    return value


def _as_row(item: Any) -> Mapping[Any, Any]:
    """A tuple's columns are numbered, like those of a CSV file with no header."""
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    item = plain(item)
    if not isinstance(item, list):
        return {"text": item}
    if item and isinstance(item[0], dict):
        return {"messages": item}
    return dict(enumerate(item, 1))


def plain(value: Any) -> Any:
    """Returns the value as JSON can hold it, with None for each library's way of saying that it is missing."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # If it is not UTF-8, the reader says so when it is used.
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    for method in ("tolist", "to_list", "as_py"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    # The default text of any other object holds its address, which would make each reading another.
    return None if type(value).__str__ is vars(object)["__str__"] else str(value)
