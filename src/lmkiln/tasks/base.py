"""All that the training loop knows of a task, and the making of a model, which tasks share.

Methods import the model code themselves, so that preparing data and replaying batches need no torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.preparation import Preparation, Prepared
from lmkiln.data.rows import Batch
from lmkiln.data.tokenizer_training import Role
from lmkiln.hub import locate

if TYPE_CHECKING:
    from lmkiln.models.building import Model
    from lmkiln.models.configs import Config
    from lmkiln.models.objective import Objective

Assess = Callable[[Batch], tuple[float, np.ndarray]]  # A batch's summed loss, and the objective's other outputs.
Metrics = dict[str, float]


class Task(ABC):
    role: ClassVar[Role]
    pipeline: ClassVar[str]  # The finished model's kind, as the Hub and transformers name it.
    next_command: ClassVar[str] = 'generate {} --prompt "The"'
    data: Prepared

    def __init__(self, preparation: Preparation) -> None:
        self.options, self.reporter = preparation.options, preparation.reporter
        self.data = self.prepare(preparation)

    @abstractmethod
    def prepare(self, preparation: Preparation) -> Prepared: ...

    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def objective(self, model: "Model", plan: Plan) -> "Objective": ...

    @abstractmethod
    def blocks_per_epoch(self, plan: Plan) -> int: ...

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        """How many blocks from this position on make a step of about this many tokens."""
        return tokens // plan.block_length

    @abstractmethod
    def batch(self, plan: Plan, position: int, blocks: int, length: int) -> Batch:
        """A pure function of the prepared data, the seed and these arguments."""

    @abstractmethod
    def rehearsal_batch(self, rows: int, length: int) -> Batch:
        """Made-up rows that cost as much time and memory as real ones of this size can."""

    @abstractmethod
    def validate(self, assess: Assess, model: "Model", plan: Plan, length: int) -> Metrics:
        """`loss` and the task's own metrics, on the same sample each time."""

    def badness(self, metrics: Metrics) -> tuple[float, ...]:
        """The best model is the one with the least."""
        return (metrics["loss"],)

    @abstractmethod
    def sample(self, model: "Model") -> str:
        """Something to show of what the model can do."""

    @abstractmethod
    def usage(self) -> str:
        """Python for the model card, which prints something with stock transformers from inside the model's folder."""

    def _with_pipeline(self, use: str) -> str:
        return f'from transformers import pipeline\n\nmodel = pipeline("{self.pipeline}", model=".")\n{use}'

    def account(self, plan: Plan) -> dict[str, Any]:
        return self.data.account()

    def config(self, shape: Shape | None) -> "Config":
        from lmkiln.models import configs

        options = self.options
        if options.base:
            return configs.base_config(
                locate(options.base, "model"), self.role, options.model, shape.dropout if shape else 0
            )
        assert shape is not None
        return configs.new_config(shape, self.data.tokenizer, options.model.set, self.role)

    def base_shape(self) -> Shape:
        """The shape of the model given with --base."""
        from lmkiln.models.configs import shape_of

        return shape_of(self.config(None), self.role).model_copy(update={"initialisation": "base"})

    def settle(self, shape: Shape) -> Shape:
        """The shape that the model will really have, after --model.set, with its parameters counted."""
        from lmkiln.models.building import can_start_tuned
        from lmkiln.models.configs import shape_of

        config = self.config(shape)
        real = shape_of(config, self.role)
        tuned = shape.initialisation == "tuned" and can_start_tuned(config, self.role)
        real.initialisation = "tuned" if tuned else "base" if self.options.base else "stock"
        real.dropout, real.output_share = real.dropout or shape.dropout, shape.output_share
        real.vocab_size = max(real.vocab_size, self.data.tokenizer.size)
        if rank := self.options.lora.rank:  # About: it depends on the layers that are adapted.
            real.trained_parameters = rank * real.layers * (11 * real.width + 3 * real.mlp)
        return real

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.configs import has_fast_forward

        return has_fast_forward(self.config(shape)) and not self.options.lora.rank

    def model(self, shape: Shape) -> "Model":
        """The model before its first step, on the CPU."""
        from lmkiln.models import building, lora

        config, options = self.config(shape), self.options
        if not options.base:
            return building.new_model(config, shape.initialisation == "tuned", options.seed, self.role)
        place = locate(options.base, "model")
        model, new = building.load_model(place, config, self.role, self.data.tokenizer.size, options.seed)
        if options.lora.rank:
            lora.add_adapters(model, options.lora, new)
        return model

    def prime(self, model: "Model", plan: Plan) -> None:  # noqa: B027
        """Set what can be learnt from the data without steps. Called once, before the first checkpoint."""

    def tune(self, model: "Model", plan: Plan, has_time: Callable[[], bool]) -> bool:
        """Choose settings for the finished model, asking `has_time` before each trial. True if any may have changed."""
        return False

    def results(self) -> dict[str, Any]:
        """For the summary."""
        return {}

    def add_files(self, folder: Path) -> None:  # noqa: B027
        """To a model folder that is being written."""
