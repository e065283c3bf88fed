"""Linear layers that share an input, as one matmul. Frozen weights are converted once, and adapters are added."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.devices.device import DTYPES
from lmkiln.models import frozen, lora
from lmkiln.models.kernels.matmuls import Matmuls, Packed, PrepackedMatmuls, matmuls_for
from lmkiln.models.kernels.reference import apply
from lmkiln.util import machine

_MOST_MEMORY_FOR_COPIES = 1 / 8  # Of the machine's. An estimate of what a run can spare for speed alone.


def copy_bytes(frozen_parameters: int, setup: Setup) -> int:
    """Returns the most that a rank keeps in converted copies of frozen matrices. It is 0 if it converts at each use.

    The numbers are the same either way. An accelerator converts quickly, and has no memory to spare.
    """
    if setup.device != "cpu" or setup.is_sharded:
        return 0
    needed = frozen_parameters * DTYPES[setup.precision].itemsize  # int16 has two copies, each of half that size.
    return needed if needed * setup.processes <= _MOST_MEMORY_FOR_COPIES * machine.memory_limit() else 0


def _joined(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (torch.cat([*tensors]) if len(tensors) > 1 else tensors[0]).to(dtype)


class FrozenMatrix:
    """Multiplies by frozen weights that are stacked, in the precision and layout that the matmuls want."""

    def __init__(self, weights: Sequence[Tensor], matmuls: Matmuls, dtype: torch.dtype, keeps_copies: bool) -> None:
        self._weights = weights
        self._matmuls = matmuls
        self._dtype = dtype
        self._keeps_copies = keeps_copies
        self._copies: dict[bool, Tensor | Packed] = {}

    def keeping_copies(self) -> "FrozenMatrix":
        """Returns one that converts only once, for several products in a row."""
        return self if self._keeps_copies else FrozenMatrix(self._weights, self._matmuls, self._dtype, True)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns `x @ weight.T + bias`."""
        return self._matmuls.multiply_prepared(x, self._prepared(is_transposed=True), bias)

    def backward(self, d_out: Tensor) -> Tensor:
        """Returns `d_out @ weight`."""
        return self._matmuls.multiply_prepared(d_out, self._prepared(is_transposed=False))

    def _prepared(self, is_transposed: bool) -> Tensor | Packed:
        if is_transposed in self._copies:
            return self._copies[is_transposed]
        other = self._copies.get(not is_transposed)
        if isinstance(other, Tensor):  # One copy serves torch for both directions.
            return other.T
        weight = _joined(self._weights, self._dtype)
        prepared = self._matmuls.prepare(weight.T if is_transposed else weight)
        if self._keeps_copies:
            self._copies[is_transposed] = prepared
        return prepared


