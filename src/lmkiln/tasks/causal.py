"""Predicting the next token, on packed rows."""

import math
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.options import GenerateOptions, TrainOptions
from lmkiln.config.plan import Plan, Setup, Shape
from lmkiln.data.prepared import Prepared
from lmkiln.data.rows import NO_TARGET, Batch, TokenBlocks, Tokens, cut_rows
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.hub import locate

if TYPE_CHECKING:
    from lmkiln.models.building import Config, Model
    from lmkiln.models.decoder_loss import Objective

_EVALUATION_BATCH_TOKENS = 65536
_BIGRAM_PASSAGES = 8


class Causal:
    """Methods import the model code themselves, so that preparing data and replaying batches need no torch."""

    def __init__(self, options: TrainOptions, data: Prepared) -> None:
        self.options, self.data = options, data
        self._blocks = cache(data.blocks)

    def _config(self, shape: Shape | None) -> "Config":
        from lmkiln.models import building

        if self.options.base:
            return building.base_config(locate(self.options.base, "model"), self.options.model)
        assert shape is not None
        return building.new_config(shape, self.data.tokenizer, self.options.model.set)

    def base_shape(self) -> Shape:
        from lmkiln.models.building import shape_of

        return shape_of(self._config(None)).model_copy(update={"initialisation": "base"})

    def settle(self, shape: Shape) -> Shape:
        from lmkiln.models.building import shape_of

        config = self._config(shape)
        # The tuned initialisation zeroes the output layer, which a tied embedding can't share.
        tuned = shape.initialisation == "tuned" and shape.arch == "qwen3" and not config.tie_word_embeddings
        start = "tuned" if tuned else "base" if self.options.base else "stock"
        return shape_of(config).model_copy(update={"initialisation": start, "dropout": shape.dropout})

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.decoder_loss import has_fast_forward

        return has_fast_forward(self._config(shape))

    def model(self, shape: Shape) -> "Model":
        from lmkiln.models import building

        config, options = self._config(shape), self.options
        if options.base:
            return building.load_model(locate(options.base, "model"), config, self.data.tokenizer.size, options.seed)
        return building.new_model(config, shape.initialisation == "tuned", options.seed)

    def prime(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.bigram_start import start_from_bigrams

        if plan.bigram_tokens and self.data.store:
            tokens, size = self.data.store.kept(), math.ceil(plan.bigram_tokens / _BIGRAM_PASSAGES)
            starts = (index * len(tokens) // _BIGRAM_PASSAGES for index in range(_BIGRAM_PASSAGES))
            start_from_bigrams(model, (tokens[start : start + size] for start in starts), self.options.seed)

    def objective(self, model: "Model", setup: Setup, dropout: float) -> "Objective":
        from lmkiln.models.decoder_loss import decoder_loss

        return decoder_loss(model, setup, dropout)

    def blocks_per_epoch(self, block_length: int) -> int:
        return self._blocks(block_length).per_epoch()

    def batch(self, block_length: int, position: int, blocks: int, length: int) -> Batch:
        source = self._blocks(block_length)
        chosen = [source[index] for index in range(position, position + blocks)]
        return cut_rows(chosen, length, self.data.separator, self.data.tokenizer.start_id)

    def validation_batches(self, tokens: int, length: int) -> Iterator[Batch]:
        return evenly_spaced_rows(self.data.valid, self.data.separator, self.data.tokenizer, length, tokens)

    def metrics(self, loss: float, batches: Iterator[Batch]) -> dict[str, float]:
        return decoder_metrics(loss, *count_targets_and_bytes(batches, self.data.tokenizer))

    def sample(self, model: "Model") -> str:
        from lmkiln.models.decoding import continue_texts

        tokenizer = self.data.tokenizer
        middle = len(self.data.valid) // 2
        words = tokenizer.decode(self.data.valid[middle : middle + 24].tolist()).split()
        options = GenerateOptions(max_new_tokens=64)
        return continue_texts(model, tokenizer, [" ".join(words[1:-1][:4])], options)[0]


def evenly_spaced_rows(
    tokens: Tokens, separator: int | None, tokenizer: TextTokenizer, length: int, most: int | None = None
) -> Iterator[Batch]:
    """All the rows in order, or as many as hold `most` tokens."""
    blocks = TokenBlocks(tokens, length, separator)
    total = blocks.per_epoch()
    count = total if most is None else min(total, math.ceil(most / length))
    rows = max(1, _EVALUATION_BATCH_TOKENS // length)
    for first in range(0, count, rows):
        chosen = [blocks[index * total // count] for index in range(first, min(count, first + rows))]
        yield cut_rows(chosen, length, separator, tokenizer.start_id)


def count_targets_and_bytes(batches: Iterator[Batch], tokenizer: TextTokenizer) -> tuple[int, int]:
    targets = size = 0
    for batch in batches:
        targets += batch.targets
        size += len(tokenizer.decode(np.extract(batch.labels != NO_TARGET, batch.labels).tolist()).encode())
    return targets, size


def decoder_metrics(loss: float, targets: int, size: int) -> dict[str, float]:
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": loss * targets / max(1, size) / math.log(2),
    }
