"""How a model is set up for preferences."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.tasks.chat.replies_recipe import RepliesRecipe
from lmkiln.tasks.chat.samples import Exchange
from lmkiln.tasks.prefer.batches import PreferBatches
from lmkiln.tasks.prefer.reference import UntrainedModel
from lmkiln.tasks.prefer.task import Prefer
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.forward.objective import Objective


class PreferRecipe(RepliesRecipe):
    task: Prefer
    batches: PreferBatches

    def __init__(self, task: Prefer, batches: PreferBatches) -> None:
        super().__init__(task, batches)
        self.chats = batches.uses_template
        if self.has_own_loss:
            raise InputError(
                f"{type(task).__name__}.loss would not be given the reference's log probabilities. "
                "Write pair_losses(self, margins) in its place."
            )

    def traits(self) -> Traits:
        """To the planner, a row is a pair."""
        batches = self.batches
        length = self.task.length
        widest = int(batches.sizes(length, batches.training_entries()).max())
        return Traits(
            contexts=(length,) * 4,
            batch_scale=0.5,
            row_lengths={widest: 0, **batches.data.row_lengths(0)},
            longest_side=widest // 2,
        )

    def resolve_shape(self, shape: Shape) -> Shape:
        """There is dropout only if it is asked for."""
        asked = {"dropout": self.options.model.dropout or 0.0}
        return super().resolve_shape(shape.model_copy(update=asked)).model_copy(update=asked)

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        from lmkiln.tasks.prefer.loss import PreferenceLoss

        task = self.task
        decoder: Any = super().objective(model, plan)
        if plan:
            self.batches.untrained = UntrainedModel(partial(self._untrained_model, plan), model)
        has_dropout = bool(self.options.model.dropout)
        return PreferenceLoss(decoder, self.batches.references.values, task.options.beta, task.pair_losses, has_dropout)

    def _untrained_model(self, plan: Plan) -> "Model":
        model = self.model(plan.model)
        self.initialise_from_data(model, plan)
        return model

    def exchanges(self, count: int) -> Iterator[Exchange]:
        """The data's reply is the chosen one, up to its end token."""
        valid = self.batches.valid
        numbers = np.arange(0, len(valid), math.ceil(len(valid) / count))
        for ids, (start, _, end) in valid.texts(valid.entries(numbers)):
            stop = next((place + 1 for place in range(start, end) if ids[place] in self._stops), end)
            yield Exchange(ids[:start], ids[start:stop])
