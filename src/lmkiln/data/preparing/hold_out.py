"""Sets aside an evenly spread share of the text for validation: whole records, or passages of long ones."""

import math
from dataclasses import dataclass

# Estimates: enough text for a steady validation loss, and little enough not to be missed in training.
_SHARE = 0.05
_MOST = 2_000_000  # Characters, or of token files tokens.
_SMALLEST_CORPUS = 1000  # Below this, every character is needed for training.


@dataclass(frozen=True)
class HoldOut:
    """Says what share of the text is held out, and how many characters a passage of a long record has."""

    share: float = 0.0
    passage: int = 0
    within: int = 0  # A stream holds out from this much of its start only, so that training needn't wait.

    @classmethod
    def for_corpus(cls, size: int, within: int = 0) -> "HoldOut":
        """Returns the hold-out for a corpus of this size. It has about twenty passages or more."""
        if size < _SMALLEST_CORPUS:
            return cls()
        size = min(size, within or size)
        share = min(_SHARE, _MOST / size)
        return cls(share, min(4000, max(50, round(size * share / 20))), within)

    def split(self, text: str, whole_record: bool, kept: int, held: int) -> list[tuple[str, bool]]:
        """Returns the text in parts, each with whether it is held out, given the bytes kept and held so far."""
        if not self.share or (self.within and kept + held >= self.within):
            return [(text, False)]
        owed = self.share * (kept + held) - held
        if len(text) <= 4 * self.passage:
            return [(text, whole_record and owed > 0)]
        bytes_per_character = len(text.encode()) / len(text)
        count = math.ceil((owed / bytes_per_character + self.share * len(text)) / self.passage)
        count = min(count, len(text) // (3 * self.passage))
        parts = []
        done = 0
        for index in range(count):
            start = self._boundary(text, (2 * index + 1) * len(text) // (2 * count))
            end = self._boundary(text, start + self.passage)
            parts += [(text[done:start], False), (text[start:end], True)]
            done = end
        return [*parts, (text[done:], False)]

    def _boundary(self, text: str, near: int) -> int:
        """Returns a place at or soon after `near` to cut at: a line end, or else a space, or else `near` itself."""
        reach = near + self.passage // 5
        if (newline := text.find("\n", near, reach)) >= 0:
            return newline + 1
        return max(near, text.find(" ", near, reach))
