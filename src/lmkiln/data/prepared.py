"""From a run's options to its tokenizer, its training blocks and its validation tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.config.options import CleanOptions, TrainOptions
from lmkiln.config.units import format_count
from lmkiln.data.corpus import Corpus
from lmkiln.data.holding_out import HoldOut
from lmkiln.data.identity import DataIdentity
from lmkiln.data.ledger import Ledger
from lmkiln.data.rows import Blocks, MixedBlocks, TokenBlocks, Tokens
from lmkiln.data.sharding import SHARD_BYTES, Recipe
from lmkiln.data.store import Store, stored
from lmkiln.data.stream import StreamBlocks, TokenStream
from lmkiln.data.survey import Survey, survey
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.tokenizer_making import named_tokenizer, new_tokenizer
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.files import staged

_COPY_OVERLAP, _NOTABLE_OVERLAP = 0.99, 0.005

VocabularyRule = Callable[[int], tuple[int, str]]  # From the characters of text to a size and its reason.


@dataclass
class Prepared:
    options: TrainOptions
    corpus: Corpus
    surveyed: Survey
    tokenizer: TextTokenizer
    vocabulary_reason: str
    identity: DataIdentity
    store: Store | None = None
    valid_store: Store | None = None
    streams: list[TokenStream] = field(default_factory=list)
    valid: Tokens = field(default_factory=lambda: np.empty(0))

    @property
    def separator(self) -> int | None:
        """The id between documents. Token files are one continuous stream, and have none."""
        return None if self.corpus.holds_tokens else self.tokenizer.end_id

    @property
    def ledger(self) -> Ledger:
        total = Ledger()
        for part in [self.store] if self.store else self.streams:
            total.add(part.ledger)
        return total

    @property
    def tokens(self) -> int:
        """In one epoch. For a stream that has not been read to its end, an estimate."""
        ledger = self.ledger
        if all(stream.complete for stream in self.streams):
            return ledger.kept_tokens
        read = ledger.bytes.read or ledger.read
        return round(ledger.kept_tokens * max(1, self.surveyed.size / read))

    def blocks(self, length: int) -> Blocks:
        data = self.options.data
        parts: list[Blocks] = []
        for source in range(len(data.weights or [1])):
            key = (self.options.seed, source) if data.shuffle else None
            if self.store:
                tokens = self.store.kept(source if data.weights else None)
                parts.append(TokenBlocks(tokens, length, self.separator, key))
            else:
                parts.append(StreamBlocks(self.streams[source], length, self.separator, key))
        return MixedBlocks(parts, data.weights) if data.weights else parts[0]

    def account(self) -> dict[str, Any]:
        return {
            **self.ledger.model_dump(),
            "files": {"read": len(self.corpus.files), "skipped": self.corpus.skipped},
            "valid": self.valid_store.ledger.model_dump() if self.valid_store else None,
            "valid_overlap": round(self.surveyed.overlap, 6),
        }

    def describe(self) -> str:
        skipped = ", ".join(f"{count} {why.replace('_', ' ')}" for why, count in self.corpus.skipped.items())
        return (
            f"Data{' so far' if self.streams else ''}: {self.ledger.describe()}\n"
            f"  files: {len(self.corpus.files):,}{f' (skipped: {skipped})' if skipped else ''}; "
            f"tokens: {format_count(self.ledger.kept_tokens)} to train on, "
            f"{format_count(len(self.valid))} for validation"
        )


def prepare_data(
    options: TrainOptions,
    vocabulary: VocabularyRule,
    run: Path,
    known: DataIdentity | None,
    reporter: Reporter,
    *,
    read_only: bool = False,
) -> Prepared:
    """`known` is what an earlier start of this run saw. The run then also has its own copy of the tokenizer."""
    reporter.phase("finding the data", opaque=True)
    data = options.data
    corpus = Corpus.find(data.sources, data, reporter, download=not data.stream)
    valid_reading = data.model_copy(update={"limit": None, "split": "validation"})
    valid = Corpus.find(options.valid, valid_reading, reporter) if options.valid else None
    corpora = [corpus, valid] if valid else [corpus]
    _check_kinds(options, corpus, valid)
    if known:
        known.check_files(corpora, data.stream)

    surveyed = survey(corpus, valid, data.stream, reporter)
    _check_overlap(surveyed.overlap, reporter)
    if known:
        tokenizer, reason = TextTokenizer(run / "tokenizer"), ""
    else:
        tokenizer, reason = _make_tokenizer(options, surveyed, vocabulary, reporter)
        with staged(run / "tokenizer") as staging:
            tokenizer.copy_to(staging)

    prepared = Prepared(options, corpus, surveyed, tokenizer, reason, known or DataIdentity.of(corpora))
    hold_out = HoldOut() if valid else HoldOut.for_corpus(surveyed.size, SHARD_BYTES if data.stream else 0)
    recipe = Recipe(corpus, tokenizer, options.clean, hold_out)
    if data.stream:
        _open_streams(prepared, recipe, run, reporter, read_only)
    else:
        prepared.store = stored(recipe, surveyed.size, reporter)
        _check_something_is_left(prepared, prepared.store)
        prepared.valid = prepared.store.held_out()
    if valid:
        prepared.valid_store = stored(Recipe(valid, tokenizer, CleanOptions(), HoldOut()), None, reporter)
        prepared.valid = prepared.valid_store.kept()
    _ensure_validation(prepared, reporter)
    _report_unknown_tokens(prepared.ledger, reporter)

    digests = [store.digest for store in (prepared.store, prepared.valid_store) if store]
    if known:
        known.check_prepared(digests)
    prepared.identity.prepared = digests
    return prepared


def _check_kinds(options: TrainOptions, corpus: Corpus, valid: Corpus | None) -> None:
    if valid and valid.holds_tokens != corpus.holds_tokens:
        raise InputError("The training and validation data must both be text, or both be token files.")
    if not corpus.holds_tokens:
        return
    if not (options.tokenizer or options.base):
        raise InputError(
            f"{corpus.files[0].name} holds token ids, not text, so no tokenizer can be trained on it.\n"
            "Name the one that wrote it: --tokenizer openai-community/gpt2, for example, or --base."
        )
    if options.clean.model_dump(exclude_defaults=True):
        raise InputError("Token files have no records to clean. Leave out the --clean options.")


def _check_overlap(share: float, reporter: Reporter) -> None:
    if share >= _COPY_OVERLAP:
        raise InputError(
            f"The validation data is a copy of training data: {share:.0%} of it overlaps, so its loss would "
            "mean nothing.\nGive other --valid data, or leave it out and a share will be held out."
        )
    if share >= _NOTABLE_OVERLAP:
        reporter.notice(
            f"Overlap: {share:.1%} of the validation data is also in the training data, "
            "so validation loss will look better than it is."
        )


def _make_tokenizer(
    options: TrainOptions, surveyed: Survey, vocabulary: VocabularyRule, reporter: Reporter
) -> tuple[TextTokenizer, str]:
    if name := options.tokenizer or options.base:
        tokenizer = named_tokenizer(name, reporter)
        base = named_tokenizer(options.base, reporter) if options.base and options.tokenizer else None
        if base and not base.vocabulary().items() <= tokenizer.vocabulary().items():
            raise InputError(
                f"--tokenizer {name} ({tokenizer.size} tokens) gives other ids than the tokenizer that "
                f"--base {options.base} was trained with ({base.size} tokens).\nLeave out --tokenizer."
            )
        return tokenizer, f"from {'--tokenizer' if options.tokenizer else '--base'}"
    size, reason = (options.vocab_size, "given") if options.vocab_size else vocabulary(surveyed.size)
    tokenizer = new_tokenizer(surveyed, size, reporter)
    if tokenizer.size < size:
        reason = f"all that this text supports, of the {size:,} wanted"
    return tokenizer, reason


def _open_streams(prepared: Prepared, recipe: Recipe, run: Path, reporter: Reporter, read_only: bool) -> None:
    reporter.phase("starting the stream")
    weights = prepared.options.data.weights
    corpora = [recipe.corpus.only(source) for source in range(len(weights))] if weights else [recipe.corpus]
    prepared.streams = [
        TokenStream(replace(recipe, corpus=corpus), run / f"stream-{number}.jsonl", record=not read_only)
        for number, corpus in enumerate(corpora)
    ]
    held_file = run / "held-out.bin"  # Kept, so that resuming doesn't go back to the first shard.
    if not held_file.exists() or not all(stream.entries for stream in prepared.streams):
        firsts = [stream.first_shard() for stream in prepared.streams]
        for stream in prepared.streams:
            if stream.ledger.kept_tokens < 2:
                raise _nothing_left(prepared.corpus.about, stream.ledger)
        with staged(held_file) as staging:
            staging.write_bytes(b"".join(shard.held_out.tobytes() for shard in firsts if shard))
    prepared.valid = np.fromfile(held_file, prepared.tokenizer.dtype)


def _check_something_is_left(prepared: Prepared, store: Store) -> None:
    data = prepared.options.data
    if len(store.kept()) < 2:
        raise _nothing_left(prepared.corpus.about, store.ledger)
    for source in range(len(data.weights or [])):
        if len(store.kept(source)) < 2:
            raise _nothing_left(data.sources[source], store.ledger)


def _nothing_left(where: str, ledger: Ledger) -> InputError:
    return InputError(
        f"Nothing is left to train on in {where}: {ledger.describe()}.\n"
        "Check what is read with `lmkiln records`, and loosen any --clean or --data.limit option."
    )


def _ensure_validation(prepared: Prepared, reporter: Reporter) -> None:
    if len(prepared.valid) >= 2:
        return
    if prepared.valid_store:
        raise InputError(f"The --valid data is empty: {prepared.valid_store.ledger.describe()}.")
    reporter.notice("There is too little text to hold any out, so validation uses the training text itself.")
    first = None if prepared.store else prepared.streams[0].first_shard()
    prepared.valid = prepared.store.kept() if prepared.store else first.tokens if first else prepared.valid


def _report_unknown_tokens(ledger: Ledger, reporter: Reporter) -> None:
    if ledger.unknown_tokens:
        reporter.notice(
            f"{ledger.unknown_tokens / ledger.kept_tokens:.2%} of the tokens ({ledger.unknown_tokens:,}) are the "
            "tokenizer's unknown token: it can't spell all of this text. A new tokenizer loses nothing."
        )
