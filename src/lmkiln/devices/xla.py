"""TPUs and other XLA devices. One process drives all of a host's cores, and splits each batch's rows between them."""

import os
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.hardware import Hardware
from lmkiln.config.plan import Precision
from lmkiln.devices.device import DTYPES, Device
from lmkiln.devices.selection import is_cluster_job, wasted_allocation
from lmkiln.util import machine
from lmkiln.util.errors import InputError, import_extra

_CPU_WAS_ASKED_FOR = os.environ.get("PJRT_DEVICE") == "CPU"  # Read first, because torch_xla sets it too.


@cache
def _mesh() -> Any:
    """Starts SPMD, and returns a mesh of all this host's cores."""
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
    """Adds attention to XLA's autocast. Otherwise a stock model would give it fp32 queries with bf16 values."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Any, **named: Any) -> Any:
        dtype = torch.get_autocast_dtype("xla")
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype)
        with torch.autocast("xla", dtype, enabled=False):
            attention = torch.ops.aten.scaled_dot_product_attention
            return attention(query.to(dtype), key.to(dtype), value.to(dtype), mask, *rest, **named)

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attend, "AutocastXLA")
    return library  # The rule lasts as long as the cache holds this.


def missing_tpu_problem() -> str | None:
    """Returns a notice if torch_xla has taken the CPU unasked, for lack of a TPU. On a cluster, it raises."""
    from torch_xla import runtime

    if runtime.device_type() != "CPU" or _CPU_WAS_ASKED_FOR:
        return None
    problem = "torch_xla found no TPU, and runs on the CPU. Install lmkiln[xla] on a TPU host, and check PJRT_DEVICE."
    if is_cluster_job():
        raise wasted_allocation(problem)
    return problem


def split_rows(tensor: Tensor) -> Tensor:
    """Shards a batch's rows between the cores, if they divide evenly."""
    from torch_xla.distributed import spmd

    if tensor.ndim == 2 and _mesh().size() > 1 and len(tensor) % _mesh().size() == 0:
        spmd.mark_sharding(tensor, _mesh(), ("rows", None))
    return tensor


class XlaDevice(Device):
    """All the XLA cores of one host, as one device."""

    traces = True

    def __init__(self) -> None:
        self.cores = _mesh().size()
        super().__init__("xla")
        _autocast_attention()
        import torch_xla

        self._library = torch_xla
        self._kind = torch_xla.runtime.device_type()
        self.torch = torch_xla.device()
        if self._kind == "CPU":
            self.nominal_flops = 1e11
            self.efficient_batch_tokens = Hardware("cpu").busy_batch
        self.largest_micro_batch_tokens = 16384 * self.cores  # An estimate: no TPU has been measured.

    def describe(self) -> str:
        return f"{self.cores} x XLA {self._kind}"

    def has_native_bf16(self) -> bool:
        return bool(self._kind == "TPU")

    def matmul_rate(self, precision: Precision) -> float:
        size = 256 if self._kind == "CPU" else 4096
        matrix = torch.ones(size, size, dtype=DTYPES[precision]).to(self.torch)
        return 2 * size**3 / min(self._time_matmul(matrix) for _ in range(4))

    def end_graph(self) -> None:
        self._library.sync()

    def synchronize(self) -> None:
        self._library.sync(wait=True)

    def seed(self, seed: int) -> None:
        self._library.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def memory(self) -> int:
        """Returns an estimate for one core, which holds the whole model. SPMD doesn't report it."""
        return 15 * 2**30 if self._kind == "TPU" else machine.memory_limit() - 2**30

    def memory_in_use(self) -> int:
        return 0

    def release_memory(self) -> None:
        pass
