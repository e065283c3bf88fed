"""TPUs and other XLA devices. One process drives all of a host's cores, and splits each batch's rows between them."""

import os
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Precision
from lmkiln.devices.device import DTYPES, Device
from lmkiln.devices.selection import is_cluster_job, wasted_allocation
from lmkiln.util import machine
from lmkiln.util.errors import InputError, import_extra

_CPU_WAS_ASKED_FOR = os.environ.get("PJRT_DEVICE") == "CPU"  # Read first, because torch_xla sets it too.


@cache
def _mesh() -> Any:
    import_extra("torch_xla", "xla", "--device xla")
    from torch_xla import runtime
    from torch_xla.distributed import spmd

    runtime.use_spmd()
    cores = runtime.global_runtime_device_count()
    if cores != runtime.addressable_runtime_device_count():
        raise InputError("This TPU spans several hosts, and lmkiln can use only one. Choose a single-host TPU.")
    return spmd.Mesh(np.arange(cores), (cores,), ("rows",))


@cache
def _autocast_attention() -> torch.library.Library:
    """XLA's autocast leaves attention out, so a stock model would give it rotated fp32 queries with bf16 values."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Any, **named: Any) -> Any:
        dtype = torch.get_autocast_dtype("xla")
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        with torch.autocast("xla", dtype, enabled=False):
            attention = torch.ops.aten.scaled_dot_product_attention
            return attention(query.to(dtype), key.to(dtype), value.to(dtype), mask, *rest, **named)

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attend, "AutocastXLA")
    return library  # The rule lasts as long as the cache holds this.


def missing_tpu_problem() -> str | None:
    """torch_xla takes the CPU when it finds nothing better. On a cluster that is an error, unless it was asked for."""
    from torch_xla import runtime

    if runtime.device_type() != "CPU" or _CPU_WAS_ASKED_FOR:
        return None
    problem = "torch_xla found no TPU, and runs on the CPU. Install lmkiln[xla] on a TPU host, and check PJRT_DEVICE."
    if is_cluster_job():
        raise wasted_allocation(problem)
    return problem


def split_rows(tensor: Tensor) -> Tensor:
    from torch_xla.distributed import spmd

    if tensor.ndim == 2 and _mesh().size() > 1 and len(tensor) % _mesh().size() == 0:
        spmd.mark_sharding(tensor, _mesh(), ("rows", None))
    return tensor


class XlaDevice(Device):
    traces = True

    def __init__(self) -> None:
        self.cores = _mesh().size()
        super().__init__("xla")
        _autocast_attention()
        import torch_xla

        self._library, self._kind = torch_xla, torch_xla.runtime.device_type()
        self.torch = torch_xla.device()
        if self._kind == "CPU":
            self.nominal_flops, self.efficient_batch_tokens = 1e11, 0
        self.largest_micro_batch_tokens = 16384 * self.cores

    def describe(self) -> str:
        return f"{self.cores} x XLA {self._kind}"

    def has_native_bf16(self) -> bool:
        return bool(self._kind == "TPU")

    def matmul_rate(self, precision: Precision) -> float:
        size = 256 if self._kind == "CPU" else 4096
        matrix = torch.ones(size, size, dtype=DTYPES[precision]).to(self.torch)
        return 2 * size**3 / min(self._time_product(matrix) for _ in range(4))

    def end_graph(self) -> None:
        self._library.sync()

    def synchronize(self) -> None:
        self._library.sync(wait=True)

    def seed(self, seed: int) -> None:
        self._library.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def memory(self) -> int:
        """Of one core, which holds the whole model. SPMD doesn't report it."""
        return 15 * 2**30 if self._kind == "TPU" else machine.memory_limit() - 2**30

    def memory_in_use(self) -> int:
        return 0

    def release_memory(self) -> None:
        pass
