"""Makes pairs from plain text: it is cut into passages, and a few words of a passage stand in for a query."""

import random
import re
from collections.abc import Iterator

# These are estimates, of the order of the passages and the questions that search is usually trained on.
_MOST_WORDS_IN_A_PASSAGE = 128
_WORDS_IN_A_QUERY = (5, 12)
_WORDS_FOR_EACH_QUERY = 32  # A query costs little beside its passage, so a long passage gets several.
_FEWEST_WORDS = 4

# In a script with no spaces, each character counts as a word. So does a long run of any others, such as a URL.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff1f"
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,40}})\s*")
_SENTENCE_END = re.compile(r"""[.!?。！？।؟]["'”’»)\]]*\s*$""")


def passage_words(length: int) -> int:
    """Returns the most words of a passage, for it to fit a row of this many tokens as a rule."""
    return max(2 * _FEWEST_WORDS, min(_MOST_WORDS_IN_A_PASSAGE, length // 2))


def passages_in(text: str, most_words: int) -> Iterator[str]:
    """Yields the text in parts of at most this many words. Each ends with a paragraph or a sentence where it can."""
    words = _WORD.findall(text)
    start = 0
    while start < len(words):
        end = _end_of_passage(words, start, most_words)
        yield "".join(words[start:end]).strip()
        start = end


def _end_of_passage(words: list[str], start: int, most_words: int) -> int:
    """A paragraph is a passage, unless it is short, as a heading is. Then the next one joins it."""
    least = max(1, most_words // 4)
    ends = range(start + least, min(start + most_words, len(words) - least) + 1)
    for end in ends:
        if words[end - 1].count("\n") > 1:
            return end
    if len(words) - start <= most_words:
        return len(words)
    return next((end for end in reversed(ends) if _ends_a_sentence(words[end - 1])), ends[-1])


def _ends_a_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word.rstrip()))


def queries_for(passage: str) -> list[str]:
    """Returns runs of words from all along the passage, which are the same each time. A very short one has none."""
    words = _WORD.findall(passage)
    if len(words) < _FEWEST_WORDS:
        return []
    choices = random.Random(passage)
    count = max(1, len(words) // _WORDS_FOR_EACH_QUERY)
    stretch = len(words) // count
    fewest, most = _WORDS_IN_A_QUERY
    queries = []
    for number in range(count):
        # Only `random` is promised to give the same numbers in every version of Python.
        size = min(fewest + int(choices.random() * (most - fewest + 1)), stretch // 2)
        start = number * stretch + int(choices.random() * (stretch - size + 1))
        queries.append(" ".join("".join(words[start : start + size]).split()))
    return queries
