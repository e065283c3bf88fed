"""Gives a tokenizer a separator for pairs of texts. Many decoders' tokenizers run the two together."""

from pathlib import Path

from tokenizers import Tokenizer, processors

from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import BOOKKEEPING, Manifest
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.events import Reporter
from lmkiln.util.files import staged


def pair_tokenizer(tokenizer: TextTokenizer, reporter: Reporter) -> TextTokenizer:
    """Returns the tokenizer with its end token between the texts of a pair, which transformers then puts there too."""

    def make(folder: Path) -> Manifest:
        for file in tokenizer.folder.glob("[!.]*"):
            if file.name not in BOOKKEEPING:
                with staged(folder / file.name) as staging:
                    staging.write_bytes(_separating(tokenizer) if file.name == "tokenizer.json" else file.read_bytes())
        return {}

    about = f"{tokenizer.size:,} tokens, with a separator for pairs"
    folder, _ = cached("tokenizer", ["pairs", tokenizer.folder.name], about, make, reporter)
    return TextTokenizer(folder)


def _separating(tokenizer: TextTokenizer) -> bytes:
    """Returns a tokenizer.json whose template for one text is unchanged."""
    single = tokenizer.single
    opening = list(map(tokenizer.spelling, single.opening))
    closing = list(map(tokenizer.spelling, single.closing))
    used = sorted({*single.opening, tokenizer.end_id, *single.closing})
    backend = Tokenizer.from_file(str(tokenizer.folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", tokenizer.spelling(tokenizer.end_id), "$B", *closing],
        special_tokens=[(tokenizer.spelling(token), token) for token in used],
    )
    return str(backend.to_str()).encode()
