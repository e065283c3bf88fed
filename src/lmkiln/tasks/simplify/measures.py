"""Measures the controls of pairs. As a program, it answers each line of pairs on its input with a line of numbers."""

import importlib.metadata
import importlib.util
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.tokenizers.controls import packed
from lmkiln.util.errors import InputError
from lmkiln.util.files import checksum

_RANKED_WORDS = 100_000  # Rarer words all take the last rank.
_LONGEST_MEASURED = 10_000  # Characters. No row holds more, and the cost of an edit script grows with its square.
_NOT_FOR_PARSING = ["ner", "lemmatizer", "attribute_ruler", "tagger", "morphologizer", "senter"]


def has_word_ranks(language: str) -> bool:
    """Tells whether wordfreq can rank this language's words here."""
    import wordfreq

    try:
        return language in wordfreq.available_languages() and bool(wordfreq.tokenize("a", language))
    except ImportError:  # Chinese, Japanese and Korean need a word splitter of their own.
        return False


def installed_parser(language: str) -> str | None:
    """Returns the name of the smallest spaCy pipeline that is installed for the language."""
    names = (f"{language}_core_{genre}_{size}" for size in ("sm", "md", "lg") for genre in ("web", "news"))
    return next(filter(importlib.util.find_spec, names), None)


def parser_version(name: str) -> str:
    """Returns what tells a spaCy pipeline from its other versions, for a cache key."""
    meta = Path(name) / "meta.json"
    if meta.exists():
        return checksum(meta)
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except (importlib.metadata.PackageNotFoundError, ValueError):
        raise InputError(
            f"--control.parser {name} is neither an installed spaCy pipeline nor a folder with a meta.json.\n"
            "Install one with `python -m spacy download NAME`, or give --control.parser none."
        ) from None


def changed_share(source: str, target: str) -> float:
    """Returns the edit distance in characters, over the longer text's length."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_distance(source[:_LONGEST_MEASURED], target[:_LONGEST_MEASURED])


class Measurer:
    """Measures the controls of ACCESS (Martin et al., 2020), and packs each pair's into one number."""

    def __init__(self, names: Sequence[str], language: str, parser: str | None) -> None:
        import spacy
        import wordfreq

        self._names = names
        self._language = language
        if "word_rank" in names:
            self._ranks = {word: rank for rank, word in enumerate(wordfreq.top_n_list(language, _RANKED_WORDS), 1)}
            try:
                self._stop_words = spacy.util.get_lang_class(language).Defaults.stop_words
            except ImportError:
                self._stop_words = set()
        self._parser = _load_parser(parser, language) if parser else None

    def __call__(self, pairs: Sequence[Sequence[str]]) -> list[int]:
        from rapidfuzz.distance import Levenshtein

        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        sizes: dict[str, dict[str, float]] = {"length": {text: len(text) for text in texts}}
        if "word_rank" in self._names:
            sizes["word_rank"] = {text: self._rank(text) for text in texts}
        if self._parser:
            parsed = self._parser.pipe((text[:_LONGEST_MEASURED] for text in texts), batch_size=64)
            sizes["depth"] = dict(zip(texts, map(_depth, parsed), strict=True))
        results = []
        for source, target in pairs:
            controls = {name: size[target] / size[source] if size[source] else 0 for name, size in sizes.items()}
            sides = (source[:_LONGEST_MEASURED], target[:_LONGEST_MEASURED])
            replaced = sum(edit.tag == "replace" for edit in Levenshtein.editops(*sides))
            shorter = min(map(len, sides))
            results.append(packed(controls | {"levenshtein": 1 - replaced / shorter if shorter else 0}))
        return results

    def _rank(self, text: str) -> float:
        """Returns the third quartile of the log ranks of the text's words, other than stop words."""
        import wordfreq

        words = (word for word in wordfreq.tokenize(text, self._language) if word not in self._stop_words)
        ranks = [self._ranks.get(word, _RANKED_WORDS) for word in words if any(map(str.isalpha, word))]
        return float(np.quantile([math.log1p(rank) for rank in ranks], 0.75)) if ranks else 0.0


def _load_parser(name: str, language: str) -> Any:
    import spacy

    try:
        parser = spacy.load(name, exclude=_NOT_FOR_PARSING)
    except (OSError, ValueError, ImportError, AttributeError) as error:
        raise InputError(f"Can't load --control.parser {name}: {str(error).strip().splitlines()[0]}") from error
    if parser.lang not in (language, "xx") or not parser.has_pipe("parser"):
        raise InputError(
            f"--control.parser {name} is not a dependency parser for {language}. Give one that is, or none."
        )
    return parser


def _depth(document: Any) -> int:
    """Returns the number of edges from a root of the parse to its farthest word."""
    return max((sum(1 for _ in word.ancestors) for word in document), default=0)


def main() -> None:
    """Answers each line with a JSON list of numbers, or with a JSON string that says what is wrong."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not be taken for an answer.
    sys.modules["torch"] = None  # type: ignore[assignment]  # spaCy would import it for nothing.
    try:
        measurer = Measurer(*json.loads(sys.argv[1]))
        for line in sys.stdin.buffer:
            print(json.dumps(measurer(json.loads(line))), file=answers, flush=True)
    except InputError as error:
        print(json.dumps(str(error)), file=answers, flush=True)
