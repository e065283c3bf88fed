"""A run's text as one sequence of tokens: stored in the cache, or streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lmkiln.config.options import CleanOptions, TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.batching.blocks import Blocks, MixedBlocks, TokenBlocks
from lmkiln.data.batching.stream import StreamBlocks, TokenStream, is_held_out_by
from lmkiln.data.preparing.hold_out import HoldOut
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.preparation import Preparation, Prepared, empty_validation, nothing_left
from lmkiln.data.preparing.shards import SHARD_BYTES, Recipe
from lmkiln.data.preparing.token_store import Store, Tokens, stored
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.factory import extended_tokenizer
from lmkiln.data.tokenizers.needs import TokenizerNeeds
from lmkiln.data.tokenizers.survey import survey
from lmkiln.util.errors import InputError
from lmkiln.util.files import staged

_PASSAGES = 8


class PreparedText(Prepared):
    valid: Tokens

    def __init__(
        self, preparation: Preparation, needs: TokenizerNeeds, special_tokens: Sequence[str], reopen: bool
    ) -> None:
        options, reporter = preparation.options, preparation.reporter
        corpus, valid = preparation.find()
        _check_kinds(options, corpus, valid)
        surveyed = survey(corpus, valid, options.data.stream, reporter)
        self.basis = preparation.basis(
            [corpus],
            [valid] if valid else [],
            surveyed,
            needs,
            partial(extended_tokenizer, special=special_tokens, reporter=reporter),
        )
        self._options, self.is_stream = options, options.data.stream
        # The id between documents. Token files are one continuous stream, and have none.
        self.separator = None if corpus.holds_tokens else self.tokenizer.end_id
        self.store: Store | None = None
        self._streams: list[TokenStream] = []

        hold_out = HoldOut() if valid else HoldOut.for_corpus(surveyed.size, SHARD_BYTES if self.is_stream else 0)
        recipe = Recipe(corpus, self.tokenizer, options.clean, hold_out, reopen)
        if self.is_stream:
            self._open_streams(recipe, preparation)
        else:
            self._open_store(recipe, preparation)
        digests = [self.store.digest] if self.store else []
        if valid:
            store = stored(replace(recipe, corpus=valid, clean=CleanOptions()), None, reporter)
            self.valid, self.valid_ledger = store.kept(), store.ledger
            digests.append(store.digest)
        if len(self.valid) < 2:
            if self.valid_ledger:
                raise empty_validation(self.valid_ledger)
            preparation.validate_on_training_data()
            first = None if self.store else self._streams[0].first_shard()
            self.valid = self.store.kept() if self.store else first.tokens if first else self.valid
        preparation.conclude(self, digests)

    def _open_store(self, recipe: Recipe, preparation: Preparation) -> None:
        data = self._options.data
        store = self.store = stored(recipe, self.basis.surveyed.size, preparation.reporter)
        if len(store.kept()) < 2:
            raise nothing_left(recipe.corpus.about, store.ledger)
        for source in range(len(data.weights or [])):
            if len(store.kept(source)) < 2:
                raise nothing_left(data.sources[source], store.ledger)
        self.valid = store.held_out()

    def _open_streams(self, recipe: Recipe, preparation: Preparation) -> None:
        preparation.reporter.phase("starting the stream")
        weights, run = self._options.data.weights, preparation.run
        corpora = [recipe.corpus.only(source) for source in range(len(weights))] if weights else [recipe.corpus]
        self._streams = [
            TokenStream(
                replace(recipe, corpus=corpus), run / f"stream-{number}.jsonl", record=not preparation.read_only
            )
            for number, corpus in enumerate(corpora)
        ]
        held_file = run / "held-out.bin"  # Kept, so that resuming doesn't go back to the first shard.
        is_kept = held_file.exists() and all(stream.entries for stream in self._streams)
        if is_kept and not is_held_out_by(self._streams, held_file.read_bytes()):
            preparation.reporter.notice(f"{held_file} was damaged, so it is being made again.")
            is_kept = False
        if not is_kept:
            firsts = [stream.first_shard() for stream in self._streams]
            for stream in self._streams:
                if stream.ledger.kept_tokens < 2:
                    raise nothing_left(recipe.corpus.about, stream.ledger)
            with staged(held_file) as staging:
                staging.write_bytes(b"".join(shard.held_out.tobytes() for shard in firsts if shard))
        self.valid = np.fromfile(held_file, self.tokenizer.dtype)

    @property
    def ledger(self) -> Ledger:
        total = Ledger()
        for part in [self.store] if self.store else self._streams:
            total.add(part.ledger)
        return total

    @property
    def tokens(self) -> int:
        """For a stream that has not been read to its end, an estimate. A budget in epochs needs the true number."""
        if self.is_stream and parse_duration(self._options.budget).unit == "epochs":
            self.basis.corpora[0].reporter.notice(
                "A budget in epochs needs the stream's length, so it is read through once first."
            )
            self.blocks(2).per_epoch()
        ledger = self.ledger
        if all(stream.complete for stream in self._streams):
            return ledger.kept_tokens
        read = ledger.bytes.read or ledger.read
        return round(ledger.kept_tokens * max(1, self.basis.surveyed.size / read))

    @property
    def valid_tokens(self) -> int:
        return len(self.valid)

    @property
    def can_be_counted(self) -> bool:
        """Whether passages of it stand for what training will see."""
        return not (self.is_stream or self._options.data.weights)

    def passages(self, total: int) -> Iterator[np.ndarray]:
        """Evenly spaced ones, with about this many tokens in all."""
        assert self.store
        tokens, size = self.store.kept(), -(-total // _PASSAGES)
        starts = (index * len(tokens) // _PASSAGES for index in range(_PASSAGES))
        return (tokens[start : start + size] for start in starts)

    def blocks(self, length: int) -> Blocks:
        data = self._options.data
        parts: list[Blocks] = []
        for source in range(len(data.weights or [1])):
            key = (self._options.seed, source) if data.shuffle else None
            if self.store:
                tokens = self.store.kept(source if data.weights else None)
                parts.append(TokenBlocks(tokens, length, self.separator, key))
            else:
                parts.append(StreamBlocks(self._streams[source], length, self.separator, key))
        return MixedBlocks(parts, data.weights) if data.weights else parts[0]


def _check_kinds(options: TrainOptions, corpus: Corpus, valid: Corpus | None) -> None:
    if valid and valid.holds_tokens != corpus.holds_tokens:
        raise InputError("The training and validation data must both be text, or both be token files.")
    if not corpus.holds_tokens:
        return
    if not options.named_tokenizer:
        raise InputError(
            f"{corpus.files[0].name} holds token ids, not text, so no tokenizer can be trained on it.\n"
            "Name the one that wrote it: --tokenizer openai-community/gpt2, for example, or --base."
        )
    if options.clean.model_dump(exclude_defaults=True):
        raise InputError("Token files have no records to clean. Leave out the --clean options.")
