"""A run's data as separate examples, each of which becomes one row."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.config.plan import Plan
from lmkiln.data.batching.length_groups import Arrange, GroupedExamples, Sizes
from lmkiln.data.preparing.example_writer import Encoding, stored_examples
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.preparation import Basis, Preparation, Prepared, empty_validation, nothing_left
from lmkiln.data.preparing.records import Records, RecordSurvey

# Estimates: enough records for steady metrics, and few enough not to be missed in training.
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 1000
_FEWEST_RECORDS = 30  # Below this, every record is needed for training.


def row_sizes(added: int, length: int, entries: np.ndarray) -> np.ndarray:
    """Returns the tokens in each example's row, as [examples, 1], where its texts and `added` tokens share one."""
    return np.asarray(np.minimum(entries["first"] + entries["second"] + added, length))[:, None]


class PreparedExamples(Prepared):
    """Holds a run's examples for training and for validation."""

    _grouped: GroupedExamples | None = None

    def __init__(
        self,
        preparation: Preparation,
        basis: Basis,
        records: Records,
        valid: Records | None,
        surveyed: RecordSurvey,
        encoding_of: Callable[[Records, bool], Encoding],
        weights: list[float] | None = None,
    ) -> None:
        """`encoding_of` is told if the records are for validation. Any `weights` are the groups' shares."""
        options = preparation.options
        reporter = preparation.reporter
        self.basis = basis
        encoding = encoding_of(records, False)
        # A long record that is cut into pieces becomes many examples.
        count = surveyed.records
        if encoding.piece_length:
            count = max(count, surveyed.size // (4 * encoding.piece_length))  # At about four characters a token.
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / count) if not valid and count >= _FEWEST_RECORDS else 0.0
        self.store = stored_examples(records, self.tokenizer, options.clean, share, encoding, reporter)
        if revised := encoding.revised(self.store.examples()):
            self.store = stored_examples(records, self.tokenizer, options.clean, share, revised, reporter)
        self._valid_store = self.store
        self._seed = options.seed if options.data.shuffle else None
        self._weights = weights or options.data.weights
        self._has_given_weights = not weights
        self.groups = [self.store.examples(n) for n in range(len(self._weights or []))] or [self.store.examples()]
        if not all(map(len, self.groups)):
            raise nothing_left(records.corpora[0].about if len(self.groups) == 1 else "one of the sources", self.ledger)
        self.valid = self.store.examples(held_out=True)
        digests = [self.store.digest]
        if valid:
            store = stored_examples(valid, self.tokenizer, CleanOptions(), 0.0, encoding_of(valid, True), reporter)
            self._valid_store = store
            self.valid = store.examples()
            self.valid_ledger = store.ledger
            digests.append(store.digest)
            if not len(self.valid):
                raise empty_validation(store.ledger)
        elif not len(self.valid):
            preparation.validate_on_training_data()
            self.valid = self.store.examples()
        preparation.conclude(self, digests)

    @property
    def ledger(self) -> Ledger:
        return self.store.ledger

    @property
    def tokens(self) -> int:
        return self.ledger.kept_tokens

    @property
    def valid_tokens(self) -> int:
        if self.valid_ledger:
            return self.valid_ledger.kept_tokens
        return round(len(self.valid) * self.tokens / sum(self.store.lengths.values()))

    def row_lengths(self, added: int) -> dict[int, int]:
        """Returns how many rows there are of each length, with `added` special tokens."""
        lengths = Counter[int]()
        for sides, count in self.store.lengths.items():
            lengths[sum(sides) + added] += count
        return lengths

    def longer_than(self, added: int, length: int) -> int:
        """Counts the examples that don't fit a row of `length`, with `added` special tokens."""
        return sum(count for each, count in self.row_lengths(added).items() if each > length)

    def written(self, entries: np.ndarray) -> tuple[list[str], list[list[str]]]:
        """Returns validation pairs' sources and references. Where training pairs have to stand in, they are decoded."""
        pairs = zip(self._valid_store.written(entries), self.valid.texts(entries), strict=True)
        texts = [written or list(map(self.tokenizer.decode, sides)) for written, sides in pairs]
        return [each[0] for each in texts], [each[1:] for each in texts]

    def truncation(self, cut: int, length: int) -> dict[str, int]:
        """Tells the user that `cut` records are too long, and returns the figure for the summary."""
        if cut:
            self.basis.corpora[0].reporter.notice(
                f"{cut:,} of {self.ledger.kept:,} records are longer than a row of {length} tokens, and lose their "
                "ends. See --data.length."
            )
        return {"truncated": cut}

    def grouped(
        self, plan: Plan, sizes: Sizes, by_length: bool = True, arrange: Arrange | None = None
    ) -> GroupedExamples:
        """Returns the order of training. A run has one plan, so it is made once."""
        if self._grouped is None:
            self._grouped = GroupedExamples(
                self.groups,
                self._weights,
                sizes,
                batch_tokens=plan.batch_tokens,
                mean_length=plan.tokens_per_block,
                seed=self._seed,
                sorts=by_length,
                weighs_tokens=plan.weighs_tokens and self._has_given_weights,
                arrange=arrange,
            )
        return self._grouped
