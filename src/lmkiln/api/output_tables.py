"""Writes rows as CSV or TSV in which no cell can become a spreadsheet's formula."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol, runtime_checkable

from lmkiln.config.commands import PredictOptions

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OPENS_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]\s*\S")  # Some locales take the wide signs too.
_NUMBER = re.compile(r"\s*[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?\s*")


@runtime_checkable
class PredictsTables(Protocol):
    """The commands of a model whose predictions fit in a table."""

    def predict_table(self, inputs: Any, options: PredictOptions) -> Iterable[Sequence[Any]]:
        """Yields a header, and then each input's own cells with its prediction."""


def table_delimiter(name: str | None) -> str | None:
    """Returns the delimiter if this file's name is a table's."""
    return _DELIMITERS.get(Path(name or "").suffix.lower())


def write_table(rows: Iterable[Sequence[Any]], output: BinaryIO, delimiter: str) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(output, "backslashreplace"), delimiter=delimiter)
    writer.writerows(list(map(_cell, row)) for row in rows)


def _cell(value: Any) -> str:
    """Returns the value as text. An apostrophe goes before text that a spreadsheet would run."""
    if value is None:
        return ""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return f"'{text}" if _OPENS_FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
