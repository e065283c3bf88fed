"""What preparing any kind of data has in common: finding it, the tokenizer, and what a run remembers of both."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.units import format_count
from lmkiln.data.preparing.identity import DataIdentity
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.types import FirstReading
from lmkiln.data.tokenizers.factory import named_tokenizer, new_tokenizer
from lmkiln.data.tokenizers.lost_text import name_end_markers, name_lost_text
from lmkiln.data.tokenizers.needs import TokenizerNeeds
from lmkiln.data.tokenizers.survey import Survey
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import DamagedFile, published
from lmkiln.util.files.contents import sampled_checksum
from lmkiln.util.files.provenance import record_of

# Shares of the validation data that are also in the training data.
_COPY_OVERLAP = 0.99  # It is refused.
_NOTABLE_OVERLAP = 0.005  # It gets a notice.

# From the characters of text, and whether a new model could start from counts of it, to a size and its reason.
VocabularyRule = Callable[[int, bool], tuple[int, str]]


@dataclass
class Basis:
    """Holds what is decided before anything is tokenized."""

    corpora: Sequence[Corpus]  # The training data's.
    surveyed: Survey
    tokenizer: TextTokenizer
    vocabulary_reason: str
    identity: DataIdentity


@dataclass(frozen=True)
class Preparation:
    """Holds a run's options and folder, and takes the steps that preparing any kind of data shares."""

    options: TrainOptions
    vocabulary: VocabularyRule
    run: Path
    known: DataIdentity | None  # What an earlier start saw. The run then also has its own copy of the tokenizer.
    reporter: Reporter
    read_only: bool = False
    on_found: Callable[[Corpus], None] = lambda corpus: None  # It may refuse the data before that is read.

    @property
    def first_reading(self) -> FirstReading | None:
        return FirstReading(self.known.files, self.known.containers, self.known.version) if self.known else None

    def readings(self, data: DataOptions | None = None) -> tuple[DataOptions, DataOptions]:
        """Returns the options to read the training data with, and those for the validation data."""
        data = data or self.options.data
        return data, data.model_copy(update={"limit": None, "split": "validation"})

    def find(self, reading: DataOptions | None = None) -> tuple[Corpus, Corpus | None]:
        """Returns the training data, and any validation data."""
        self.reporter.phase("finding the data", opaque=True)
        data, valid_reading = self.readings(reading)
        names = self.options.valid
        corpus = Corpus.find(data.sources, data, self.reporter, download=not data.stream, known=self.first_reading)
        valid = Corpus.find(names, valid_reading, self.reporter, known=self.first_reading) if names else None
        corpora = [corpus, valid] if valid else [corpus]
        self.check(corpora)
        for each in corpora:
            self.on_found(each)
        return corpus, valid

    def check(self, corpora: list[Corpus]) -> None:
        """Raises if the run is being resumed on other files than it started with."""
        if self.known:
            self.known.check_files(corpora, self.options.data.stream)

    def basis(
        self,
        corpora: Sequence[Corpus],
        valid: Sequence[Corpus],
        surveyed: Survey,
        needs: TokenizerNeeds,
        extend: Callable[[TextTokenizer], TextTokenizer] = lambda tokenizer: tokenizer,
        languages: int = 1,
        can_be_counted: bool = False,
    ) -> Basis:
        """Makes the tokenizer and saves it in the run. A resumed run loads that copy instead."""
        _check_overlap(surveyed.overlap, self.reporter)
        if self.known:
            return Basis(corpora, surveyed, self._saved_tokenizer(), "", self.known)
        tokenizer, reason = self._make_tokenizer(surveyed, needs, languages, can_be_counted)
        tokenizer = extend(tokenizer)
        name_lost_text(tokenizer, surveyed, self.reporter)
        name_end_markers(tokenizer, surveyed, self.reporter)
        with published(self.run / "tokenizer", self.reporter.notice) as staging:
            tokenizer.copy_to(staging)
        return Basis(corpora, surveyed, tokenizer, reason, DataIdentity.of([*corpora, *valid]))

    def _saved_tokenizer(self) -> TextTokenizer:
        """Loads the run's own copy of its tokenizer, after checking its files."""
        folder = self.run / "tokenizer"
        advice = f"Restore it. If the run has saved a model, {self.run / 'model'} holds a copy."
        for name, saved in (record_of(folder) or {}).items():
            if sampled_checksum(folder / name) != saved:
                raise DamagedFile(folder / name, "it fails its checksum", advice)
        try:
            return TextTokenizer(folder)
        except Exception as error:  # tokenizers raises plain Exception.
            raise DamagedFile(folder, str(error), advice) from None

    def _make_tokenizer(
        self, surveyed: Survey, needs: TokenizerNeeds, languages: int, can_be_counted: bool
    ) -> tuple[TextTokenizer, str]:
        """Returns the tokenizer that the user named or else a new one, and the reason for its size."""
        options = self.options
        reporter = self.reporter
        if name := options.named_tokenizer:
            tokenizer = named_tokenizer(name, reporter, needs)
            base = named_tokenizer(options.base, reporter) if options.base and options.tokenizer else None
            if base and not base.vocabulary().items() <= tokenizer.vocabulary().items():
                raise InputError(
                    f"--tokenizer {name} ({tokenizer.size} tokens) gives other ids than the tokenizer that "
                    f"--base was trained with ({base.size} tokens).\nLeave out --tokenizer."
                )
            return tokenizer, f"from {options.source_of_tokenizer}"
        if options.vocab_size:
            size = options.vocab_size
            reason = "given"
        else:
            size, reason = self.vocabulary(surveyed.size * languages, can_be_counted)
        tokenizer = new_tokenizer(surveyed, size, reporter, needs, options.tokenizer or "bpe", options.lowercase)
        if tokenizer.size < size:
            reason = f"all that this text supports, of the {size:,} wanted"
        return tokenizer, reason

    def conclude(self, data: "Prepared", digests: Sequence[str]) -> None:
        """Reports unknown tokens, and records the digests of the ids, which a resumed run must match."""
        ledger = data.ledger
        if ledger.unknown_tokens:
            self.reporter.notice(
                f"{ledger.unknown_tokens / ledger.kept_tokens:.2%} of the tokens ({ledger.unknown_tokens:,}) are the "
                "tokenizer's unknown token: it can't spell all of this text. A new BPE tokenizer loses nothing."
            )
        if self.known:
            self.known.check_prepared(list(digests))
        data.basis.identity.prepared = list(digests)

    def validate_on_training_data(self) -> None:
        """Tells the user that the training text stands in for validation data."""
        self.reporter.notice("There is too little text to hold any out, so validation uses the training text itself.")


