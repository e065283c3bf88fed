"""Counts a record's cells or values before it is parsed. Parsed, each would take dozens of bytes."""

import re

from lmkiln.config.limits import MAX_COLUMNS, MAX_JSON_VALUES

TOO_WIDE = f"the row has more than the limit of {MAX_COLUMNS:,} columns"
TOO_MANY_VALUES = f"the record holds more than the limit of {MAX_JSON_VALUES:,} JSON values"

# Everything up to the next comma or opening bracket that is outside a string. A value follows each of those.
_JSON_VALUE = r'(?:"(?:[^"\\]++|\\.)*+"|[^",\[{]++)*+[,\[{]'


def first_excess_cell(line: str, delimiter: str, quoted: bool) -> int | None:
    """Returns where the first cell past the limit on columns starts, or None if the line has no such cell."""
    if len(line) < MAX_COLUMNS or line.count(delimiter) < MAX_COLUMNS:
        return None
    cell = rf'(?: *+"(?:[^"]++|"")*+"?+)?+[^{delimiter}]*+' if quoted else f"[^{delimiter}]*+"
    found = re.match(f"(?:{cell}[{delimiter}]){{{MAX_COLUMNS}}}+", line)
    return found.end() if found else None


def has_too_many_values(text: str) -> bool:
    """Tells whether this JSON, which may be unfinished, is past the limit on values."""
    if len(text) < MAX_JSON_VALUES or sum(map(text.count, ",[{")) < MAX_JSON_VALUES:
        return False
    return bool(re.match(f"(?:{_JSON_VALUE}){{{MAX_JSON_VALUES}}}+", text))
