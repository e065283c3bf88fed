"""Puts a tokenizer in the cache: one trained on the text, plain bytes, or a published one."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from lmkiln.config.checks import SMALLEST_VOCABULARY
from lmkiln.data.cache import Manifest, cached
from lmkiln.data.survey import Survey
from lmkiln.data.tokenizer import SPLIT_PATTERN, WORD, TextTokenizer
from lmkiln.events import Reporter
from lmkiln.files import checksum, staged, write_json, write_text
from lmkiln.hub import explain_loading, locate

END_TOKEN = "<|endoftext|>"
_SAMPLE_CHARACTERS_PER_TOKEN = 2000
_MOST_DISTINCT_BYTES = 3_000_000  # The trainer's memory follows the distinct words, not the sample's size.
_TOKENIZER_FILES = ("*token*", "vocab*", "merges*", "*.model")


def new_tokenizer(survey: Survey, size: int, reporter: Reporter) -> TextTokenizer:
    def make(folder: Path) -> Manifest:
        reporter.phase("training the tokenizer", opaque=True)
        return _train(_bounded(survey.sample(size * _SAMPLE_CHARACTERS_PER_TOKEN)), size, folder)

    about = f"{size:,} tokens, from {survey.about}"
    return _tokenizer([survey.name, size], about, make, reporter)


def named_tokenizer(name: str, reporter: Reporter) -> TextTokenizer:
    if name == "bytes":
        return _tokenizer([name], name, lambda folder: _train([], SMALLEST_VOCABULARY, folder), reporter)
    place = locate(name, "tokenizer")
    key: Any = place
    if (path := Path(place)).exists():
        files = [path] if path.is_file() else [file for pattern in _TOKENIZER_FILES for file in path.glob(pattern)]
        key = sorted(checksum(file) for file in files if file.is_file())

    def make(folder: Path) -> Manifest:
        reporter.phase("loading the tokenizer", opaque=True)
        return _import(place, folder)

    return _tokenizer(["published", key], name, make, reporter)


def _tokenizer(key: list[Any], about: str, make: Callable[[Path], Manifest], reporter: Reporter) -> TextTokenizer:
    return TextTokenizer(cached("tokenizer", key, about, make, reporter)[0])


def _bounded(passages: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    room = _MOST_DISTINCT_BYTES
    for passage in passages:
        new = set(WORD.findall(passage)) - seen
        seen |= new
        room -= len("".join(new).encode())
        if room < 0:
            return
        yield passage


def _train(passages: Iterable[str], size: int, folder: Path) -> Manifest:
    """Byte-level BPE with no normalisation, so that any text survives a round trip."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(list(passages), trainer)
    write_text(folder / "tokenizer.json", tokenizer.to_str())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_TOKEN,
        "eos_token": END_TOKEN,
        "pad_token": END_TOKEN,
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", config)
    return {}


def _import(place: str, folder: Path) -> Manifest:
    import transformers

    tokenizer: Any
    with explain_loading(place, "tokenizer"):
        if Path(place).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=place)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        if not tokenizer.is_fast or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError("it has no vocabulary that the tokenizers library can read")
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or END_TOKEN})
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = sorted(path for path in Path(scratch).iterdir() if path.is_file())
        for file in files:
            with staged(folder / file.name) as staging:
                staging.write_bytes(file.read_bytes())
    return {}
