"""Adds to a tokenizer: special tokens, and pieces for text that it spells badly. Existing ids never change."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from lmkiln.data.tokenizers.tokenizer import MARIAN_FILES
from lmkiln.data.tokenizers.trainer import MASK_TOKEN
from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json, write_json, write_text

_FIRST_STAND_IN = 0x10000  # From here on, no character is a surrogate or white space.
_MOST_WORDS = 200_000  # It bounds the trainer's time and memory.
_NEVER = -1e4  # A score that keeps a special token's spelling in text from being taken for it.


def add_special_tokens(folder: Path, spellings: Sequence[str]) -> None:
    """Adds special tokens to the tokenizer in this folder, in every file that lists them."""
    if not spellings:
        return
    config = read_json(folder / "tokenizer_config.json")
    for name in ("tokenizer.json", *MARIAN_FILES):
        if (folder / name).exists():
            tokenizer = Tokenizer.from_file(str(folder / name))
            tokenizer.add_special_tokens(
                [AddedToken(each, special=True, lstrip=each == MASK_TOKEN) for each in spellings]
            )
            write_text(folder / name, tokenizer.to_str())
    ids = {each: tokenizer.token_to_id(each) for each in spellings}
    if (folder / MARIAN_FILES[0]).exists():  # What the stock Marian tokenizer reads.
        write_json(folder / "vocab.json", read_json(folder / "vocab.json") | ids)
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] |= {str(ids[each]): {"content": each, "special": True} for each in spellings}
    if MASK_TOKEN in ids:
        config["mask_token"] = MASK_TOKEN
    write_json(folder / "tokenizer_config.json", config)


def add_pieces(folder: Path, texts: Sequence[str], count: int) -> None:
    """Adds `count` pieces: first the characters that it lacks, then the most frequent joins, as BPE would go on."""
    file = folder / "tokenizer.json"
    content = read_json(file) if file.exists() else {"model": {"type": "Marian"}}
    if content["model"]["type"] not in ("BPE", "Unigram"):
        raise InputError(f"--add-vocab can't extend a {content['model']['type']} tokenizer. Leave it out.")
    words = _words(Tokenizer.from_file(str(file)), texts)
    vocabulary = _Vocabulary(content)
    characters = Counter[str]()
    for word, times in words.items():
        characters.update(dict.fromkeys(word, times))
    new = [character for character, _ in characters.most_common() if character not in vocabulary.ids][:count]
    for character in new:
        vocabulary.add(character)
    for first, second in _joins(Tokenizer.from_str(json.dumps(content)), words, count - len(new)):
        vocabulary.join(first, second)
    write_text(file, Tokenizer.from_str(json.dumps(content)).to_str())


def _words(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, int]:
    """Counts the commonest words, as the tokenizer normalises and splits them."""
    words = Counter[str]()
    for text in texts:
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        words.update(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    return dict(words.most_common(_MOST_WORDS))


def _joins(tokenizer: Tokenizer, words: dict[str, int], count: int) -> list[tuple[str, str]]:
    """Returns the `count` best merges of the tokenizer's pieces.

    Each existing piece stands in as one character, so that the library's own trainer can find them.
    """
    spelt = {
        "".join(chr(_FIRST_STAND_IN + token.id) for token in tokenizer.model.tokenize(word)): times
        for word, times in words.items()
    }
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = len(set().union(*map(set, spelt))) + count
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    learner.train_from_iterator(((word + " ") * times for word, times in spelt.items()), trainer)

    def piece(stand_ins: str) -> str:
        return "".join(str(tokenizer.id_to_token(ord(each) - _FIRST_STAND_IN)) for each in stand_ins)

    return [(piece(first), piece(second)) for first, second in json.loads(learner.to_str())["model"]["merges"]]


class _Vocabulary:
    """Edits a tokenizer.json's model in place.

    Its added tokens are moved in, so that new pieces can come after them.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self._model = content["model"]
        pieces = self._model["vocab"]
        # A Unigram model lists its pieces with scores. A BPE model maps them to ids.
        self._scores: dict[str, float] | None = dict(pieces) if isinstance(pieces, list) else None
        self._lowest = min((self._scores or {}).values(), default=0.0)
        self.ids: dict[str, int] = pieces if self._scores is None else {x: n for n, (x, _) in enumerate(pieces)}
        for token in sorted(content["added_tokens"], key=lambda token: token["id"]):
            self.add(token["content"], _NEVER)

    def add(self, piece: str, score: float | None = None) -> None:
        if piece in self.ids:
            return
        self.ids[piece] = len(self._model["vocab"])
        if self._scores is not None:
            self._scores[piece] = self._lowest if score is None else score
            self._model["vocab"].append([piece, self._scores[piece]])

    def join(self, first: str, second: str) -> None:
        """Adds the piece that these two make together."""
        if self._scores is None:
            self._model["merges"].append([first, second])
        # As likely as its rarer part, and so likelier than the two together.
        self.add(first + second, min(self._scores[first], self._scores[second]) if self._scores else None)
