"""Recognises and undoes Penn Treebank tokenisation, in which many simplification corpora come."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from lmkiln.data.preparing.records import Records
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.util.files import name_for

_BRACKETS = {"LRB": "(", "RRB": ")", "LSB": "[", "RSB": "]", "LCB": "{", "RCB": "}"}
_BRACKET = re.compile(f"-({'|'.join(_BRACKETS)})-", re.IGNORECASE)
_SIGN = re.compile(_BRACKET.pattern + r"|\w [,.](?: |$)", re.IGNORECASE)
_JOINS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\([/*])", r"\1"),
        (r"(?<=\d) -- (?=\d)", "–"),
        (r"(?<= )--(?= )", "–"),
        (r"([(\[{¿¡]|(?<!\S)(?:[$£€]|#(?= \d))) ", r"\1"),
        (r" ([)\]}]|(?:[,.;:!?%]|\.\.\.)(?!\S))", r"\1"),
        (r"(?i) (n't|'(?:s|m|d|re|ve|ll))\b", r"\1"),
        (r"`` ?| ?''", '"'),
        (r"` ", "'"),
        (r" '(?![\w'])", "'"),
        (r"\b([Cc])an not\b", r"\1annot"),
    )
]


def detokenize(text: str) -> str:
    text = _BRACKET.sub(lambda match: _BRACKETS[match[1].upper()], text)
    for pattern, replacement in _JOINS:
        text = pattern.sub(replacement, text)
    return text


def looks_tokenized(records: Records) -> bool:
    """Tells whether over a third of the first texts have signs of it, such as a space before a comma."""
    texts = [text for record in islice(records, 500) for text in record.texts]
    return sum(bool(_SIGN.search(text)) for text in texts) > len(texts) / 3


@dataclass(frozen=True)
class Detokenized:
    """Yields the same records, with the tokenisation undone."""

    records: Records

    @property
    def corpora(self) -> Sequence[Corpus]:
        return self.records.corpora

    @property
    def name(self) -> str:
        return name_for("detokenized", self.records.name)

    def __iter__(self) -> Iterator[Record]:
        return (record._replace(texts=tuple(map(detokenize, record.texts))) for record in self.records)
