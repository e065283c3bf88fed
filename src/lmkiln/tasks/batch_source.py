"""Prepares a task's data, and makes the batches that it is trained and evaluated on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch
from lmkiln.data.preparing.layouts import ExampleList
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.preparing.preparation import Preparation, Prepared
from lmkiln.data.reading.corpus import Corpus
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.base import BaseTask, Metrics, Result
from lmkiln.tasks.kinds import kind_named
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

EvalStep = Callable[[Batch], tuple[float, np.ndarray]]  # It gives a batch's summed loss, and the other outputs.
# It returns `work(items)`, a JSON value for each item, of which each rank works out a share.
Divided = Callable[[Callable[[list[Any]], list[Any]], list[Any]], list[Any]]


def undivided(work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    return work(items)


class Results:
    """Evaluates each batch when it is asked for, so that memory stays bounded, and keeps the totals."""

    def __init__(self, eval_step: EvalStep, batches: Iterable[tuple[ExampleList, Batch]]) -> None:
        self._eval_step = eval_step
        self._batches = iter(batches)
        self.total_loss = 0.0
        self.targets = 0

    def __iter__(self) -> Iterator[Result]:
        for examples, batch in self._batches:
            loss, outputs = self._eval_step(batch)
            self.total_loss += loss
            self.targets += batch.targets
            yield Result(examples, batch, loss, outputs)

    def mean_loss(self) -> float:
        """Evaluates any batches that are left, and returns the loss over all."""
        for _ in self:
            pass
        return self.total_loss / max(1, self.targets)


class BatchSource(ABC):
    """A position counts blocks: fixed-size pieces of text, or examples. A batch is a pure function of the prepared
    data, the seed and a position."""

    task: BaseTask
    data: Prepared
    longest_default_row = 512  # For evaluating a model whose context is longer.

    def __init__(self, task: Any) -> None:
        self.task = task
        self.options = task.options
        self.reporter = task.reporter
        self.kind = kind_named(task.role)

    @abstractmethod
    def prepare(self, preparation: Preparation) -> None:
        """Reads and tokenizes the data, or finds it in the cache. It sets `data`, and the task's tokenizer."""

    @abstractmethod
    def blocks_per_epoch(self, plan: Plan) -> int: ...

    @abstractmethod
    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        """Returns how many blocks from this position on make a step of about this many tokens."""

    def step_size(self, plan: Plan, position: int) -> float:
        """Returns how many times the usual work the step at this position is."""
        return 1.0

    def keys(self, positions: np.ndarray) -> np.ndarray:
        """Returns the seed of each block's randomness, as a row of whole numbers."""
        return np.column_stack([np.full(len(positions), self.options.seed), positions])

    def batch(self, plan: Plan, position: int, blocks: int, length: int) -> Batch:
        return self.batch_for_rank(plan, position, blocks, length, 0, 1)

    def first_batches(self, plan: Plan, blocks: int) -> Iterator[Batch]:
        """Yields the batches of the run's first steps, until they hold so many blocks."""
        position = 0
        while position < blocks:
            count = self.blocks_in_step(plan, position, plan.batch_tokens)
            yield self.batch(plan, position, count, plan.block_length)
            position += count

    @abstractmethod
    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """Returns one rank's rows of the batch, perhaps with less padding. There may be none."""

    @abstractmethod
    def dry_batch(self, rows: int, length: int) -> Batch:
        """Returns rows for a dry step, which cost as much time and memory as real ones of this size can."""

    def before_step(  # noqa: B027
        self, model: "Model", plan: Plan, position: int, eval_step: EvalStep, should_stop: Callable[[], bool]
    ) -> None:
        """Computes what the batch at this position needs beside its data. At position 0 the model is still untrained.

        All ranks must make the same calls of `eval_step` and of `should_stop`. It may be called twice for a position.
        """

    def checkpoint_tensors(self) -> "dict[str, Tensor]":
        """Returns what `before_step` has computed, in fp32 and alike on all ranks. Resuming fills these in place."""
        return {}

    def ledger(self, plan: Plan) -> dict[str, Any]:
        """Returns the account of what was read, and tells the user of any truncation."""
        return self.data.account()

    @abstractmethod
    def open_for_evaluation(self, corpus: Corpus, config: "Config", length: int) -> None:
        """Takes the corpus as the validation data of a finished model, in place of `prepare`."""

    @abstractmethod
    def evaluation_batches(self, length: int, most_tokens: int | None) -> Iterator[tuple[ExampleList, Batch]]:
        """Yields all of the validation data, or the same evenly spaced sample of it each time."""

    def validation_length(self, plan: Plan, step_length: int) -> int:
        """Returns the length of the rows that a run validates on, when it is training on rows of `step_length`."""
        return plan.block_length

    def score(self, model: "Model", results: Results) -> Metrics:
        return {}

    def counts(self, results: Results) -> Metrics:
        """Returns how much data the results are over, which `lmkiln evaluate` prints beside them."""
        return {}

    def findings(self) -> Findings:
        """Returns what the latest `evaluate` found beside its metrics. It follows each validation, so it must be cheap.

        `lmkiln evaluate` prints the sections, and a run's report shows those of the weights that were kept.
        """
        return Findings()

    def evaluate(
        self, model: "Model", eval_step: EvalStep, length: int, most_tokens: int | None = None
    ) -> tuple[Metrics, Metrics]:
        """Returns the metrics and the counts. Training's validation and `lmkiln evaluate` both come here."""
        results = Results(eval_step, self.evaluation_batches(length, most_tokens))
        scores = self.score(model, results)
        metrics = {"loss": results.mean_loss(), **scores, **self.task.metrics(model)}
        # A user's figures may be tensors or NumPy's numbers.
        return {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}, self.counts(results)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger loss would overflow.


def nothing_to_evaluate(corpus: Corpus, ledger: Ledger) -> InputError:
    return InputError(f"There is nothing to evaluate in {corpus.about}: {ledger.describe()}.")


def room_for_text(length: int, special_tokens: int) -> int:
    if length <= special_tokens:
        raise InputError(f"Rows of {length} tokens have no room for text beside the special ones. Raise --data.length.")
    return length - special_tokens
