"""Matrix multiplication: torch's own, or through matmuls.cpp in 16-bit integers."""

import ctypes
import platform
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkiln.config.plan import Precision
from lmkiln.models.kernels.build import load_library

_USUAL_ROWS = 64  # A hint for oneDNN's layout, which serves any number.
_LEAST_WIDTH = 64  # An estimate: for narrower layers, such as LoRA's, rounding costs more than it saves.


class Packed(NamedTuple):
    """A product's right side, rounded and laid out as matmuls.cpp reads it."""

    panels: Tensor
    depth: int
    columns: int


class Matmuls:
    """Multiplies with torch."""

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns `beta * addend + alpha * a @ b`, for matrices or stacks of them, with no gradient."""
        if addend is None:
            return torch.matmul(a, b, out=out)
        return (torch.addmm if a.ndim == 2 else torch.baddbmm)(addend, a, b, alpha=alpha, beta=beta, out=out)

    def prepare(self, b: Tensor) -> Tensor | Packed:
        """Returns a matrix in the form that is quickest as the right side of many products."""
        return b

    def multiply_prepared(self, a: Tensor, b: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
        """Returns `a @ b + bias`, where `prepare` made `b`."""
        assert isinstance(b, Tensor)
        return self.multiply(a, b, bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def install(self, model: nn.Module) -> None:
        """Has a stock model's linear layers use these matmuls."""


class PrepackedMatmuls(Matmuls):
    """Keeps weights in oneDNN's own layout, as torch.compile does for a frozen model. It has no backward pass.

    torch's usual matmul lays the weights out anew at each call, which for one short text takes as long as the product.
    """

    @staticmethod
    def is_available() -> bool:
        return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()

    def prepare(self, b: Tensor) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(b.T, _USUAL_ROWS)
        return packed

    def multiply_prepared(self, a: Tensor, b: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, bias, "none", [], "")
        return product


class IntegerMatmuls(Matmuls):
    """Multiplies fp32 tensors by rounding them to 16-bit integers, of which x86 multiplies twice as many at once."""

    def __init__(self) -> None:
        self._library = load_library("matmuls")
        self._library.scratch_bytes.restype = ctypes.c_int64
        self._library.scratch_bytes.argtypes = [ctypes.c_int64] * 3
        self._library.product.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_double] * 2
        self._library.pack.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 4
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        if not (a.numel() and b.numel()):
            return super().multiply(a, b, addend, alpha=alpha, beta=beta, out=out)
        *stack, rows, depth = a.shape
        columns = b.shape[-1]
        out = a.new_empty(*stack, rows, columns) if out is None else out
        a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b))
        added = out if addend is None else addend.contiguous().expand_as(out)
        # The library trusts these.
        assert a.dtype == b.dtype == out.dtype == added.dtype == torch.float32 and a.is_cpu and out.is_contiguous()
        assert len(stack) <= 1 and b.shape == (*stack, depth, columns) and out.shape == (*stack, rows, columns)
        sizes = (stack[0] if stack else 1, rows, columns, depth)
        needed = self._library.scratch_bytes(sizes[0], columns, depth)
        if needed > len(self._scratch):
            self._scratch = torch.empty(needed, dtype=torch.uint8)
        strides = [step for x in (a, b, added) for step in (0, *x.stride())[-3:]]
        self._library.product(
            *(x.data_ptr() for x in (out, self._scratch, a, b)),
            None if addend is None else added.data_ptr(),
            (ctypes.c_int64 * 4)(*sizes),
            (ctypes.c_int64 * 9)(*strides),
            alpha,
            beta,
        )
        return out

    def prepare(self, b: Tensor) -> Packed:
        b = b if 1 in b.stride() else b.contiguous()
        assert b.dtype == torch.float32 and b.is_cpu
        depth, columns = b.shape
        panels = torch.empty(self._library.scratch_bytes(1, columns, depth), dtype=torch.uint8)
        self._library.pack(panels.data_ptr(), b.data_ptr(), depth, columns, *b.stride())
        return Packed(panels, depth, columns)

    def multiply_prepared(self, a: Tensor, b: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
        assert isinstance(b, Packed) and a.shape[1:] == (b.depth,) and a.dtype == torch.float32 and a.is_cpu
        assert bias is None or (bias.shape == (b.columns,) and bias.dtype == a.dtype and bias.is_contiguous())
        a = a if 1 in a.stride() else a.contiguous()
        out = a.new_empty(len(a), b.columns)
        if len(a):
            self._library.product(
                *(x.data_ptr() for x in (out, b.panels, a)),
                None,
                None if bias is None else bias.data_ptr(),
                (ctypes.c_int64 * 4)(1, len(a), b.columns, b.depth),
                (ctypes.c_int64 * 9)(0, *a.stride()),
                1.0,
                1.0,
            )
        return out

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Applies a linear layer. Evaluation, which needs no gradient, stays in fp32."""
        if not torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        function: Any = _Linear
        result: Tensor = function.apply(self, x, weight, bias)
        return result

    def install(self, model: nn.Module) -> None:
        for layer in model.modules():
            replacement = _INTEGER_LAYERS.get(type(layer))
            if replacement and min(layer.get_parameter("weight").shape) >= _LEAST_WIDTH:
                layer.__class__ = replacement


class _IntegerLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return matmuls_for("int16").linear(input, self.weight, self.bias)


class _IntegerConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return matmuls_for("int16").linear(x, self.weight.T, self.bias)


_INTEGER_LAYERS: dict[type, type[nn.Module]] = {nn.Linear: _IntegerLinear, Conv1D: _IntegerConv1D}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matmuls: Matmuls, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matmuls = matmuls
        ctx.save_for_backward(x, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        matmuls.multiply(x.reshape(-1, x.shape[-1]), weight.T, bias, out=out.view(-1, len(weight)))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        multiply = ctx.matmuls.multiply
        _, for_x, for_weight, for_bias = ctx.needs_input_grad
        d_out = d_out.reshape(-1, len(weight))
        flat = x.reshape(-1, x.shape[-1])
        d_weight = None
        if for_weight:  # It is made in the weight's own layout, which saves autograd a copy.
            d_weight = multiply(d_out.T, flat) if weight.is_contiguous() else multiply(flat.T, d_out).T
        d_x = multiply(d_out, weight).view(x.shape) if for_x else None
        return None, d_x, d_weight, d_out.sum(0) if for_bias else None


@cache
def matmuls_for(precision: Precision) -> Matmuls:
    return IntegerMatmuls() if precision == "int16" else Matmuls()
