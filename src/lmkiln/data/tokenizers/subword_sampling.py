"""Spells words in other pieces now and then, so that a model with little data learns what its tokens are made of.

It is like the BPE-dropout of Provilkov et al. (2020), but undoes merges in stored ids, for any kind of tokenizer.
"""

from collections.abc import Sequence

import numpy as np

from lmkiln.data.tokenizers.tokenizer import TextTokenizer


class SubwordSampler:
    """Splits each token in two with the probability `rate`, and then likewise each half."""

    def __init__(self, tokenizer: TextTokenizer, rate: float) -> None:
        self._tokenizer = tokenizer
        self._rate = rate
        special = set(tokenizer.special_ids)
        self._ordinary = {name: number for name, number in tokenizer.vocabulary().items() if number not in special}
        self._halves: dict[int, list[tuple[int, int]]] = {number: [] for number in special}

    def __call__(self, ids: Sequence[int], room: int, generator: np.random.Generator) -> list[int]:
        """Returns other ids for the same text, unless there would be more than `room` of them."""
        pieces = self._split(ids, generator)
        return pieces if len(pieces) <= room else list(ids)

    def _split(self, ids: Sequence[int], generator: np.random.Generator) -> list[int]:
        pieces = []
        for token, draw in zip(ids, generator.random(len(ids)).tolist(), strict=True):
            if draw < self._rate and (ways := self._ways(token)):
                pieces += self._split(ways[int(draw / self._rate * len(ways))], generator)
            else:
                pieces.append(token)
        return pieces

    def _ways(self, token: int) -> list[tuple[int, int]]:
        """Returns the pairs of tokens that decode to the same text as this one."""
        if token not in self._halves:
            decode = self._tokenizer.decode
            name = self._tokenizer.spelling(token)
            # WordPiece marks a piece that goes on with a word.
            spelt = ((name[:cut], mark + name[cut:]) for cut in range(1, len(name)) for mark in ("", "##"))
            pairs = [(self._ordinary[a], self._ordinary[b]) for a, b in spelt if {a, b} <= self._ordinary.keys()]
            self._halves[token] = [pair for pair in pairs if decode([token, *pair]) == decode([token, token])]
        return self._halves[token]
