"""Prepares the pairs of `train embed`, and chooses which of them share a batch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.length_groups import GroupedExamples, sampled_entries
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import locate
from lmkiln.tasks.embed.mining import POOL, mined_order
from lmkiln.tasks.embed.modules import Modules
from lmkiln.tasks.embed.plain_text import passage_words
from lmkiln.tasks.embed.reader import PairRecords, scores_in_only_one
from lmkiln.tasks.embed.rows import LONGEST_TEXT, Pair, batch_of_pairs
from lmkiln.tasks.embed.task import LAYOUT, Embed
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.util.errors import InputError

_FEWEST_PAIRS = 2  # In a batch, whatever --batch-tokens is. One alone would have nothing to be compared with.
_PAIRS_IN_A_VALIDATION_BATCH = 128  # The validation loss is that of choosing among so many, whatever the run's batch.


class EmbedBatches(ExampleBatches):
    """An example is a query with its passage and any negatives. Each of its texts becomes a row."""

    task: Embed
    layout = LAYOUT
    record_noun = "pair"

    def prepare(self, preparation: Preparation) -> None:
        task = self.task
        options = task.options
        task.length = min(self.default_length(), LONGEST_TEXT)
        modules = Modules.read(Path(locate(options.base, "model"))) if options.base else Modules(normalises=True)
        if not (options.data.length or options.model.context):
            task.length = min(task.length, modules.length or task.length)
        task.modules = modules.with_prompts(options.prompts.query, options.prompts.document)
        super().prepare(preparation)

    def records(self, corpus: Corpus) -> PairRecords:
        return PairRecords(corpus, self.options.data.label, passage_words(self.task.length))

    def store(self, preparation: Preparation, records: Records, valid: Records | None, surveyed: RecordSurvey) -> None:
        assert isinstance(records, PairRecords)
        self._has_scores = records.has_scores
        if isinstance(valid, PairRecords) and valid.has_scores != records.has_scores:
            raise scores_in_only_one(records.corpus.files[0], valid.corpus.files[0])
        if surveyed.records < _FEWEST_PAIRS:
            raise InputError(
                f"{records.corpus.about} has too few usable pairs ({surveyed.records}): each is learnt by comparing it "
                "with others.\nGive more data, or check the columns with --data.column."
            )
        super().store(preparation, records, valid, surveyed)
        if self._has_scores and not np.ptp(np.concatenate([sampled_entries(x)["label"] for x in self.data.groups])):
            raise InputError(
                f"All the pairs in {records.corpus.about} have the same score, so there is no order to learn.\n"
                "If they all match, give --data.label none."
            )

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        modules = self.task.modules
        key = [self.task.length, modules.query_prompt, modules.document_prompt, modules.lowercases]
        return Encoding(self.task.examples, self.layout, key, content_texts=None)

    def ordered(self, plan: Plan) -> GroupedExamples:
        sizes = partial(self.sizes, plan.block_length)
        return self.data.grouped(plan, sizes, arrange=partial(self._arranged, plan.batch_tokens))

    def _arranged(self, batch_tokens: int, entries: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Returns the order in which to train on a window's shuffled examples, and where its batches end."""
        options = self.task.options
        order = np.arange(len(entries))
        if options.negatives.mine and options.data.shuffle and not self._has_scores:
            for pool in np.array_split(order.copy(), math.ceil(len(order) / POOL)):
                pairs = list(map(Pair.of, self.data.groups[0].listed(entries[pool], self.layout)))
                order[pool] = pool[mined_order(pairs)]
                self.reporter.progress()
        return order, _batch_ends(entries["first"][order], batch_tokens)

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """Every rank builds the whole batch, because its loss needs all the labels."""
        whole = super().batch_for_rank(plan, position, blocks, length, 0, 1)
        return replace(whole, skips_padding=not plan.setup.is_sharded).share_with_whole(rank, ranks)

    def dry_batch(self, rows: int, length: int) -> Batch:
        """`length` is that of all an example's texts together, and so may be more than one text can have."""
        width = min(length, self.task.length)
        texts = np.random.default_rng(0).integers(
            0, self.task.tokenizer.size, (math.ceil(rows * length / width), width)
        )
        half = len(texts) // 2
        pair = Pair(list(texts[:half]), texts[half], list(texts[half + 1 :]), math.nan)
        return batch_of_pairs([pair], self.task.reader)

    def evaluation_entries(self, length: int, most_tokens: int | None) -> Iterator[np.ndarray]:
        """Each batch draws on all of the sample, so that its negatives don't depend on the data's order."""
        total = len(self.valid)
        wanted = math.ceil(total * most_tokens / self.data.valid_tokens) if most_tokens else total
        count = min(total, max(wanted, _FEWEST_PAIRS))
        batches = math.ceil(count / _PAIRS_IN_A_VALIDATION_BATCH)
        return (self.valid.entries(np.arange(first, count, batches) * total // count) for first in range(batches))

    def ledger(self, plan: Plan) -> dict[str, Any]:
        return self.data.account() | self.data.truncation(self._truncated, self.task.length)

    @cached_property
    def _truncated(self) -> int:
        """How many examples have a text that was cut. In large data, it is estimated from a sample."""
        count = 0.0
        for examples in self.data.groups:
            entries = sampled_entries(examples)
            for part in np.array_split(entries, math.ceil(len(entries) / POOL)):
                count += examples.sides(part)[1].head(1).flat().sum() * len(examples) / len(entries)
        return round(count)


def _batch_ends(sizes: np.ndarray, batch_tokens: int) -> list[int]:
    """Returns where each batch of at most this many tokens ends. Too few examples at the end join the last."""
    before = np.concatenate([[0], sizes.cumsum()])
    ends = [0]
    while ends[-1] < len(sizes):
        end = int(np.searchsorted(before, before[ends[-1]] + batch_tokens, "right")) - 1
        end = max(end, ends[-1] + _FEWEST_PAIRS)
        ends.append(end if len(sizes) - end >= _FEWEST_PAIRS else len(sizes))
    return ends[1:]
