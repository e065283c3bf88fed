"""A run's data as separate examples, each of which becomes one row."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lmkiln.config.options import CleanOptions
from lmkiln.data.example_store import ExampleRecipe
from lmkiln.data.grouping import GroupedExamples, Sizes, spaced_batches
from lmkiln.data.labels import Labels
from lmkiln.data.ledger import Ledger
from lmkiln.data.preparation import Preparation, Prepared, empty_validation, nothing_left
from lmkiln.data.records import Records, RecordSurvey
from lmkiln.data.tokenizer_training import Role

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_RECORDS = 0.1, 1000, 30
_EVALUATION_BATCH_TOKENS = 2048


def row_sizes(added: int, length: int, entries: np.ndarray) -> np.ndarray:
    """For examples whose texts share one row."""
    return np.asarray(np.minimum(entries["first"] + entries["second"] + added, length))[:, None]


class PreparedExamples(Prepared):
    def __init__(
        self,
        preparation: Preparation,
        records: Records,
        valid: Records | None,
        surveyed: RecordSurvey,
        role: Role,
        labels: Labels | None = None,
    ) -> None:
        options, reporter = preparation.options, preparation.reporter
        self.basis = preparation.basis([*records.corpora, *(valid.corpora if valid else [])], surveyed, role)
        holds_out = not valid and surveyed.records >= _FEWEST_RECORDS
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / surveyed.records) if holds_out else 0.0
        recipe = ExampleRecipe(records, self.tokenizer, options.clean, share, labels)
        self.store = recipe.stored(reporter)
        self._seed, self._weights = options.seed if options.data.shuffle else None, options.data.weights
        self.groups = [self.store.examples(n) for n in range(len(self._weights))] if self._weights else []
        self.groups = self.groups or [self.store.examples()]
        for source, examples in zip(options.data.sources, self.groups, strict=False):
            if not len(examples):
                raise nothing_left(source, self.ledger)
        self.valid, digests = self.store.examples(held_out=True), [self.store.digest]
        if valid:
            store = replace(recipe, records=valid, clean=CleanOptions()).stored(reporter)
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
        return round(len(self.valid) * self.tokens / self.ledger.kept)

    def row_lengths(self, added: int) -> dict[int, int]:
        """How many rows there are of each length, with `added` special tokens."""
        return {length + added: count for length, count in self.store.lengths.items()}

    def truncation(self, added: int, length: int) -> dict[str, int]:
        cut = sum(count for each, count in self.row_lengths(added).items() if each > length)
        if cut:
            self.basis.corpora[0].reporter.notice(
                f"{cut:,} of {self.ledger.kept:,} records are longer than a row of {length} tokens, and lose their "
                "ends. See --data.length."
            )
        return {"truncated": cut}

    def texts(self, entries: np.ndarray) -> list[tuple[list[int], list[int]]]:
        """Of training examples."""
        return list(self.groups[0].texts(entries))

    def grouped(self, sizes: Sizes, batch_tokens: int, mean_length: float) -> GroupedExamples:
        return GroupedExamples(self.groups, self._weights, sizes, batch_tokens, mean_length, self._seed)

    def validation_entries(self, tokens: int, sizes: Sizes) -> Iterator[np.ndarray]:
        count = math.ceil(len(self.valid) * tokens / self.valid_tokens)
        return spaced_batches(self.valid, count, sizes, _EVALUATION_BATCH_TOKENS)
