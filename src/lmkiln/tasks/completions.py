"""A text that is being written for someone who watches it grow, and who may leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Completion:
    """Holds one prompt of a batch, with the limits that are its own. The task's `complete` fills in the rest."""

    prompt: Any  # Text, or a list of messages.
    show: Callable[[str], None]  # It is given each new piece of the text.
    on_end: Callable[["Completion"], None]
    is_wanted: Callable[[], bool]
    max_tokens: int | None = None
    stops: Sequence[str] = ()  # The text ends before the first of these.

    text: str = ""
    prompt_tokens: int = 0
    tokens: int = 0
    has_ended: bool = False
    is_cut: bool = False  # It ended at its limit of tokens.

    def update(self, text: str, is_whole: bool) -> None:
        """Takes all the text so far, and shows what is new and can't turn out to be part of a stop."""
        found = [place for stop in self.stops if (place := text.find(stop, len(self.text))) >= 0]
        if found:
            text = text[: min(found)]
            self.is_cut = False
        elif not is_whole:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # Only some of this letter's bytes have come.
            text = text[: len(text) - max((_overlap(text, stop) for stop in self.stops), default=0)]
        if len(text) > len(self.text):
            self.show(text[len(self.text) :])
            self.text += text[len(self.text) :]
        if found or is_whole:
            self.has_ended = True
            self.on_end(self)


def _overlap(text: str, stop: str) -> int:
    """Returns how many characters at the text's end are the start of the stop."""
    return next((size for size in range(len(stop), 0, -1) if text.endswith(stop[:size])), 0)
