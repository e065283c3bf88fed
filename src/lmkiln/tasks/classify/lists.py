"""How one cell holds several labels: as a list in brackets, with a separator between them, or as a row of 0 and 1."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from lmkiln.tasks.classify.spellings import class_name, label_text, number_in
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_PLAIN_SEPARATORS = "|;,"
SEPARATORS = _PLAIN_SEPARATORS + "\n+#&/ "  # The later ones are more often a part of a name.
_BRACKETED = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}", re.DOTALL)  # JSON, Python, R and PostgreSQL.
_ITEM = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)\1|([^,;|\s][^,;|]*)""", re.DOTALL)
_BRACKET = re.compile(r"[\[\](){}]")
_BITS = {"0": False, "1": True, "false": False, "true": True}
_PLURAL_NAMES = re.compile(r"(labels|tags|classes|categories|topics|genres|emotions|intents|ids)$", re.IGNORECASE)
_USUAL_DECIMALS = {"0", "5", "25", "75"}


def in_brackets(cell: str) -> list[str] | None:
    """Returns the items of a cell such as ["a", "b"], ('a',) or [0 1 0], or None if it is no list."""
    match = _BRACKETED.fullmatch(cell)
    if not match:
        return None
    with suppress(ValueError, RecursionError):
        values = json.loads(cell)
        if isinstance(values, list) and not any(isinstance(value, list | dict) for value in values):
            return list(filter(None, map(label_text, values)))
    inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell[match.start(match.lastindex or 0) : -1])
    items = []
    for quote, quoted, bare in _ITEM.findall(inside):
        if quote:
            items.append(re.sub(r"\\(.)", r"\1", quoted).strip())
        elif _BRACKET.search(bare) or bare.startswith(":"):
            return None
        elif all(number_in(word) is not None for word in bare.split()):
            items += [word.removesuffix(".") for word in bare.split()]
        else:
            items.append(bare.strip())
    return list(filter(None, items))