class Projector:
    """Applies a model's linear layers, which may have adapters, and whose frozen weights may be in any precision."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        self._matmuls = matmuls_for(setup.precision)
        self._dtype = DTYPES[setup.precision]
        self._keeps_copies = copy_bytes(sum(each.numel() for each in model.parameters()), setup) > 0
        is_only_used = not any(each.requires_grad for each in model.parameters())
        if is_only_used and self._keeps_copies and setup.precision == "fp32" and PrepackedMatmuls.is_available():
            self._matmuls = PrepackedMatmuls()
        self._kept: dict[tuple[int, ...], tuple[list[tuple[int, int]], FrozenMatrix]] = {}

    def __call__(self, hidden: Tensor, *linears: Any) -> Tensor:
        """Applies layers to the same [tokens, features], and returns their outputs side by side."""
        hidden = hidden.to(self._dtype)
        output = self._without_adapters(hidden, [getattr(linear, "base_layer", linear) for linear in linears])
        adapted = [linear for linear in linears if hasattr(linear, "lora_A")]
        if not adapted:
            return output
        dropout = adapted[0].lora_dropout["default"]
        if not hidden.is_cpu or torch.compiler.is_compiling() or (dropout.training and isinstance(dropout, nn.Dropout)):
            return lora.with_adapters(output, hidden, linears)
        return _with_adapters_in_place(output, hidden, linears, self._matmuls)

    def frozen(self, *weights: Tensor) -> FrozenMatrix | None:
        """Returns these weights as one matrix, or None if any of them is trained."""
        key = tuple(map(id, weights))
        if any(weight.requires_grad for weight in weights):
            self._kept.pop(key, None)
            return None
        if not self._keeps_copies:
            return FrozenMatrix(weights, self._matmuls, self._dtype, keeps_copies=False)
        state = [(weight.data_ptr(), weight._version) for weight in weights]  # Loading other values changes this.
        if key not in self._kept or self._kept[key][0] != state:
            self._kept[key] = (state, FrozenMatrix(weights, self._matmuls, self._dtype, keeps_copies=True))
        return self._kept[key][1]

    def _without_adapters(self, hidden: Tensor, bases: list[Any]) -> Tensor:
        weights = [frozen.stored(base) for base in bases]
        if frozen.is_compact(bases[0]) and (torch.compiler.is_compiling() or not weights[0].is_floating_point()):
            return torch.cat([frozen.linear(base, hidden, self._matmuls) for base in bases], 1)
        biases = [base.bias for base in bases if base.bias is not None]
        bias = _joined(biases, self._dtype) if biases else None
        if torch.compiler.is_compiling():
            if weights[0].requires_grad:
                return F.linear(hidden, _joined(weights, self._dtype), bias)
            # Joined, a copy of every frozen weight would be kept for the backward pass.
            output = torch.cat([F.linear(hidden, weight.to(self._dtype)) for weight in weights], 1)
            return output if bias is None else output + bias
        if matrix := self.frozen(*weights):
            result: Tensor = apply(_FrozenLinear, matrix, hidden, bias)
            return result
        weight = _joined(weights, self._dtype)
        if torch.is_grad_enabled():
            return self._matmuls.linear(hidden, weight, bias)
        return self._matmuls.multiply(hidden, weight.T, bias)


class _FrozenLinear(torch.autograd.Function):
    """Keeps neither its input nor a converted weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: FrozenMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        return matrix.forward(x, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _, for_x, for_bias = ctx.needs_input_grad
        return None, ctx.matrix.backward(d_out) if for_x else None, d_out.sum(0) if for_bias else None


def _with_adapters_in_place(output: Tensor, hidden: Tensor, linears: Sequence[Any], matmuls: Matmuls) -> Tensor:
    """Does what `lora.with_adapters` does, with the fewest operations and copies, which is what a CPU wants."""
    downs = []
    ups: list[Tensor] = []
    blocks = []
    start = 0
    for linear in linears:
        if hasattr(linear, "lora_A"):
            rank = linear.r["default"]
            ranks = slice(len(ups) * rank, (len(ups) + 1) * rank)
            blocks.append((slice(start, start + linear.out_features), ranks))
            downs.append(linear.lora_A["default"].weight)
            ups.append(linear.lora_B["default"].weight.to(hidden.dtype))
            scale = linear.scaling["default"]  # Every adapter of a run has the same.
        start += linear.out_features
    result: Tensor = apply(_Adapters, matmuls, output, hidden, blocks, scale, _joined(downs, hidden.dtype), *ups)
    return result


class _Adapters(torch.autograd.Function):
    """Adds the adapters' products to the output. `blocks` says where each of `ups` lies in one wider matrix."""

    @staticmethod
    def forward(
        ctx: Any,
        matmuls: Matmuls,
        output: Tensor,
        x: Tensor,
        blocks: list[tuple[slice, slice]],
        scale: float,
        down: Tensor,
        *ups: Tensor,
    ) -> Tensor:
        up = down.new_zeros(output.shape[1], len(down))
        for block, each in zip(blocks, ups, strict=True):
            up[block] = each
        narrow = matmuls.multiply(x, down.T)
        matmuls.multiply(narrow, up.T, output, alpha=scale, out=output)
        ctx.settings = (matmuls, blocks, scale)
        ctx.mark_dirty(output)
        ctx.save_for_backward(x, narrow, down, up)
        return output

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, down, up = ctx.saved_tensors
        matmuls, blocks, scale = ctx.settings
        d_narrow = matmuls.multiply(d_out, up).mul_(scale)
        d_up = matmuls.multiply(d_out.T, narrow).mul_(scale)
        d_down = matmuls.multiply(d_narrow.T, x)
        d_x = matmuls.multiply(d_narrow, down) if ctx.needs_input_grad[2] else None
        return None, d_out, d_x, None, None, d_down, *(d_up[block] for block in blocks)
