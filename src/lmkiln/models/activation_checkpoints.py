"""Activation checkpointing on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function, keeping only its arguments for the backward pass, which calls it again."""
    device = next((each.device for each in arguments if isinstance(each, torch.Tensor)), None)
    if device is None or device.type != "xla":
        return checkpoint(function, *arguments, use_reentrant=False)
    # torch's can't save XLA's random state, nor keep XLA's compiler from merging the two calls.
    from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

    # This one skips the backward pass unless an argument needs a gradient, and over frozen weights none may.
    anchor = torch.zeros((), device=device, requires_grad=True)
    return xla_checkpoint(lambda _, *rest: function(*rest), anchor, *arguments, use_reentrant=True)
