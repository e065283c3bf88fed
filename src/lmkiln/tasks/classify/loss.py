"""A classifier's summed loss, through the stock model's forward pass or lmkiln's faster one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.bert import FastEncoder
from lmkiln.models.forward.distillation import Head, Teacher, mixed_cross_entropy
from lmkiln.models.forward.frozen_below import FrozenBelow
from lmkiln.models.forward.inputs import Inputs
from lmkiln.models.forward.objective import Objective


def summed_loss(logits: Tensor, labels: Tensor, deviation: float = 1.0) -> Tensor:
    """Returns the loss, summed over the rows. The shapes tell the kind of label, as a published config may not.

    It is the cross-entropy for a class, the sum of each class's binary cross-entropy for several labels, and for a
    score the squared error in units of `deviation`. A row that only pads has NO_TARGET or NaN for its labels.
    """
    if labels.ndim == 2:
        losses = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none")
        return (losses * (labels == labels)).sum()
    if logits.shape[1] > 1:
        return F.cross_entropy(logits, labels, reduction="sum")
    errors = (logits[:, 0] - labels.nan_to_num()) * (labels == labels)
    return (errors / deviation).square().sum()


class ClassifierLoss(Objective):
    """Calls the stock model, and gives the `summed_loss` of its logits."""

    minds_packing = False

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self._deviation: float = getattr(model.config, "score_deviation", None) or 1.0
        self._takes_types = (getattr(model.config, "type_vocab_size", None) or 0) > 1
        self._gives: tuple[nn.Module, bool] | None = None

    def loss(self, inputs: Inputs) -> Tensor:
        return summed_loss(self._logits(inputs), inputs["labels"], self._deviation)

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        return self._logits(inputs), lambda logits: logits

    def distilled_loss(self, batch: Batch, teacher: Teacher) -> Tensor:
        """The teacher's classes are matched with the student's by name."""
        inputs = self.inputs(batch)
        logits = self._logits(inputs)
        labels = inputs["labels"]
        taught, _ = teacher.states_and_head(batch)
        if labels.ndim == 1 and logits.shape[1] == 1:
            return summed_loss(logits, labels.lerp(taught[:, 0].to(labels), teacher.weight), self._deviation)
        numbers = {name: number for number, name in teacher.objective.model.config.id2label.items()}
        taught = taught[:, [numbers[name] for _, name in sorted(self.model.config.id2label.items())]]
        if labels.ndim == 2:
            return summed_loss(logits, labels.lerp(taught.sigmoid().to(labels), teacher.weight))
        return mixed_cross_entropy(logits, labels, taught.softmax(1), teacher.weight)

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = self.inputs(batch)
        if self._gives:
            return torch.zeros(()), self._features(inputs, *self._gives)
        logits = self._logits(inputs)
        return summed_loss(logits, inputs["labels"], self._deviation), logits

    @contextmanager
    def giving_inputs_of(self, layer: nn.Module, with_means: bool) -> Iterator[None]:
        """Inside the block, `eval_step` gives each row's input to this layer, and perhaps its mean state."""
        self._gives = (layer, with_means)
        try:
            yield
        finally:
            self._gives = None

    @torch.no_grad()
    def through_head(self, states: Tensor, first: nn.Module, last: nn.Module) -> Tensor:
        """Returns the input of the head's `last` layer, when its `first` is fed these states.

        Each family has its own operations between the two, so the stock model is called, on a token that plays no part.
        """
        device = self.model.device
        token = torch.full((1, 1), getattr(self.model.config, "eos_token_id", None) or 0, device=device)
        with (
            first.register_forward_pre_hook(lambda *_: states.to(device)),
            _inputs_of(last) as seen,
            self._stock_pass(),
        ):
            self.model(input_ids=token)
        return seen[0].float()

    def _features(self, inputs: Inputs, layer: nn.Module, with_means: bool) -> Tensor:
        is_real = inputs["attention_mask"]
        states: list[Tensor] = []
        backbone = self.model.base_model
        with _inputs_of(layer) as seen, backbone.register_forward_hook(lambda *call: states.append(call[-1][0])):
            self._logits(inputs)
        features = seen[0].float()
        if features.ndim == 3:  # A decoder gives logits for every token, and takes those of the last.
            features = features[torch.arange(len(features)), is_real.sum(1) - 1]
        return torch.cat([features, _mean(states[0], is_real)], 1) if with_means else features

    def _logits(self, inputs: Inputs) -> Tensor:
        names = ["input_ids", "attention_mask"]
        if self._takes_types:
            names.append("token_type_ids")
        with self._stock_pass():
            logits: Tensor = self.model(**{name: inputs[name] for name in names}).logits
        return logits.float()


class FastClassifierLoss(ClassifierLoss):
    """Runs a BERT-like model with no padding, and its last layer for the first token alone."""

    def __init__(self, model: Model, setup: Setup, encoder: FastEncoder, frozen_layers: int) -> None:
        super().__init__(model, setup)
        self._encoder = encoder
        self._backbone = FrozenBelow(model, encoder, frozen_layers)

    def keep_states_of(self, batches: Iterable[Batch]) -> None:
        self._backbone.keep_states_of(batches)

    def _features(self, inputs: Inputs, layer: nn.Module, with_means: bool) -> Tensor:
        packing = self._backbone.packing(inputs.batch)
        states = self._backbone.states(inputs.batch, packing, first_token_only=not with_means)
        with _inputs_of(layer) as seen:
            self._encoder.classify(packing.firsts(states) if with_means else states)
        features = seen[0].float()
        return torch.cat([features, _mean(packing.padded(states), packing.is_real)], 1) if with_means else features

    def _logits(self, inputs: Inputs) -> Tensor:
        packing = self._backbone.packing(inputs.batch)
        return self._encoder.classify(self._backbone.states(inputs.batch, packing, first_token_only=True))


@contextmanager
def _inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list that collects what the layer is fed inside the block."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        yield seen


def _mean(states: Tensor, is_real: Tensor) -> Tensor:
    return (states.float() * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True).clamp(min=1)
