"""How a single label is written: when two spellings are the same label, and which ones mean that there is none."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from lmkiln.util.events import Reporter

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_NOT_A_NAME = re.compile(r"\d[\d\s.,;|]*|\[.*\]")
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}
# What R, pandas, Excel, SQL, SAS and labelling tools write for a missing value, in lower case.
_MISSING = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "#null!", "\\n", "(blank)"}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "??", ".", "unlabeled", "unlabelled", "no label"}
)
_MISSING_OR_CLASS = frozenset({"none", "nil", "unknown", "missing", "undefined"})  # People also name classes so.
_MISSING_IDS = (-1, -100)  # GLUE's and SNLI's, and PyTorch's.


def label_text(value: Any) -> str:
    """Returns a value of any file format as text, with "" for a missing one."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def number_in(label: str) -> float | None:
    """Returns the label's number, if any. A comma is a decimal mark, unless it could as well separate thousands."""
    if not _NUMBER.fullmatch(label) or re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        return None
    number = float(label.replace(",", "."))
    return number if math.isfinite(number) else None


def class_name(label: str) -> str:
    """Returns the label in one spelling. Spreadsheets and data frames write the class 1 as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", label))


def identity(name: str) -> str:
    """Returns what is the same for a class in every file format: True, TRUE and true, or +1 and 1."""
    return name.lower() if name.lower() in _TRUTH_VALUES else re.sub(r"^\+(\d+)$", r"\1", name)


def loosely(name: str) -> str | float:
    """Returns what is left of a name without its case, its way of joining words, or its way of writing a number."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    number = _TRUTH_VALUES.get(plain, None if "," in plain else number_in(plain))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", plain) if number is None else number


def may_mean_no_label(label: str) -> bool:
    return label.casefold() in _MISSING or label.casefold() in _MISSING_OR_CLASS or number_in(label) in _MISSING_IDS


def unlabelled_among(
    labels: Collection[str], column: str, is_label: Callable[[str], bool], reporter: Reporter
) -> list[str]:
    """Returns those of a column's values that mark a row with no label. The other values show which do.

    `is_label` knows some that surely don't.
    """
    suspects = sorted(label for label in labels if may_mean_no_label(label) and not is_label(label))
    others = [label for label in labels if not may_mean_no_label(label)]
    dropped = []
    for label in suspects:
        is_missing = _is_missing(label, others)
        if is_missing:
            dropped.append(label)
        elif is_missing is None:
            reporter.notice(
                f"{label!r} in the column {column!r} is taken as a label. "
                f"If it marks rows that have none, pass --data.unlabelled={label}."
            )
    if dropped:
        reporter.notice(
            f"Rows with {' or '.join(map(repr, dropped))} in the column {column!r} are dropped as unlabelled. "
            '--data.unlabelled lists the values that mean so, and --data.unlabelled "" makes each a label.'
        )
    return dropped


def _is_missing(label: str, others: list[str]) -> bool | None:
    """Tells whether a value that often means "no label" does so beside these others. None says that it may."""
    numbers = {number_in(other) for other in others}
    if number_in(label) is not None:
        if None in numbers:
            return True
        if len(numbers) < 2 or not all(number is not None and number >= 0 and not number % 1 for number in numbers):
            return False
        is_sentiment = numbers == {0, 1} and number_in(label) == -1
        return True if numbers == set(range(len(numbers))) and not is_sentiment else None
    if others and all(isinstance(loosely(other), float) or _NOT_A_NAME.fullmatch(other) for other in others):
        return True
    if label == "None":  # It is Python's, unless it is written as the other classes are: None, Mild, Severe.
        return None if all(other.istitle() or other == other.capitalize() for other in others) else True
    if label.casefold() in _MISSING_OR_CLASS:
        return None
    # Namibia and North America are written so, and a minus may be the opposite of a plus.
    is_code = label.upper() == "NA" and 2 * sum(len(other) == 2 for other in others) >= len(others) > 0
    is_mark = not any(map(str.isalnum, label)) and not all(any(map(str.isalnum, other)) for other in others)
    return None if is_code or is_mark else True
