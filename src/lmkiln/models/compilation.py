"""torch.compile for a piece of a model, so that one graph serves every layer and every batch shape."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

# Without this option, which came with torch 2.11, a norm is compiled again when the tokens pass a threshold.
_SAME_KERNELS = "triton.mix_order_reduction_non_strict_mode"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rows and lengths may vary. Widths and Python numbers stay constants, which makes for faster kernels."""
    options: dict[str, Any] = {_SAME_KERNELS: True} if _SAME_KERNELS in torch._inductor.list_options() else {}
    fast = torch.compile(function, dynamic=False, options=options)

    def call(*arguments: Any, **named: Any) -> Any:
        for tensor in _tensors([*arguments, *named.values()]):
            has_width = tensor.is_floating_point() and tensor.ndim < 4  # Four dimensions are an attention mask's.
            for dimension in range(tensor.ndim - has_width):
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return fast(*arguments, **named)

    return call


def stance(name: str, is_compiled: bool) -> AbstractContextManager[Any]:
    """torch.compiler.set_stance, which a run that compiles nothing needn't spend seconds importing."""
    return torch.compiler.set_stance(name) if is_compiled else nullcontext()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of a model's outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)
