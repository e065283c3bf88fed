"""Calls a command's public function, and prints its result on standard output."""

import json
import sys
from collections.abc import Callable
from typing import Any

from lmkiln import api
from lmkiln.api.display import printable
from lmkiln.api.embedding import stream_embedded
from lmkiln.api.generation import stream_generated
from lmkiln.api.inspection import record_pieces
from lmkiln.api.output_lines import result_line
from lmkiln.api.prediction import stream_predicted
from lmkiln.cli.conversation import converse
from lmkiln.cli.descriptions import describe
from lmkiln.cli.parser import Invocation
from lmkiln.distributed.ranks import launched_rank_info
from lmkiln.util.errors import InputError


def run(call: Invocation) -> int:
    """Runs the command, and returns its exit status."""
    if call.command in _STREAMED:
        _STREAMED[call.command](call)
        return 0
    result = getattr(api, call.command)(*call.arguments, **call.options)
    if not _is_printed_by_another_rank(call.command):
        print(json.dumps(result) if call.json else printable(describe(call.command, result)))
    return 0 if result.get("ok", True) else 1


def _is_printed_by_another_rank(command: str) -> bool:
    if command not in ("train", "resume", "prepare"):
        return False
    rank_info = launched_rank_info()
    return rank_info is not None and rank_info.rank > 0


def _generate(call: Invocation) -> None:
    options = dict(call.options)
    prompt = options.pop("prompt", None)
    if prompt is None and "input" not in options:
        if sys.stdin.isatty():
            converse(call.arguments[0], options)
            return
        options["input"] = "-"
    outputs = stream_generated(call.arguments[0], prompt, options)
    if call.json:
        texts = list(outputs)
        print(json.dumps({"text": texts[0]} if prompt is not None and texts else {"texts": texts}))
        return
    for text in outputs:
        shown = text if prompt is not None and isinstance(text, str) else result_line(text)
        print(printable(shown) if sys.stdout.isatty() else shown, flush=True)


def _texts_and_options(call: Invocation) -> tuple[list[str] | None, dict[str, Any]]:
    """Returns any --text, and the other options. With neither that nor a file, the input is standard input."""
    options = dict(call.options)
    text = options.pop("text", None)
    if text is None and "input" not in options:
        if sys.stdin.isatty():
            raise InputError('Give an input: --text "A fine film", or --input FILE, or lines on standard input.')
        options["input"] = "-"
    return None if text is None else [text], options


def _predict(call: Invocation) -> None:
    results = stream_predicted(call.arguments[0], *_texts_and_options(call))
    if call.json:
        print(json.dumps({"predictions": list(results)}))
        return
    for line in map(result_line, results):
        print(printable(line) if sys.stdout.isatty() else line)


def _embed(call: Invocation) -> None:
    parts = stream_embedded(call.arguments[0], *_texts_and_options(call))
    vectors = (vector for part in parts for vector in part.tolist())
    if call.json:
        print(json.dumps({"vectors": list(vectors)}))
        return
    for vector in vectors:
        print(json.dumps(vector))


def _records(call: Invocation) -> None:
    """Prints each record piece by piece, so that one of any size passes through."""
    is_first = True
    for piece in record_pieces(call.arguments, call.options):
        if isinstance(piece, dict):
            print(json.dumps(piece))
            continue
        opening = '{"text": "' if is_first else ""
        closing = '"}\n' if piece.last else ""
        sys.stdout.write(opening + json.dumps(piece.text)[1:-1] + closing)
        is_first = piece.last


def _batches(call: Invocation) -> None:
    for row in api.batches(call.arguments[0], **call.options):
        print(json.dumps(row))


# These commands print each result as it comes.
_STREAMED: dict[str, Callable[[Invocation], None]] = {
    "generate": _generate,
    "predict": _predict,
    "embed": _embed,
    "records": _records,
    "batches": _batches,
    "serve": lambda call: api.serve(*call.arguments, **call.options),
}
