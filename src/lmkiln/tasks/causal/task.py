"""The causal task: its rows, its metrics, and how a new decoder starts."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.plan import Plan, Traits
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.batching.blocks import TokenBlocks, blocks_of_share, cut_rows, random_batch, spaced_blocks
from lmkiln.data.preparing.layouts import NO_EXAMPLES, ExampleList
from lmkiln.tasks.base import Key, Metrics, Task
from lmkiln.tasks.batch_source import Results, perplexity
from lmkiln.tasks.recipe import Recipe
from lmkiln.tasks.text_batches import TextBatches

if TYPE_CHECKING:
    from lmkiln.models.builder import Model


class Causal(Task):
    """Makes rows in which each token's target is the next."""

    def rows(self, blocks: list[np.ndarray], keys: list[Key], length: int) -> Batch:
        return cut_rows(blocks, length, self.data.separator, self.tokenizer.start_id)


class CausalBatches(TextBatches):
    """Batches packed text, and scores it by perplexity and bits per byte."""

    longest_default_row = 2048

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """Each row comes from one block, so a rank reads only the blocks of its own rows."""
        if type(self.task).rows is not Causal.rows:
            return super().batch_for_rank(plan, position, blocks, length, rank, ranks)
        rows_each = math.ceil(self.room(plan.block_length) / length)
        positions, part = blocks_of_share(position, blocks, rows_each, rank, ranks)
        ids = self.blocks(plan.block_length).take(positions)
        return cut_rows(ids, length, self.separator, self.task.tokenizer.start_id, part)

    def dry_batch(self, rows: int, length: int) -> Batch:
        return random_batch(rows, length, self.task.tokenizer.size)

    def evaluation_batches(self, length: int, most_tokens: int | None) -> Iterator[tuple[ExampleList, Batch]]:
        for chosen in spaced_blocks(TokenBlocks(self.valid, length, self.separator), most_tokens):
            blocks = [block for _, block in chosen]
            yield NO_EXAMPLES, cut_rows(blocks, length, self.separator, self.task.tokenizer.start_id)

    def score(self, model: "Model", results: Results) -> Metrics:
        """The size of a sample of the text is not known, so its targets are decoded to find that."""
        self._bytes = self.valid_bytes
        if not self.valid_bytes:
            for result in results:
                labels = result.batch.labels
                self._bytes += len(self.task.decode(labels[labels != NO_TARGET].tolist()).encode())
        loss = results.mean_loss()
        return {"perplexity": perplexity(loss), "bits_per_byte": results.total_loss / max(1, self._bytes) / math.log(2)}

    def counts(self, results: Results) -> Metrics:
        return {"tokens": results.targets, "bytes": self._bytes}


class CausalRecipe(Recipe):
    batches: CausalBatches

    def traits(self) -> Traits:
        """These numbers are judged together, by the decoder's race in benchmarks/race.py."""
        can_count = self.batches.data.can_be_counted
        return Traits(
            batch_scale=1 if self.options.base else 1.5,
            # Only rotary positions are known to work beyond the rows that trained them.
            brief_run_rows=None if self.options.base or self.options.model.arch else 128,
            starts_from_counts=can_count,
            counted_rate_scales=(1, 0.135, 0.225),
            samples_per_width=4 if can_count and self.may_sample_softmax else 0,
        )

    def target_counts(self, plan: Plan) -> np.ndarray:
        return self.batches.data.token_counts(plan.model.vocab_size)

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.counted_start import start_decoder

        if plan.bigram_tokens:
            passages = self.batches.data.passages(plan.bigram_tokens)
            start_decoder(model, passages, self.options.seed)
