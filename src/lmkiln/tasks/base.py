"""The two public base classes: `Task` for packed text, and `ExampleTask` for records.

A task says what is trained on and how it is scored. Its methods import torch themselves, so that preparing data and
replaying batches need none.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.options import TrainOptions
from lmkiln.data.batching.batch import Batch, padded_examples
from lmkiln.data.preparing.layouts import ExampleList
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

Metrics = dict[str, float]
Key = Any  # A seed for numpy's default_rng: a few whole numbers.
Example = Mapping[str, Any]
VALIDATION_KEY = 2**63  # No seed is this large, so validation's noise is nobody else's.


class Result(NamedTuple):
    """One evaluated batch."""

    examples: ExampleList  # Packed text has none.
    batch: Batch
    loss: float  # It is summed over the batch.
    outputs: np.ndarray  # What `loss` returned beside that.


class Context(Protocol):
    """What lmkiln constructs a task with."""

    options: Any
    reporter: Reporter

    def attach(self, task: "BaseTask") -> None:
        """Gives the task its tokenizer and data."""


class BaseTask:
    """Holds the members that both public classes have."""

    role: ClassVar[str] = "decoder"
    special_tokens: ClassVar[Sequence[str]] = ()  # Added to the tokenizer. Their spelling in the text stays text.
    options: TrainOptions
    tokenizer: TextTokenizer
    data: Any  # The prepared data. A task that evaluates a finished model has none.

    def __init__(self, context: Context) -> None:
        self.options = context.options
        self.reporter = context.reporter
        context.attach(self)

    def token_id(self, spelling: str) -> int:
        return self.tokenizer.token_id(spelling)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.ids([text])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    @property
    def end_id(self) -> int:
        """The id of the token that ends a document."""
        return self.tokenizer.end_id

    def loss(self, model: "Model", batch: Batch) -> "Tensor | tuple[Tensor, Tensor]":
        """Returns the loss, summed over the batch. Here the batch's arrays are tensors on the model's device.

        The default is the cross-entropy of the logits against `labels`. An `ExampleTask` may return a second tensor,
        with an entry for each row, which `score` is then given.
        """
        from lmkiln.models.forward.own_loss import cross_entropy

        return cross_entropy(model, batch)

    def metrics(self, model: "Model") -> Metrics:
        """Returns further figures for each validation, which don't come from the validation data."""
        return {}

    def sample(self, model: "Model") -> str:
        """Returns text that shows what the model can do."""
        return ""


class Task(BaseTask):
    """Trains on text, which lmkiln tokenizes, cuts into blocks and shuffles. Only `rows` has to be written."""

    added_tokens: int = 0  # How many `rows` adds to each block.

    def rows(self, blocks: list[np.ndarray], keys: list[Key], length: int) -> Batch:
        """Turns blocks of up to `length + 1 - added_tokens` ids into rows of up to `length`.

        It must depend on its arguments alone: any randomness for a block comes from its key.
        """
        raise InputError(f"{type(self).__name__} needs a method rows(self, blocks, keys, length).")

    def sample(self, model: "Model") -> str:
        """Returns a decoder's continuation of a few words of the validation text."""
        from lmkiln.models.generation.decoder import StockDecoder, continue_texts

        if self.role != "decoder":
            return ""
        middle = len(self.data.valid) // 2
        words = self.decode(self.data.valid[middle : middle + 24].tolist()).split()
        options = GenerateOptions(max_new_tokens=64)
        return continue_texts(StockDecoder(model, self.tokenizer), [" ".join(words[1:-1][:4])], options)[0]


class ExampleTask(BaseTask):
    """Trains on records, which become examples of named arrays. Only `examples` has to be written."""

    rows_together: ClassVar[int | None] = 1  # So many rows in turn stay in one micro-batch; with None, all do.
    can_be_padded: ClassVar[bool] = False  # Whether rows and columns without labels may be added to a batch.
    length: int  # The most tokens that a row may have.

    @cached_property
    def hf_tokenizer(self) -> Any:
        """The run's tokenizer as transformers loads it, for pairs, offsets and windows."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.tokenizer.folder, split_special_tokens=True)

    def examples(self, records: Sequence[Any]) -> Iterator[list[Example] | str]:
        """Yields for each record in turn its examples, or a word that says why it is dropped.

        A record is a dict of a row's fields. An example is a dict with `input_ids` and any other arrays, of any
        shapes. It may also hold text, which only `score` sees. This runs once, and its results are cached.
        """
        raise InputError(f"{type(self).__name__} needs a method examples(self, records).")

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        """Stacks the examples' arrays, padded to the largest, and adds an `attention_mask`.

        It must depend on its arguments alone: any randomness for an example comes from its key.
        """
        return padded_examples(examples, self.tokenizer.pad_id)

    def row_outputs(self, model: "Model", batch: Batch) -> "Tensor":
        """Returns a tensor with an entry for each row, such as its embedding, for `batch_loss` and `score`.

        It is given one micro-batch at a time, whose arrays are tensors on the model's device.
        """
        raise InputError(f"{type(self).__name__} has a batch_loss, so it needs row_outputs(self, model, batch) too.")

    def batch_loss(self, outputs: "Tensor", batch: Batch) -> "Tensor":
        """Takes the place of `loss` where rows are compared with each other, as with in-batch negatives.

        It returns the summed loss of a step's whole batch, given the `row_outputs` of all micro-batches and ranks.
        """
        raise NotImplementedError

    @property
    def has_batch_loss(self) -> bool:
        return type(self).batch_loss is not ExampleTask.batch_loss

    def loss_divisor(self, batch: Batch) -> int:
        """Returns this batch's part of what the summed loss is divided by.

        The default counts its labels that are not NO_TARGET, or its rows if it has no labels.
        """
        return batch.targets

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        """Returns the figures, other than the loss, of a validation or of `lmkiln evaluate`."""
        return {}

    def predict(self, model: "Model", records: Sequence[Mapping[str, Any]]) -> Iterable[Any]:
        """Yields for each record in turn what `lmkiln predict` gives for it: text, a number or a dict.

        A record is a dict of a row's fields, and a line of text is {"text": ...}. They come a few dozen at a time.
        """
        raise NotImplementedError

    def configure(self, config: "Config") -> None:
        """Sets fields of the model's config that the task decides, such as `num_labels`."""
