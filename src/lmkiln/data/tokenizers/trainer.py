"""Trains a tokenizer, and writes it as a folder that stock transformers loads."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmkiln.data.tokenizers.needs import TokenizerNeeds
from lmkiln.data.tokenizers.tokenizer import SPLIT_PATTERN, WORD
from lmkiln.util.files import write_json, write_text

END_TOKEN = "<|endoftext|>"
PAD_TOKEN = "<pad>"
MASK_TOKEN = "<mask>"
UNKNOWN_TOKEN = "<unk>"
_MOST_DISTINCT_BYTES = 3_000_000  # The trainer's memory follows the distinct words, not the sample's size.
_LONG_WORD = re.compile(r"\S{64,}")
# Estimates of how much text without spaces a Unigram vocabulary needs. They bound the trainer's time.
_LONG_WORD_BYTES_PER_TOKEN = 64
_LEAST_LONG_WORD_BYTES = 200_000


def train_tokenizer(
    passages: Iterable[str], size: int, needs: TokenizerNeeds, kind: str, lowercase: bool, folder: Path
) -> None:
    """Trains a "bpe", "unigram" or "wordpiece" tokenizer of at most `size` tokens, and writes it into the folder."""
    special = {"bos_token": END_TOKEN, "eos_token": END_TOKEN, "pad_token": END_TOKEN}
    if needs.pads:
        special |= {"pad_token": PAD_TOKEN, "mask_token": MASK_TOKEN}
    if kind == "wordpiece":
        special["unk_token"] = UNKNOWN_TOKEN
    spellings = list(dict.fromkeys(special.values()))
    texts = [text.lower() if lowercase else text for text in _bounded(passages)]
    train = {"bpe": _bpe, "unigram": _unigram, "wordpiece": _wordpiece}[kind]
    tokenizer = train(texts, size, spellings)
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    # A word's token holds the space before it, so the mask that stands for one must take that space too.
    tokenizer.add_special_tokens([AddedToken(each, special=True, lstrip=each == MASK_TOKEN) for each in spellings])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END_TOKEN}" if needs.has_frames else "$A",
        pair=f"$A {END_TOKEN} $B",
        special_tokens=[(END_TOKEN, tokenizer.token_to_id(END_TOKEN))],
    )
    write_text(folder / "tokenizer.json", tokenizer.to_str())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **special,
        "split_special_tokens": not needs.masks,  # The stock fill-mask pipeline finds its mask by spelling.
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", config)


def _bounded(passages: Iterable[str]) -> Iterator[str]:
    """Yields passages until their distinct words would take the trainer too much memory."""
    seen: set[str] = set()
    room = _MOST_DISTINCT_BYTES
    for passage in passages:
        new = set(WORD.findall(passage)) - seen
        seen |= new
        room -= len("".join(new).encode())
        if room < 0:
            return
        yield passage


def _with_few_long_words(texts: list[str], size: int) -> list[str]:
    """Leaves out the long words that follow the first few, which are enough for a vocabulary of this size.

    The Unigram trainer's time follows the distinct words' bytes, and in text without spaces no word ever repeats.
    """
    room = max(_LEAST_LONG_WORD_BYTES, _LONG_WORD_BYTES_PER_TOKEN * size)

    @cache
    def what_fits(word: str) -> str:
        nonlocal room
        kept = word.encode()[:room]
        room -= len(kept)
        return kept.decode(errors="ignore")

    return [_LONG_WORD.sub(lambda match: what_fits(match[0]), text) for text in texts]


def _byte_level(model: models.Model) -> Tokenizer:
    """Returns a tokenizer with no normalisation and every byte a token, so that any text survives a round trip."""
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _bpe(texts: list[str], size: int, special: list[str]) -> Tokenizer:
    tokenizer = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _unigram(texts: list[str], size: int, special: list[str]) -> Tokenizer:
    tokenizer = _byte_level(models.Unigram())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.UnigramTrainer(
        vocab_size=max(size - len(special), len(alphabet) + 1), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_with_few_long_words(texts, size), trainer)
    # The trainer's last digits, and its scores for bytes that it never saw, differ from run to run.
    learnt = json.loads(tokenizer.to_str())["model"]["vocab"]
    floor = round(min(score for _, score in learnt) + 0.5)
    pieces = sorted(((piece, max(round(score, 1), floor)) for piece, score in learnt), key=lambda each: each[0])
    return _byte_level(models.Unigram(pieces, None, False))


def _wordpiece(texts: list[str], size: int, special: list[str]) -> Tokenizer:
    """Trains a tokenizer like BERT's: white space is not kept, and a word with an unseen character is unknown."""

    def with_model(model: models.Model) -> Tokenizer:
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    # The trainer numbers these in a random order, which would then break ties between merges.
    continuations = ["##" + each for each in sorted(set().union(*map(set, texts))) if each.isalnum()]
    trained = with_model(models.WordPiece(unk_token=UNKNOWN_TOKEN))
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, min_frequency=2, special_tokens=special + continuations, show_progress=False
    )
    trained.train_from_iterator(texts, trainer)
    return with_model(models.WordPiece(trained.get_vocab(), unk_token=UNKNOWN_TOKEN))
