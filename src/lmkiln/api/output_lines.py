"""Writes the results of `generate` and `predict` one to a line, so that line i answers line i of the input."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def result_line(result: Any) -> str:
    """Returns a dict or a list as JSON, no result as an empty line, and text with its line breaks escaped."""
    if isinstance(result, dict | list):
        return json.dumps(result)
    if result is None:
        return ""
    return _LINE_BREAK.sub(lambda found: found[0].encode("unicode_escape").decode(), str(result))


def write_or_yield(results: Iterable[Any], output: BinaryIO | None) -> Iterator[Any]:
    """Writes the results to `output` if there is one, and otherwise yields them."""
    for result in results:
        if output:
            output.write(result_line(result).encode() + b"\n")
        else:
            yield result
