"""Lets a model learn scores of any scale: its last layer is trained in standard units, and saved in the user's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def use_standard_units(layer: nn.Linear, offset: float, scale: float) -> None:
    """From now on the layer's parameters are in units of `scale`, counted from `offset`.

    Its output and its `state_dict` stay in the user's units, so the saved model is a stock one. A layer with no bias
    can't hold an offset.
    """
    assert layer.bias is not None or not offset
    with torch.no_grad():
        layer.weight /= scale
        if layer.bias is not None:
            layer.bias.sub_(offset).div_(scale)
    layer.register_forward_hook(partial(_convert_output, offset, scale))
    layer.register_state_dict_post_hook(partial(_convert_weights, offset, scale))


def _convert_output(offset: float, scale: float, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.float() * scale + offset  # Half precision would lose a score beside its offset.


def _convert_weights(
    offset: float, scale: float, _layer: nn.Module, weights: dict[str, Tensor], prefix: str, _metadata: Any
) -> None:
    weights[f"{prefix}weight"] = weights[f"{prefix}weight"].detach() * scale
    if f"{prefix}bias" in weights:
        weights[f"{prefix}bias"] = weights[f"{prefix}bias"].detach() * scale + offset
