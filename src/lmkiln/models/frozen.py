"""Holds frozen matrices in less memory than fp32: in the base model's own precision, or in 4 bits.

A matrix that is held so is called compact. It is widened for each use, to autocast's type or else to fp32, and the
wide copy is not kept for the backward pass. Vectors and all that is trained stay fp32.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkiln.config.plan import Storage
from lmkiln.models.activation_checkpoints import recomputed
from lmkiln.models.kernels.matmuls import Matmuls
from lmkiln.util.errors import import_extra

_BLOCK = 64  # So many weights share one fp32 scale, as in QLoRA (Dettmers et al., 2023).
_SAMPLED_WEIGHTS = 64  # From each frozen tensor. Hashing all of a large base model would slow every start.
BYTES: dict[Storage, float] = {"fp32": 4, "bf16": 2, "fp16": 2, "nf4": 0.5 + 4 / _BLOCK}


def matrices(model: Any) -> Iterator[tuple[nn.Module, str]]:
    """Yields the owner and the name of each parameter that can be compact, which is nearly all of a model's size."""
    for name, module in model.named_modules():
        is_router = "router" in name or name.endswith(".gate")  # Rounding there would send tokens to other experts.
        if is_router or ".lora_" in name:
            continue
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
            yield module, "weight"
        elif name.endswith("experts"):
            yield from ((module, each) for each, stack in module.named_parameters(recurse=False) if stack.ndim == 3)


def is_table(model: Any, module: nn.Module) -> bool:
    """Tells whether a module is an embedding or the vocabulary's output layer. Those are never held in 4 bits."""
    return isinstance(module, nn.Embedding) or module is model.get_output_embeddings()


def stored(module: nn.Module, name: str = "weight") -> Any:
    """Returns a parameter as it is held. The attribute of that name may be a wide copy."""
    return module._parameters[name]


def is_compact(module: nn.Module) -> bool:
    """Tells whether a linear layer's weight is widened for each use. If so, keeping a copy defeats the purpose."""
    return isinstance(module, _CompactLinear)


