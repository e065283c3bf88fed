"""A tokenizer as the data layer uses it: a folder that transformers can load, and fast encoding."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models

from lmkiln.data.cache.manifest import BOOKKEEPING
from lmkiln.data.tokenizers.long_texts import enough_of
from lmkiln.data.tokenizers.word_table import WordTable
from lmkiln.util.files import checksum, name_for, read_json
from lmkiln.util.machine import thread_count

# Qwen 3.5's split, which llama.cpp also knows. It keeps combining marks, as in Hindi, with their letters.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# No match of SPLIT_PATTERN crosses the edge of one of these words. Python alone counts \x1c-\x1f as space.
WORD = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]++(?:[^\S\x1c-\x1f]*[\r\n])?|\s+")
MARIAN_FILES = ("source-tokenizer.json", "target-tokenizer.json")  # It splits the two sides differently.
_FEWEST_CHARACTERS_FOR_WORDS = 2000  # For less text, the table of words takes longer than the library.
_MOST_THREADS_FOR_WORDS = 32  # An estimate of where the library's own threads overtake the table's one.


@dataclass(frozen=True)
class Template:
    """The special tokens that a tokenizer puts around one text, or around and between two."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    first_type_middle: int  # How many of the middle tokens have the first text's token type.
    second_type: int

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def limits(self, first: int | np.ndarray, second: int | np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the most tokens to keep of two texts of these lengths, in a row of `length`.

        The longer text is cut first. The lengths may be arrays, with an entry for each row.
        """
        room = max(1, length - self.size)
        most_first = np.maximum(room - second, (room + (first > second)) // 2)
        return most_first, room - np.minimum(first, most_first)

    def fill(self, first: list[int], second: list[int], length: int) -> tuple[list[int], list[int]]:
        """Returns the ids and token types of a row of at most `length` tokens."""
        most_first, most_second = self.limits(len(first), len(second), length)
        first = first[:most_first]
        ids = [*self.opening, *first, *self.middle, *second[:most_second], *self.closing]
        in_first = len(self.opening) + len(first) + self.first_type_middle
        return ids, [0] * in_first + [self.second_type] * (len(ids) - in_first)


class TextTokenizer:
    """Encodes and decodes with the tokenizer in a folder, without importing transformers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        is_marian = (folder / MARIAN_FILES[0]).exists()
        files = [folder / name for name in MARIAN_FILES] if is_marian else [folder / "tokenizer.json"]
        backends = [loaded_backend(file) for file in files]
        self._backend = backends[0]
        self._target_backend = backends[-1]
        config = read_json(folder / "tokenizer_config.json")

        def special(role: str) -> int | None:
            token = config.get(f"{role}_token")
            token = token["content"] if isinstance(token, dict) else token
            return self._backend.token_to_id(token) if token else None

        end = special("eos")
        start = special("bos")
        unknown = special("unk")
        if start is None:
            start = special("cls")
        if unknown is None and (spelling := getattr(self._backend.model, "unk_token", None)):
            unknown = self._backend.token_to_id(spelling)
        assert end is not None
        self.end_id: int = end
        self.start_id: int = end if start is None else start
        self.unknown_id = None if unknown in (start, end) else unknown
        self.mask_id = special("mask")
        pad = special("pad")
        self.pad_id: int = end if pad is None else pad
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.dtype = np.dtype("<u2" if self.size <= 2**16 else "<u4")
        self.name = name_for(*map(checksum, files), end, self.start_id)
        self._by_word = _splits_as_ours(self._backend) and thread_count() <= _MOST_THREADS_FOR_WORDS

    @property
    def is_byte_level(self) -> bool:
        """Whether it splits the bytes of the text as they are, and so loses none."""
        return self._backend.normalizer is None and isinstance(self._backend.decoder, decoders.ByteLevel)

    def copy_to(self, folder: Path) -> None:
        """Copies the tokenizer's files into a folder, without the cache's own."""
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.folder.glob("[!.]*"):
            if file.name not in BOOKKEEPING:
                shutil.copyfile(file, folder / file.name)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def token_id(self, spelling: str) -> int:
        if (number := self._backend.token_to_id(spelling)) is None:
            raise KeyError(f"The tokenizer has no token {spelling!r}.")
        return int(number)

    def spelling(self, token: int) -> str:
        return str(self._backend.id_to_token(token) or "")

    @cached_property
    def special_ids(self) -> list[int]:
        added = self._backend.get_added_tokens_decoder()
        named = {self.start_id, self.end_id, self.pad_id}
        named |= {number for number in (self.mask_id, self.unknown_id) if number is not None}
        return sorted({number for number, token in added.items() if token.special} | named)

    @cached_property
    def single(self) -> Template:
        """The special tokens around one text."""
        return self._template(None)

    @cached_property
    def pair(self) -> Template:
        """The special tokens around and between two texts."""
        return self._template("b")

    def _template(self, second: str | None) -> Template:
        """Finds a template by encoding a sample text or pair."""
        encoding = self._backend.encode("a", second)
        ids = encoding.ids
        types = encoding.type_ids
        own = [index for index, special in enumerate(encoding.special_tokens_mask) if not special]
        if not own:
            return Template([], [], [], 0, 0)
        middle = [index for index in range(own[0], own[-1]) if index not in own]
        first_type = sum(not types[index] for index in middle)
        return Template(ids[: own[0]], [ids[index] for index in middle], ids[own[-1] + 1 :], first_type, types[-1])

    def ids(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """Returns each text's ids, with no special tokens added. `target` chooses a Marian model's second tokenizer."""
        return [np.frombuffer(packed, self.dtype).tolist() for packed in self.encode(texts, target)]

    def first_ids(self, texts: Sequence[str], count: int, target: bool = False) -> list[list[int]]:
        """Returns each text's first `count` ids, without tokenizing all of a long text."""
        starts = [enough_of(text, count, lambda part: self.ids([part], target)[0]) for text in texts]
        return [ids[:count] for ids in self.ids(starts, target)]

    def end_of(self, text: str, count: int) -> str:
        """Returns as much of the text's end as its last `count` ids need."""
        return enough_of(text, count, lambda part: self.ids([part])[0], from_end=True)

    def encode(self, texts: Sequence[str], target: bool = False) -> list[bytes]:
        """Returns each text's ids, packed as `dtype`, with no special tokens added."""
        if self._by_word and sum(map(len, texts)) >= _FEWEST_CHARACTERS_FOR_WORDS:
            return self._word_table.encode(texts)
        return self._encode_whole(texts, target)

    @cached_property
    def _word_table(self) -> WordTable:
        return WordTable(self._encode_whole, self.dtype)

    def _encode_whole(self, texts: Sequence[str], target: bool = False) -> list[bytes]:
        """Encodes with the library alone, without the table of words."""
        backend = self._target_backend if target else self._backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, self.dtype).tobytes() for encoding in encodings]

    def prompt_ids(self, text: str) -> list[int]:
        """Returns a prompt's ids, with a start token only if the tokenizer asks for one, or there is nothing else."""
        plain = self._backend.encode(text, add_special_tokens=False).ids
        marked = self._backend.encode(text, add_special_tokens=True).ids
        if not plain or (marked[0] == self.start_id and plain[0] != self.start_id):
            return [self.start_id, *plain]
        return list(plain)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=not keep_special))


def loaded_backend(file: Path) -> Tokenizer:
    """Loads a tokenizer.json, set up never to pad, truncate or find a special token in text."""
    backend = Tokenizer.from_file(str(file))
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True  # A special token's spelling in the text stays text.
    # A Unigram model would still find that spelling among its own pieces.
    if isinstance(backend.model, models.Unigram):
        content = json.loads(backend.to_str())
        special = {token["content"] for token in content["added_tokens"] if token["special"]}
        pieces = content["model"]["vocab"]
        lowest = min(score for _, score in pieces)
        content["model"]["vocab"] = [[x, 100 * lowest if x in special else score] for x, score in pieces]
        backend.model = Tokenizer.from_str(json.dumps(content)).model
    return backend


def _splits_as_ours(backend: Tokenizer) -> bool:
    """Tells whether the tokenizer splits by SPLIT_PATTERN alone, so that words can be encoded one at a time."""
    if backend.normalizer or not backend.pre_tokenizer:
        return False
    steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", [])
    return (
        [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": SPLIT_PATTERN}
        and not steps[1]["add_prefix_space"]
        and all(token.special for token in backend.get_added_tokens_decoder().values())
    )
