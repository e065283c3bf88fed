"""Batches of packed text, for a `Task`."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.options import CleanOptions, TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.batching.blocks import Blocks, TokenBlocks, spaced_blocks
from lmkiln.data.batching.text_data import PreparedText
from lmkiln.data.preparing.hold_out import HoldOut
from lmkiln.data.preparing.layouts import NO_EXAMPLES, ExampleList
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.shards import Sharder
from lmkiln.data.preparing.token_store import stored
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.base import VALIDATION_KEY, Key, Task
from lmkiln.tasks.batch_source import BatchSource, nothing_to_evaluate, room_for_text
from lmkiln.tasks.kinds import DECODER, ENCODER
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

TEXT_OPTIONS = ("data.documents", "data.weights", "data.stream", "batch_ramp")


class TextBatches(BatchSource):
    task: Task
    data: PreparedText
    valid_bytes = 0  # The size of the validation text, where all of it is evaluated.

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if self.kind not in (DECODER, ENCODER):
            raise InputError(f'{type(task).__name__}.role must be "decoder" or "encoder".')
        self._reopens = self.kind == ENCODER  # An encoder expects each document to open as a text does.
        self.blocks = cache(self._make_blocks)

    def prepare(self, preparation: Preparation) -> None:
        self.data = PreparedText(preparation, self.kind.tokenizer, self.task.special_tokens, self._reopens)
        self.task.tokenizer = self.data.tokenizer
        self.valid = self.data.valid
        self.separator = self.data.separator

    def room(self, length: int) -> int:
        return room_for_text(length, self.task.added_tokens)

    def _make_blocks(self, length: int) -> Blocks:
        return self.data.blocks(self.room(length))

    def rows(self, blocks: Sequence[np.ndarray], keys: list[Key], length: int) -> Batch:
        """Calls the task's `rows`, with the padding taken off any short block, and checks what it returns."""
        unpadded = [block if block[-1] != NO_TARGET else block[block != NO_TARGET] for block in blocks]
        batch = self.task.rows(unpadded, keys, length)
        if not isinstance(batch, Batch) or batch.input_ids.shape[1] > length:
            raise InputError(
                f"{type(self.task).__name__}.rows must return a Batch with rows of at most {length} tokens. "
                "If it adds tokens to a block, say how many in added_tokens."
            )
        return batch

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self.blocks(plan.block_length).per_epoch()

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        return tokens // plan.block_length

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """A user's `rows` may combine blocks, so it is given them all, and the rank takes its share afterwards."""
        positions = np.arange(position, position + blocks)
        keys = [(self.options.seed, each) for each in positions.tolist()]
        return self.rows(list(self.blocks(plan.block_length).take(positions)), keys, length).share(rank, ranks)

    def dry_batch(self, rows: int, length: int) -> Batch:
        blocks = np.random.default_rng(0).integers(0, self.task.tokenizer.size, (rows, self.room(length) + 1))
        return self.rows(list(blocks), [(VALIDATION_KEY, row) for row in range(rows)], length)

    def open_for_evaluation(self, corpus: Corpus, config: "Config", length: int) -> None:
        tokenizer = self.task.tokenizer
        store = stored(Sharder(corpus, tokenizer, CleanOptions(), HoldOut(), self._reopens), None, self.reporter)
        self.valid = store.kept()
        self.valid_bytes = store.ledger.bytes.kept
        self.separator = None if corpus.holds_tokens else tokenizer.end_id
        if len(self.valid) < 2:
            raise nothing_to_evaluate(corpus, store.ledger)

    def validation_length(self, plan: Plan, step_length: int) -> int:
        return step_length

    def evaluation_batches(self, length: int, most_tokens: int | None) -> Iterator[tuple[ExampleList, Batch]]:
        for chosen in spaced_blocks(TokenBlocks(self.valid, self.room(length), self.separator), most_tokens):
            keys = [(VALIDATION_KEY, number) for number, _ in chosen]
            yield NO_EXAMPLES, self.evaluation_rows([block for _, block in chosen], keys, length)

    def evaluation_rows(self, blocks: Sequence[np.ndarray], keys: list[Key], length: int) -> Batch:
        return self.rows(blocks, keys, length)


def check_whole_rows(options: TrainOptions) -> None:
    length = options.data.length
    batch = options.batch_tokens
    if length and batch and batch % length:
        raise InputError(
            f"--batch-tokens {batch} is not a whole number of rows of --data.length {length}. "
            f"The nearest that is: {max(1, round(batch / length)) * length}."
        )
