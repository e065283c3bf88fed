"""Puts a calibration into a classifier's last layer, so that the saved model needs no code for it."""

import torch

from lmkiln.distributed.fsdp import is_sharded
from lmkiln.models.builder import Model, output_layer
from lmkiln.tasks.base import Metrics


@torch.no_grad()
def calibrate_output_layer(model: Model, scale: float, cuts: list[float] | None, loss: float) -> Metrics:
    """Makes the layer give `scale * (logits - cuts)`, and returns the validation `loss` that this leads to.

    A label's cut is the logit above which it is given, so afterwards each label's threshold is a probability of 0.5.
    A layer with no bias can't be shifted. Its thresholds go in the config.
    """
    layer = output_layer(model)
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.mul_(scale)
    if cuts is None:
        return {"loss": loss}
    shifts = scale * torch.tensor(cuts)
    if layer.bias is None:
        names = [model.config.id2label[number] for number in range(len(cuts))]
        model.config.label_thresholds = dict(zip(names, shifts.double().sigmoid().tolist(), strict=True))
    elif is_sharded(layer.bias):
        from torch.distributed.tensor import distribute_tensor

        layer.bias.sub_(distribute_tensor(shifts, layer.bias.device_mesh, layer.bias.placements))
    else:
        layer.bias.sub_(shifts.to(layer.bias.device))
    return {"loss": loss}
