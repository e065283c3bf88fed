"""A run's data as separate examples, each of which becomes one row."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.config.plan import Plan
from lmkiln.data.batching.length_groups import GroupedExamples, Sizes
from lmkiln.data.preparing.example_writer import Encoding, stored_examples
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.preparation import Basis, Preparation, Prepared, empty_validation, nothing_left
from lmkiln.data.preparing.records import Records, RecordSurvey

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_RECORDS = 0.1, 1000, 30


def row_sizes(added: int, length: int, entries: np.ndarray) -> np.ndarray:
    """For examples whose texts share one row."""
    return np.asarray(np.minimum(entries["first"] + entries["second"] + added, length))[:, None]


class PreparedExamples(Prepared):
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
        count = max(surveyed.records, surveyed.size // (4 * encoding.piece_length) if encoding.piece_length else 0)
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / count) if not valid and count >= _FEWEST_RECORDS else 0.0
        self.store = stored_examples(records, self.tokenizer, options.clean, share, encoding, reporter)
        self._valid_store = self.store
        self._seed, self._weights = options.seed if options.data.shuffle else None, weights or options.data.weights
        self._has_given_weights = not weights
        self.groups = [self.store.examples(n) for n in range(len(self._weights or []))] or [self.store.examples()]
        if not all(map(len, self.groups)):
            raise nothing_left(records.corpora[0].about if len(self.groups) == 1 else "one of the sources", self.ledger)
        self.valid, digests = self.store.examples(held_out=True), [self.store.digest]
        if valid:
            store = stored_examples(valid, self.tokenizer, CleanOptions(), 0.0, encoding_of(valid, True), reporter)
            self._valid_store = store
            self.valid, self.valid_ledger = store.examples(), store.ledger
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
        """How many rows there are of each length, with `added` special tokens."""
        lengths = Counter[int]()
        for sides, count in self.store.lengths.items():
            lengths[sum(sides) + added] += count
        return lengths

    def longer_than(self, added: int, length: int) -> int:
        return sum(count for each, count in self.row_lengths(added).items() if each > length)

    def written(self, entries: np.ndarray) -> tuple[list[str], list[list[str]]]:
        """Validation pairs' sources and references. Where training pairs have to stand in, they are decoded."""
        pairs = zip(self._valid_store.written(entries), self.valid.texts(entries), strict=True)
        texts = [written or list(map(self.tokenizer.decode, sides)) for written, sides in pairs]
        return [each[0] for each in texts], [each[1:] for each in texts]

    def truncation(self, cut: int, length: int) -> dict[str, int]:
        if cut:
            self.basis.corpora[0].reporter.notice(
                f"{cut:,} of {self.ledger.kept:,} records are longer than a row of {length} tokens, and lose their "
                "ends. See --data.length."
            )
        return {"truncated": cut}

    def grouped(self, plan: Plan, sizes: Sizes, by_length: bool = True) -> GroupedExamples:
        """The order of training. A run has one plan, so it is made once."""
        if self._grouped is None:
            batch = plan.batch_tokens, plan.tokens_per_block
            weighs_tokens = plan.weighs_tokens and self._has_given_weights
            self._grouped = GroupedExamples(
                self.groups, self._weights, sizes, *batch, self._seed, by_length, weighs_tokens
            )
        return self._grouped
