"""All that the training loop knows of a task."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan, Setup, Shape
from lmkiln.data.prepared import Prepared
from lmkiln.data.rows import Batch

if TYPE_CHECKING:
    from lmkiln.models.building import Model
    from lmkiln.models.decoder_loss import Objective


class Task(Protocol):
    data: Prepared

    def __init__(self, options: TrainOptions, data: Prepared) -> None: ...

    def base_shape(self) -> Shape:
        """The shape of the model given with --base."""

    def settle(self, shape: Shape) -> Shape:
        """The shape that the model will really have, after --model.set, with its parameters counted."""

    def has_fused_kernels(self, shape: Shape) -> bool: ...

    def model(self, shape: Shape) -> "Model":
        """The model before its first step, on the CPU."""

    def prime(self, model: "Model", plan: Plan) -> None:
        """Set what can be learnt from the data without steps. Called once, before the first checkpoint."""

    def objective(self, model: "Model", setup: Setup, dropout: float) -> "Objective": ...

    def blocks_per_epoch(self, block_length: int) -> int: ...

    def batch(self, block_length: int, position: int, blocks: int, length: int) -> Batch:
        """A pure function of the prepared data, the seed and these numbers."""

    def validation_batches(self, tokens: int, length: int) -> Iterator[Batch]:
        """About this many tokens, the same ones each time."""

    def metrics(self, loss: float, batches: Iterator[Batch]) -> dict[str, float]:
        """What the mean loss on these batches comes to in the task's own terms."""

    def sample(self, model: "Model") -> str:
        """Something to show of what the model can do."""
