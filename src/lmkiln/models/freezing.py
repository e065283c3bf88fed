"""Leaves a trained model's lowest layers, or whole parts of it, as they are."""

from collections.abc import Iterable
from itertools import takewhile

from torch import nn

from lmkiln.models.builder import Model
from lmkiln.models.compilation import layers_of


def freeze_layers(model: Model, count: int, with_embeddings: bool) -> None:
    """Stops training the lowest `count` layers, and perhaps all that lies below them. It undoes any earlier call."""
    for parameter in getattr(model, "frozen_by_plan", []):
        parameter.requires_grad_()
    model.frozen_by_plan = []
    if not count:
        return
    layers = list(layers_of(model.base_model))
    lowest = [parameter for layer in layers[:count] for parameter in layer.parameters()]
    if with_embeddings:
        lowest += _below_layers(model, layers)
    model.frozen_by_plan = [parameter for parameter in lowest if parameter.requires_grad]
    for parameter in model.frozen_by_plan:
        parameter.requires_grad_(False)


def freeze_parts(model: Model, names: Iterable[str]) -> None:
    """Stops training these too. The embeddings are a part of their own, with any output layer that is tied to them."""
    in_layers = {module for layer in layers_of(model) for module in layer.modules()}
    embeddings = {each.weight for each in model.modules() if isinstance(each, nn.Embedding) and each not in in_layers}
    for name in names:
        part = embeddings
        if name != "embeddings":
            part = set(getattr(model, f"get_{name}")().parameters()) - embeddings
        for parameter in part:
            if parameter.requires_grad:
                model.frozen_by_plan.append(parameter.requires_grad_(False))


def _below_layers(model: Model, layers: list[nn.Module]) -> list[nn.Parameter]:
    """Returns the embeddings and their norms, which transformers registers before the layers."""
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    return list(takewhile(lambda parameter: parameter not in in_layers, model.base_model.parameters()))


def switch_off_dropout(modules: Iterable[nn.Module]) -> None:
    """Sets these modules' dropout to zero, but for adapters'. The config, and so the saved model, keeps its rates."""
    for module in modules:
        for name, child in module.named_modules():
            if isinstance(child, nn.Dropout) and "lora_dropout" not in name:
                child.p = 0.0


def head_modules(model: Model) -> list[nn.Module]:
    """Returns the parts of a model that follow its backbone."""
    return [child for child in model.children() if child is not model.base_model]
