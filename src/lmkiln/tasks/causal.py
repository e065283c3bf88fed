"""Predicting the next token, on packed rows."""

import math
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.plan import Plan, Traits
from lmkiln.data.preparation import Preparation
from lmkiln.data.prepared_text import PreparedText
from lmkiln.data.rows import NO_TARGET, Batch, TokenBlocks, cut_rows, random_batch, spaced_blocks
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.tasks.base import Assess, Metrics, Task

if TYPE_CHECKING:
    from lmkiln.models.building import Model
    from lmkiln.models.objective import Objective

_BIGRAM_PASSAGES = 8


class Causal(Task):
    role, pipeline = "decoder", "text-generation"
    data: PreparedText

    def prepare(self, preparation: Preparation) -> PreparedText:
        data = PreparedText(preparation, self.role)
        self._blocks = cache(data.blocks)
        return data

    def traits(self) -> Traits:
        return Traits(starts_from_bigrams=not (self.data.is_stream or self.options.data.weights))

    def prime(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.bigram_start import start_from_bigrams

        if plan.bigram_tokens and self.data.store:
            tokens, size = self.data.store.kept(), math.ceil(plan.bigram_tokens / _BIGRAM_PASSAGES)
            starts = (index * len(tokens) // _BIGRAM_PASSAGES for index in range(_BIGRAM_PASSAGES))
            start_from_bigrams(model, (tokens[start : start + size] for start in starts), self.options.seed)

    def objective(self, model: "Model", plan: Plan) -> "Objective":
        from lmkiln.models.decoder_loss import decoder_loss

        return decoder_loss(model, plan.setup, plan.model.dropout)

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self._blocks(plan.block_length).per_epoch()

    def batch(self, plan: Plan, position: int, blocks: int, length: int) -> Batch:
        source = self._blocks(plan.block_length)
        chosen = [source[index] for index in range(position, position + blocks)]
        return cut_rows(chosen, length, self.data.separator, self.data.tokenizer.start_id)

    def rehearsal_batch(self, rows: int, length: int) -> Batch:
        return random_batch(rows, length, self.data.tokenizer.size)

    def validate(self, assess: Assess, model: "Model", plan: Plan, length: int) -> Metrics:
        blocks = TokenBlocks(self.data.valid, length, self.data.separator)
        return decoder_metrics(assess, blocks, self.data.tokenizer, plan.validation.tokens)[0]

    def sample(self, model: "Model") -> str:
        from lmkiln.models.decoding import continue_texts

        tokenizer = self.data.tokenizer
        middle = len(self.data.valid) // 2
        words = tokenizer.decode(self.data.valid[middle : middle + 24].tolist()).split()
        options = GenerateOptions(max_new_tokens=64)
        return continue_texts(model, tokenizer, [" ".join(words[1:-1][:4])], options)[0]

    def usage(self) -> str:
        return self._with_pipeline('print(model("Once", max_new_tokens=12)[0]["generated_text"])')


def decoder_metrics(
    assess: Assess, blocks: TokenBlocks, tokenizer: TextTokenizer, most_tokens: int | None = None, size: int = 0
) -> tuple[Metrics, int, int]:
    """Also the targets and bytes that they are over. Without a known `size`, the targets are decoded to find it."""
    total, targets, decoded = 0.0, 0, 0
    for batch in _batches(blocks, tokenizer, most_tokens):
        total, targets = total + assess(batch)[0], targets + batch.targets
        if not size:
            decoded += len(tokenizer.decode(np.extract(batch.labels != NO_TARGET, batch.labels).tolist()).encode())
    loss, size = total / targets, size or decoded
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": total / max(1, size) / math.log(2),
    }
    return metrics, targets, size


def _batches(blocks: TokenBlocks, tokenizer: TextTokenizer, most_tokens: int | None) -> Iterator[Batch]:
    for chosen in spaced_blocks(blocks, most_tokens):
        yield cut_rows([block for _, block in chosen], blocks.length, blocks.before, tokenizer.start_id)
