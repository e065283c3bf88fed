"""Bounds the cost of long texts: only the part that a row can hold is tokenized, and only so much is held at once."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

_SPARE_TOKENS = 256  # A cut changes the tokens beside it, so this many more are made than are wanted.
_CHARACTERS_PER_TOKEN = 8  # A generous first guess.
_MOST_CHARACTERS = 2_000_000  # For a tokenizer that makes next to no tokens of some text, such as white space.
_CHARACTERS_AT_ONCE = 2_000_000


def enough_of(text: str, tokens: int, encode: Callable[[str], Sized], from_end: bool = False) -> str:
    """Returns a start of the text whose first `tokens` tokens are those of the whole, or else the text itself.

    With `from_end`, it returns an end of the text whose last tokens are those of the whole.
    """
    wanted = tokens + _SPARE_TOKENS
    size = _CHARACTERS_PER_TOKEN * wanted
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if size >= _MOST_CHARACTERS or len(encode(part)) >= wanted:
            return part
        size *= 2
    return text


def portions(items: Iterable[T], count: int, characters_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields the items in lists of `count`. A list ends early once it holds a lot of text."""
    portion: list[T] = []
    characters = 0
    for item in items:
        portion.append(item)
        characters += characters_of(item)
        if len(portion) == count or characters >= _CHARACTERS_AT_ONCE:
            yield portion
            portion = []
            characters = 0
    if portion:
        yield portion
