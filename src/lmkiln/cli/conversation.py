"""A conversation in the terminal."""

import sys
from contextlib import suppress
from typing import Any

from lmkiln.api.display import printable
from lmkiln.api.generation import open_conversation


def converse(model: str, options: dict[str, Any]) -> None:
    """Reads the user's messages and prints the model's replies, until the input ends."""
    reply = open_conversation(model, options)
    messages: list[dict[str, str]] = []
    with suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` editing and history.
    print("Type a message. /new starts again, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            print()
            return
        if text == "/new":
            messages = []
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            with suppress(KeyboardInterrupt):  # That drops only this turn.
                answer = reply(asked, lambda piece: print(printable(piece), end="", flush=True))
                messages = [*asked, {"role": "assistant", "content": answer}]
            print("\n")