def split(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def positions_of_ones(items: list[str]) -> list[int] | None:
    """Returns where a row of 0 and 1 has its ones, or None if the items are anything else."""
    bits = [_BITS.get(class_name(item).lower()) for item in items]
    return None if None in bits or len(bits) < 2 else [place for place, bit in enumerate(bits) if bit]


def are_vectors(lists: Collection[list[str]]) -> bool:
    """Tells whether the lists are all rows of 0 and 1, of one length."""
    return len(set(map(len, lists))) == 1 and all(positions_of_ones(items) is not None for items in lists)


@dataclass(frozen=True)
class ListFormat:
    """Says how a column's cells are taken apart. With the defaults, each cell is one label."""

    has_brackets: bool = False
    separator: str | None = None
    vector_length: int = 0  # If each cell has a 0 or 1 for every class.

    def items(self, cell: str) -> list[str]:
        items = in_brackets(cell) if self.has_brackets else None
        if items is not None:
            return items
        return split(cell, self.separator) if self.separator else [cell]

    def names(self, cell: str) -> list[str]:
        """Returns the cell's labels, each once. The classes of a row of 0 and 1 are named by their places."""
        items = self.items(cell)
        if self.vector_length:
            return list(map(str, positions_of_ones(items) or []))
        return list(dict.fromkeys(map(class_name, items)))


def list_format(cells: Collection[str], column: str, kind: str | None, reporter: Reporter) -> ListFormat:
    """Finds the format from a column's different cells. `kind` is the user's --data.label-kind, if any."""
    if kind == "score":
        return ListFormat()
    if _have_brackets(cells):
        found = ListFormat(has_brackets=True)
    elif kind != "class" and (separator := _separator(cells, column, kind == "multi", reporter)):
        found = ListFormat(separator=separator)
    else:
        return ListFormat()
    lists = list(map(found.items, cells))
    for cell, items in zip(cells, lists, strict=True):
        numbers = list(map(number_in, items))
        if kind is None and all(number is not None for number in numbers) and any(x and x % 1 for x in numbers):
            raise InputError(
                f"The column {column!r} holds lists of fractions, such as {cell[:40]}, and a model can't be trained "
                "on several scores a text. Round them to 0 and 1. If they are names, pass --data.label-kind multi."
            )
    if are_vectors(lists):
        found = ListFormat(found.has_brackets, found.separator, len(lists[0]))
    is_single = all(len(found.names(cell)) == 1 for cell in cells)
    return found if is_single or kind != "class" else ListFormat()


def _have_brackets(cells: Collection[str]) -> bool:
    """Tells lists from classes whose names have brackets, such as [spam] or the bins (0, 5] and (5, 10]."""
    lists = {cell: in_brackets(cell) for cell in cells}
    if any(items is None and cell.startswith(("(", "[")) for cell, items in lists.items()):
        return False
    return any(
        items is not None and (len(items) != 1 or re.search(r"""["']|^\[\d+\]$""", cell) is not None)
        for cell, items in lists.items()
    )


def _separator(cells: Collection[str], column: str, is_asked: bool, reporter: Reporter) -> str | None:
    """Returns the character between the labels of a cell, if the cells hold several or the user says that they do."""
    present = [separator for separator in SEPARATORS if any(len(split(cell, separator)) > 1 for cell in cells)]
    if not is_asked and all(re.fullmatch(r"[-+]?[\d.]*(,\d+)*([eE][-+]?\d+)?", cell) for cell in cells):
        return "," if "," in present and _are_id_lists(cells, column, reporter) else None
    for separator in present:
        if _parts_recur(cells, separator):
            return separator
    plain = next((separator for separator in present if separator in _PLAIN_SEPARATORS), None)
    if is_asked:
        return plain or (" " if " " in present else None)
    if plain and any(number_in(cell) is None for cell in _joined(cells, plain)):
        reporter.notice(
            f"A cell such as {_joined(cells, plain)[0][:60]!r} in the column {column!r} is taken as one class. "
            "If it holds several labels, pass --data.label-kind multi."
        )
    return None


def _joined(cells: Iterable[str], separator: str) -> list[str]:
    return [cell for cell in cells if len(split(cell, separator)) > 1]


def _parts_recur(cells: Collection[str], separator: str) -> bool:
    """Tells whether the parts of cells behave as labels do, which come in other company too.

    The parts of "Toys, Games" or "sport|tennis" don't. The shares are estimates.
    """
    joined = [split(cell, separator) for cell in _joined(cells, separator)]
    parts = Counter(part for cell in cells for part in set(split(cell, separator)))
    if separator in _PLAIN_SEPARATORS:
        if separator == "," and all(number_in(cell) is not None for cell in _joined(cells, ",")):
            return False  # These are decimals, beside a stray word.
        recurring = sum(all(parts[part] > 1 for part in each) for each in joined)
        return 2 * recurring >= len(joined) or len(parts) < len(cells)
    if separator == " " and all(map(str.isdecimal, parts)):
        return not all(re.fullmatch(r"\d{1,3}( \d{3})*", cell) for cell in cells)
    return sum(part in cells for part in parts) >= 0.9 * len(parts)


def _are_id_lists(cells: Collection[str], column: str, reporter: Reporter) -> bool:
    """Tells whether numbers such as 4,27 are two classes' ids, and not a decimal. If either may be, it raises."""
    joined = _joined(cells, ",")
    pairs = [split(cell, ",") for cell in joined]
    if not all(re.fullmatch(r"[\d,]+", cell) for cell in cells):
        return False
    if are_vectors([split(cell, ",") for cell in cells]) and any("1" in each[1:] for each in pairs):
        return True
    if all(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell) for cell in joined) and not _PLURAL_NAMES.search(column):
        return False
    if any(len(each) > 2 for each in pairs):
        return True
    seconds = {second for _, second in pairs}
    has_decimal = any(first == second or re.match(r"0\d", second) for first, second in pairs)
    if has_decimal or "score" in column.casefold():
        return False
    if _PLURAL_NAMES.search(column):
        return True
    advice = "pass --data.label-kind multi if it holds several labels"
    if seconds <= _USUAL_DECIMALS or not seconds & set(cells):
        reporter.notice(f"A cell such as {joined[0]} in the column {column!r} is read as a decimal: {advice}.")
        return False
    raise InputError(
        f"A cell such as {joined[0]} in the column {column!r} could be a decimal, or the ids of two classes.\n"
        f"Say which: {advice}, or --data.label-kind score."
    )
