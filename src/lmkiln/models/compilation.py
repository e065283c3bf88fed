"""torch.compile for a piece of a model, so that one graph serves every layer and every batch shape."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

# Without this option, which came with torch 2.11, a norm is compiled again when the tokens pass a threshold.
_SAME_KERNELS = "triton.mix_order_reduction_non_strict_mode"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function compiled for any number of rows of any length.

    Widths and Python numbers stay constants, which makes for faster kernels.
    """
    options: dict[str, Any] = {_SAME_KERNELS: True} if _SAME_KERNELS in torch._inductor.list_options() else {}
    fast = torch.compile(function, dynamic=False, options=options)

    def call(*arguments: Any, **named: Any) -> Any:
        for tensor in _tensors([*arguments, *named.values()]):
            has_width = tensor.is_floating_point() and tensor.ndim < 4  # Four dimensions are an attention mask's.
            for dimension in range(tensor.ndim - 1 if has_width else tensor.ndim):
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return fast(*arguments, **named)

    return call


def stance(name: str, is_compiled: bool) -> AbstractContextManager[Any]:
    """Sets torch.compiler's stance, unless nothing is compiled: importing the compiler takes seconds."""
    return torch.compiler.set_stance(name) if is_compiled else nullcontext()


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yields the tensors, other than parameters, in nested lists and tuples."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields a model's layers, which are the members of its outermost lists of modules."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        else:
            yield from layers_of(child)
