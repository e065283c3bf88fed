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
from lmkiln.data.preparing.shards import SHARD_BYTES, Sharder
from lmkiln.data.preparing.token_store import Store, Tokens, stored
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.factory import extended_tokenizer
from lmkiln.data.tokenizers.needs import TokenizerNeeds
from lmkiln.data.tokenizers.survey import survey
from lmkiln.util.errors import InputError
from lmkiln.util.files import staged

_PASSAGES = 8
_COUNTED_TOKENS = 2**21  # Enough to tell how common the tokens are.


class PreparedText(Prepared):
    """Holds a run's text for training and for validation."""

    valid: Tokens

    def __init__(
        self, preparation: Preparation, needs: TokenizerNeeds, special_tokens: Sequence[str], reopen: bool
    ) -> None:
        options = preparation.options
        reporter = preparation.reporter
        corpus, valid = preparation.find()
        _check_kinds(options, corpus, valid)
        surveyed = survey(corpus, valid, options.data.stream, reporter)
        self._options = options
        self.is_stream = options.data.stream
        self.basis = preparation.basis(
            [corpus],
            [valid] if valid else [],
            surveyed,
            needs,
            partial(extended_tokenizer, special=special_tokens, reporter=reporter),
            can_be_counted=self.can_be_counted,
        )
        # The id between documents. Token files are one continuous stream, and have none.
        self.separator = None if corpus.holds_tokens else self.tokenizer.end_id
        self.store: Store | None = None
        self.streams: list[TokenStream] = []

        hold_out = HoldOut() if valid else HoldOut.for_corpus(surveyed.size, SHARD_BYTES if self.is_stream else 0)
        sharder = Sharder(corpus, self.tokenizer, options.clean, hold_out, reopen)
        if self.is_stream:
            self._open_streams(sharder, preparation)
        else:
            self._open_store(sharder, preparation)
        digests = [self.store.digest] if self.store else []
        if valid:
            store = stored(replace(sharder, corpus=valid, clean=CleanOptions()), None, reporter)
            self.valid = store.kept()
            self.valid_ledger = store.ledger
            digests.append(store.digest)
        if len(self.valid) < 2:
            if self.valid_ledger:
                raise empty_validation(self.valid_ledger)
            preparation.validate_on_training_data()
            if self.store:
                self.valid = self.store.kept()
            elif first := self.streams[0].first_shard():
                self.valid = first.tokens
        preparation.conclude(self, digests)

    def _open_store(self, sharder: Sharder, preparation: Preparation) -> None:
        """Tokenizes the whole corpus into the cache, unless it is there already."""
        data = self._options.data
        store = stored(sharder, self.basis.surveyed.size, preparation.reporter)
        self.store = store
        if len(store.kept()) < 2:
            raise nothing_left(sharder.corpus.about, store.ledger)
        for source in range(len(data.weights or [])):
            if len(store.kept(source)) < 2:
                raise nothing_left(data.sources[source], store.ledger)
        self.valid = store.held_out()

    def _open_streams(self, sharder: Sharder, preparation: Preparation) -> None:
        """Opens a stream for each weighted source, or one for all, and takes the validation ids from their starts."""
        preparation.reporter.phase("starting the stream")
        weights = self._options.data.weights
        run = preparation.run
        corpora = [sharder.corpus.only(source) for source in range(len(weights))] if weights else [sharder.corpus]
        self.streams = [
            TokenStream(
                replace(sharder, corpus=corpus), run / f"stream-{number}.jsonl", record=not preparation.read_only
            )
            for number, corpus in enumerate(corpora)
        ]
        held_file = run / "held-out.bin"  # Kept, so that resuming doesn't go back to the first shard.
        is_kept = held_file.exists() and all(stream.entries for stream in self.streams)
        if is_kept and not is_held_out_by(self.streams, held_file.read_bytes()):
            preparation.reporter.notice(f"{held_file} was damaged, so it is being made again.")
            is_kept = False
        if not is_kept:
            firsts = [stream.first_shard() for stream in self.streams]
            for stream in self.streams:
                if stream.ledger.kept_tokens < 2:
                    raise nothing_left(sharder.corpus.about, stream.ledger)
            with staged(held_file) as staging:
                staging.write_bytes(b"".join(shard.held_out.tobytes() for shard in firsts if shard))
        self.valid = np.fromfile(held_file, self.tokenizer.dtype)

    @property
    def ledger(self) -> Ledger:
        total = Ledger()
        if self.store:
            total.add(self.store.ledger)
        for stream in self.streams:
            total.add(stream.ledger)
        return total

    @property
    def tokens(self) -> int:
        """The tokens in one epoch.

        For a stream that has not been read to its end it is an estimate, unless the budget is in epochs.
        """
        if self.is_stream and parse_duration(self._options.budget).unit == "epochs":
            self.basis.corpora[0].reporter.notice(
                "A budget in epochs needs the stream's length, so it is read through once first."
            )
            self.blocks(2).per_epoch()
        ledger = self.ledger
        if all(stream.complete for stream in self.streams):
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
        """Returns evenly spaced passages, with about this many tokens in all."""
        assert self.store
        tokens = self.store.kept()
        size = -(-total // _PASSAGES)
        starts = (index * len(tokens) // _PASSAGES for index in range(_PASSAGES))
        return (tokens[start : start + size] for start in starts)

    def token_counts(self, size: int) -> np.ndarray:
        """Returns how often each of `size` ids is in a sample of the text."""
        counts = np.zeros(size, np.int64)
        for ids in self.passages(min(self.tokens, _COUNTED_TOKENS)):
            counts += np.bincount(ids, minlength=size)
        return counts

    def blocks(self, length: int) -> Blocks:
        """Returns the blocks of `length` in the order of training."""
        data = self._options.data
        parts: list[Blocks] = []
        for source in range(len(data.weights or [1])):
            key = (self._options.seed, source) if data.shuffle else None
            if self.store:
                tokens = self.store.kept(source if data.weights else None)
                parts.append(TokenBlocks(tokens, length, self.separator, key))
            else:
                parts.append(StreamBlocks(self.streams[source], length, self.separator, key))
        return MixedBlocks(parts, data.weights) if data.weights else parts[0]


def _check_kinds(options: TrainOptions, corpus: Corpus, valid: Corpus | None) -> None:
    """Refuses what can't go with token files."""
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
