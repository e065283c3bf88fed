"""Making files from text, runs and models."""

from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Sources, locations
from lmkiln.config.commands import MineOptions
from lmkiln.config.loading import build
from lmkiln.config.options import ReadOptions
from lmkiln.data.corpus import Corpus
from lmkiln.display import display
from lmkiln.errors import InputError, require_extra
from lmkiln.events import Reporter


def mine(*sources: Sources, **options: Any) -> dict[str, Any]:
    """Find paraphrase pairs in plain text, and write them to `out` for `train simplify`."""
    settings = build(MineOptions, options)
    for module in ("faiss", "rapidfuzz", "sentence_transformers", "sentencex"):
        require_extra(module, "mine", "lmkiln mine")
    if settings.min_length > settings.max_length:
        raise InputError(f"--min-length {settings.min_length} is above --max-length {settings.max_length}.")
    with display() as sink:
        reporter = Reporter(sink)
        corpus = Corpus.find(locations(sources, required=True), settings.data, reporter)
        if corpus.holds_tokens:
            raise InputError(f"{corpus.about} holds token ids. Mining needs text.")
        if Path(settings.out).is_dir() or Path(settings.out).resolve() in [file.location for file in corpus.files]:
            raise InputError(f"--out {settings.out} is a folder or a part of the data. Name a new file of pairs.")
        excluded = Corpus.find(settings.exclude, ReadOptions(), reporter) if settings.exclude else None
        from lmkiln.mining import pairs

        return pairs.mine(corpus, excluded, settings)
