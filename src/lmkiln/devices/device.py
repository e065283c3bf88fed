"""One interface to a device's speed, memory and random numbers."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import psutil
import torch

from lmkiln.config.plan import Precision
from lmkiln.devices.cuda_graph import Recorder
from lmkiln.util import machine

M = TypeVar("M", bound=torch.nn.Module)
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int16": torch.float32,
}
_STEPS_BETWEEN_TIDYING = 50
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    words = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in words for sign in _OUT_OF_MEMORY)
    )


def moved(model: M, device: torch.device) -> M:
    """Moving to XLA makes a new parameter for each name, which would untie tied weights."""
    names = dict(model.named_parameters(remove_duplicate=False))
    firsts = {id(parameter): name for name, parameter in reversed(names.items())}
    model.to(device)
    for name, parameter in names.items():
        if (first := firsts[id(parameter)]) != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
    return model


class Device:
    traces = False  # Whether work is recorded and then compiled, so that shapes must not vary.
    cores = 1  # That share each batch's rows.

    def __init__(self, name: str, local_ranks: int = 1) -> None:
        self.name, self.torch, self._local_ranks = name, torch.device(name), local_ranks
        self.is_cpu, self._is_cuda = self.torch.type == "cpu", self.torch.type == "cuda"
        # Where a budget is not a time, these stand in for measurements, which would make the plan vary.
        self.nominal_flops = {"cpu": 1e11, "mps": 1e12}.get(self.torch.type, 5e13)
        self.compile_repays_after_seconds = 1200 if self.is_cpu else 120
        self.efficient_batch_tokens = {"cpu": 0, "mps": 8192}.get(self.torch.type, 65536)
        self.largest_micro_batch_tokens = 4096 if self.is_cpu else 65536
        self.compile_gain, self.compile_seconds = (1.6, 20.0) if self._is_cuda else (1.0, 0.0)
        self.wants_few_shapes = not self.is_cpu
        self.keeps_attention_scores = not (self.is_cpu or self._is_cuda)  # It has no fused kernel for training.
        self.can_record = self.sums_during_backward = self._is_cuda
        if self._is_cuda:
            torch.cuda.set_device(self.torch)

    @contextmanager
    def fast_math(self) -> Iterator[None]:
        """TF32 for fp32 products, on cards that have it. And no attention through cuDNN, which spends about a second
        on a plan for each new shape."""
        if not self._is_cuda:
            yield
            return
        backend = torch.backends.cuda
        before = backend.matmul.allow_tf32, backend.cudnn_sdp_enabled()
        backend.matmul.allow_tf32 = True
        backend.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            backend.matmul.allow_tf32 = before[0]
            backend.enable_cudnn_sdp(before[1])

    def recorder(self) -> Recorder:
        return Recorder(self.torch)

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self._is_cuda else machine.processor_name()

    def has_native_bf16(self) -> bool:
        if self._is_cuda:
            return torch.cuda.get_device_capability(self.torch) >= (8, 0)
        # The second call asks the system for the matrix unit, which a virtual machine may list and not grant.
        return self.is_cpu and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()

    def gains_from_int16(self) -> bool:
        """AVX-512 without VNNI multiplies fp32 as fast. Its bf16 beats int16 only on some tasks, and is coarser."""
        if not self.is_cpu or self.has_native_bf16():
            return False
        return torch.backends.cpu.get_cpu_capability() == "AVX2" or torch.cpu._is_vnni_supported()

    def matmul_rate(self, precision: Precision) -> float:
        """FLOP/s, in about 50 ms. Sizes grow only while they are quick: emulated bf16 can be 100 times slower."""
        rate = 0.0
        for size in (128, 256, 512) if self.is_cpu else (256, 1024, 4096):
            matrix = torch.ones(size, size, dtype=DTYPES[precision], device=self.torch)
            with self.fast_math():
                best = min(self._time_product(matrix) for _ in range(4))
            rate = max(rate, 2 * size**3 / best)
            if best > 0.003:
                break
        return rate

    def _time_product(self, matrix: torch.Tensor) -> float:
        self.synchronize()
        started = time.perf_counter()
        product = torch.mm(matrix, matrix.T)  # XLA computes only what is still held.
        self.synchronize()
        del product
        return time.perf_counter() - started

    def end_graph(self) -> None:
        """Where work is recorded, run it."""

    def synchronize(self) -> None:
        if not self.is_cpu:
            torch.get_device_module(self.torch).synchronize()

    def seed(self, seed: int) -> None:
        module = torch.default_generator if self.is_cpu else torch.get_device_module(self.torch)
        module.manual_seed(seed)

    def memory(self) -> int:
        """What tensors may take in all. It ignores other programs, so that the same machine gives the same plan."""
        if self._is_cuda:
            return int(torch.cuda.get_device_properties(self.torch).total_memory) - 2**30
        if self.is_cpu:
            return machine.memory_limit() // self._local_ranks - 2**29  # Python and the libraries.
        return torch.mps.recommended_max_memory()

    def memory_in_use(self) -> int:
        if self._is_cuda:
            return torch.cuda.max_memory_allocated(self.torch)
        return psutil.Process().memory_info().rss if self.is_cpu else torch.mps.driver_allocated_memory()

    def tidy(self, step: int) -> None:
        """Apple's GPU keeps buffers for every shape that it has met."""
        if self.torch.type == "mps" and step % _STEPS_BETWEEN_TIDYING == 0:
            self.release_memory()

    def release_memory(self) -> None:
        if not self.is_cpu:
            torch.get_device_module(self.torch).empty_cache()