class Prepared(ABC):
    """A run's data, ready to train on."""

    basis: Basis
    valid_ledger: Ledger | None = None
    is_stream = False

    @property
    def tokenizer(self) -> TextTokenizer:
        return self.basis.tokenizer

    @property
    @abstractmethod
    def ledger(self) -> Ledger: ...

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The number of tokens in one epoch."""

    @property
    @abstractmethod
    def valid_tokens(self) -> int: ...

    def account(self) -> dict[str, Any]:
        """Returns the ledger and the counts of files, as summary.json holds them."""
        corpora = self.basis.corpora
        skipped = Counter[str]()
        # The parts of one corpus share its counts, which must be added only once.
        for counts in {id(corpus.skipped): corpus.skipped for corpus in corpora}.values():
            skipped += Counter(counts)
        return {
            **self.ledger.model_dump(),
            "files": {"read": sum(len(corpus.files) for corpus in corpora), "skipped": dict(skipped)},
            "valid": self.valid_ledger.model_dump() if self.valid_ledger else None,
            "valid_overlap": round(self.basis.surveyed.overlap, 6),
        }

    def describe(self) -> str:
        """Returns the account of the data as two lines for the user."""
        files = self.account()["files"]
        skipped = ", ".join(f"{count} {why.replace('_', ' ')}" for why, count in files["skipped"].items())
        heading = "Data so far" if self.is_stream else "Data"
        if skipped:
            skipped = f" (skipped: {skipped})"
        return (
            f"{heading}: {self.ledger.describe()}\n"
            f"  files: {files['read']:,}{skipped}; "
            f"tokens: {format_count(self.ledger.kept_tokens)} to train on, "
            f"{format_count(self.valid_tokens)} for validation"
        )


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


def nothing_left(where: str, ledger: Ledger) -> InputError:
    return InputError(
        f"Nothing is left to train on in {where}: {ledger.describe()}.\n"
        "Check what is read with `lmkiln records`, and loosen any --clean or --data.limit option."
    )


def empty_validation(ledger: Ledger) -> InputError:
    return InputError(f"The --valid data is empty: {ledger.describe()}.")