def samples_of(parameter: Tensor) -> list[float]:
    """Returns some of a frozen parameter's values as the base model has them, however it is held."""
    if hasattr(parameter, "samples"):
        return list(parameter.samples)
    return parameter.flatten()[:: parameter.numel() // _SAMPLED_WEIGHTS + 1].tolist()


def widen_all_but_frozen_matrices(model: Any, also: Any = ()) -> None:
    """Makes fp32 all that can't be compact, and the parameters in `also`."""
    staying = {stored(module, name) for module, name in matrices(model)} - set(also)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in staying:
            tensor.data = tensor.data.float()


@torch.no_grad()
def hold(model: Any, storage: Storage, device: torch.device) -> None:
    """Gives each matrix its final form on the device, one at a time, so that no second copy of the model is made.

    Until then they are views of the base model's files, and take no memory of the process's own.
    """
    for module, name in list(matrices(model)):
        parameter = stored(module, name)
        if parameter.requires_grad or storage == "fp32":
            parameter.data = parameter.data.float()
        elif storage == "nf4" and not is_table(model, module):
            _quantize(module, name, device)
        elif storage == "nf4" and device.type == "cpu":
            parameter.data = parameter.data.clone()  # One view would keep the whole file mapped.
        if stored(module, name).dtype != torch.float32:
            _widen_on_use(model, module)


def _quantize(module: nn.Module, name: str, device: torch.device) -> None:
    """Rounds a parameter to NormalFloat4. Its scales and its shape become attributes of it."""
    bitsandbytes = import_extra("bitsandbytes", "qlora", "--lora.bits 4")
    wide = stored(module, name)
    if wide.dtype == torch.uint8:
        return
    codes, state = bitsandbytes.functional.quantize_4bit(wide.to(device), blocksize=_BLOCK, quant_type="nf4")
    rounded: Any = nn.Parameter(codes, requires_grad=False)
    rounded.scales = state.absmax  # As a buffer, DDP would send it to every rank for every pass.
    rounded.wide_shape = list(wide.shape)
    rounded.samples = samples_of(wide)
    module._parameters[name] = rounded


def widened(module: nn.Module, dtype: torch.dtype, name: str = "weight") -> Tensor:
    """Returns a compact parameter's values in this type."""
    held = stored(module, name)
    if held.dtype == torch.uint8:  # This is the operator beneath dequantize_4bit, which can't be given a type.
        held = torch.ops.bitsandbytes.dequantize_4bit(held, held.scales, _BLOCK, "nf4", held.wide_shape, dtype)
    wide: Tensor = held.to(dtype)
    return wide


def linear(module: Any, x: Tensor, matmuls: Matmuls | None = None) -> Tensor:
    """Applies a compact linear layer, in the precision of `x`."""
    if torch.is_grad_enabled() and x.requires_grad and stored(module).dtype != x.dtype:
        function: Any = _Product
        product: Tensor = function.apply(x, module, matmuls or Matmuls())
    else:
        product = F.linear(x, _matrix(module, x.dtype))
    return product if module.bias is None else product + module.bias.to(x.dtype)


def _matrix(module: nn.Module, dtype: torch.dtype) -> Tensor:
    """Returns a linear layer's weight as [outputs, inputs]. GPT-2's layers have theirs the other way round."""
    return widened(module, dtype).T if isinstance(module, Conv1D) else widened(module, dtype)


class _Product(torch.autograd.Function):
    """Multiplies by a compact matrix, which the backward pass widens again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: nn.Module, matmuls: Matmuls) -> Tensor:
        ctx.module = module
        ctx.matmuls = matmuls
        output = matmuls.multiply(x.reshape(-1, x.shape[-1]), _matrix(module, x.dtype).T)
        return output.view(*x.shape[:-1], output.shape[1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_x = ctx.matmuls.multiply(d_out.reshape(-1, d_out.shape[-1]), _matrix(ctx.module, d_out.dtype))
        return d_x.unflatten(0, d_out.shape[:-1]), None, None


def _working_type(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class _CompactLinear(nn.Module):
    """Goes in front of a stock linear layer's class."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(self, x.to(_working_type(x.device)))


class _WideWeight(nn.Module):
    """Serves the stock models that read a layer's weight without calling the layer, as Mamba's do."""

    @property
    def weight(self) -> Any:
        parameter = stored(self)
        if hasattr(parameter, "to_local"):  # FSDP looks for its own shard here.
            return parameter
        return widened(self, _working_type(parameter.device))


@cache
def _compact_class(stock: type, is_output: bool) -> type:
    """The output layer's weight stays as it is, since it may be tied, and its loss converts it anyway."""
    bases = (_CompactLinear, stock) if is_output else (_CompactLinear, _WideWeight, stock)
    return type(stock.__name__, bases, {})


def _widen_on_use(model: Any, module: Any) -> None:
    """Changes a module whose matrices are compact, so that it computes what it would with fp32 ones."""
    if isinstance(module, nn.Embedding):
        module.register_forward_hook(_as_fp32)
    elif not isinstance(module, nn.Linear | Conv1D):
        module.forward = partial(_run_experts, module)
    elif not is_compact(module):
        stock: type = type(module)
        module.__class__ = _compact_class(stock, is_table(model, module))


def _as_fp32(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def _run_experts(module: nn.Module, x: Tensor, *arguments: Any, **named: Any) -> Any:
    """Runs a stack of experts. If that takes wide copies, the backward pass runs it again instead of keeping them."""
    dtype = _working_type(x.device)
    stacks = [name for name, stack in module.named_parameters(recurse=False) if stack.dtype != torch.float32]

    def run(*inputs: Any) -> Any:
        vars(module).update({name: widened(module, dtype, name) for name in stacks})
        try:
            return type(module).forward(module, *inputs, **named)
        finally:
            for name in stacks:
                del vars(module)[name]

    if torch.is_grad_enabled() and any(stored(module, name).dtype != dtype for name in stacks):
        return recomputed(run, x, *arguments)
    return run(x, *arguments)
