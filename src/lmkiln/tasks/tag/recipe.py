"""Builds a tagger, and starts its output layer."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.hub.names import locate
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.card_code import with_pipeline
from lmkiln.tasks.kinds import kind_of
from lmkiln.tasks.recipe import OwnExampleRecipe
from lmkiln.tasks.tag.batches import TagBatches
from lmkiln.tasks.tag.tags import OUTSIDE, tags_of
from lmkiln.tasks.tag.task import Tag
from lmkiln.util import own_code

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.forward.objective import Objective

# Every token has a target, so a small batch is steady enough, and a short run needs the steps. It is an estimate.
_BATCH_SCALE = 0.25


class TagRecipe(OwnExampleRecipe):
    task: Tag
    batches: TagBatches

    def traits(self) -> Traits:
        return replace(super().traits(), batch_scale=_BATCH_SCALE, freezes=True)

    @property
    def _has_users_loss(self) -> bool:
        return type(self.task).loss is not Tag.loss

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.forward.bert import is_bert_like

        return bool(self.options.base) and is_bert_like(self.config(shape)) and not self._has_users_loss

    def model(self, shape: Shape) -> "Model":
        """A new output layer begins by giving each tag its share of the data, which saves learning that."""
        import torch

        from lmkiln.models.builder import output_layer
        from lmkiln.models.configs import read_config

        model = super().model(shape)
        output = output_layer(model).requires_grad_()
        base = read_config(locate(self.options.base, "model")) if self.options.base else None
        if base is None or kind_of(base) != self.kind or tags_of(base) != self.task.tags:
            output.weight.detach().zero_()
            if output.bias is not None:
                output.bias.detach().copy_(torch.from_numpy(np.log(self._shares())))
        return model

    def _shares(self) -> np.ndarray:
        """Returns roughly each output's share of the words. None is zero."""
        tags = self.task.tags
        counts = np.ones(len(tags.names))
        for tag, count in self.batches.tag_counts.items():
            for (number,) in tags.targets([tag]):  # An entity's words are split evenly between its B and its I.
                counts[number] += count / 2
        return np.asarray(counts / counts.sum())

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        from lmkiln.models.forward.bert import fast_encoder
        from lmkiln.tasks.tag.loss import FastTaggerLoss, TaggerLoss

        if self._has_users_loss:
            return super().objective(model, plan)
        if plan and plan.fine_tuning and (encoder := fast_encoder(model, plan.setup)):
            return FastTaggerLoss(model, plan.setup, encoder, plan.model.frozen_layers)
        return TaggerLoss(model, plan.setup if plan else Setup())

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        """The loss rises with mere overconfidence, so it only breaks ties."""
        return -metrics.get("f1", metrics["accuracy"]), metrics["loss"]

    def selection_margin(self, metrics: Metrics) -> float:
        """Two models of a run disagree on perhaps a tenth of what is counted, and this is its standard error."""
        return math.sqrt(0.1 / max(1, metrics.get("entities", metrics["words"])))

    def calibrate(self, model: "Model", calibration: dict[str, Any]) -> Metrics:
        """Lowers the O output's bias by the shift that validation chose."""
        from lmkiln.tasks.classify.calibrated_layer import calibrate_output_layer

        cuts = [calibration["shift"] * (name == OUTSIDE) for name in self.task.tags.names]
        metrics: Metrics = calibration["metrics"]
        return metrics | calibrate_output_layer(model, 1.0, cuts, metrics["loss"])

    def results(self) -> dict[str, Any]:
        return super().results() if own_code.is_own(self.options.task) else {}

    def usage(self, context: int) -> str:
        windows = f', aggregation_strategy="simple", stride={context // 4}' if self.task.tags.mark_entities else ""
        use = f'print(model("Ada Lovelace lived in London."{windows}))'
        return with_pipeline("token-classification", context, use)
