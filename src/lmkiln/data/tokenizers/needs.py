"""What a kind of model needs from its tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenizerNeeds:
    name: str  # It is part of cache keys.
    pads: bool = False  # Rows are padded, so there must be a padding token.
    masks: bool = False  # Inputs hold a mask token.
    has_frames: bool = False  # Sources and targets get tokens around them, as in frames.py.


PLAIN = TokenizerNeeds("decoder")  # It needs only an end token.
