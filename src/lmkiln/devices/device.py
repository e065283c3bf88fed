"""One interface to a device's speed, memory and random numbers."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import psutil
import torch

from lmkiln.config.hardware import Hardware, Kind, kind_of_card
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
_KINDS: dict[str, Kind] = {"cpu": "cpu", "mps": "mps", "xla": "tpu"}
_STEPS_BETWEEN_TIDYING = 50  # Seldom, because the buffers in use must then be made again.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether an error means that memory ran out. Most allocators say so only in their message."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


def moved(model: M, device: torch.device) -> M:
    """Moves a model, and ties its tied weights again: moving to XLA makes a new parameter for each name."""
    names = dict(model.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in reversed(names.items())}
    model.to(device)
    for name, parameter in names.items():
        first_name = first_names[id(parameter)]
        if first_name != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))
    return model


class Device:
    """A CPU, a CUDA GPU or Apple's GPU. `local_ranks` processes share this machine's memory."""

    traces = False  # Whether work is recorded and then compiled, so that shapes must not vary.
    cores = 1  # That share each batch's rows.

    def __init__(self, name: str, local_ranks: int = 1) -> None:
        self.name = name
        self.torch = torch.device(name)
        self.is_cpu = self.torch.type == "cpu"
        self._is_cuda = self.torch.type == "cuda"
        self._local_ranks = local_ranks

        # These are round estimates. They stand in for measurements, which would make the plan vary.
        self.nominal_flops = {"cpu": 1e11, "mps": 1e12}.get(self.torch.type, 5e13)
        self.efficient_batch_tokens = Hardware(_KINDS.get(self.torch.type, "large")).busy_batch
        self.largest_micro_batch_tokens = 4096 if self.is_cpu else 65536
        self.compile_repays_after_seconds = 1200 if self.is_cpu else 120
        # On an H100, compiling took 11 to 20 s and made a small new decoder 2.5 times as fast. Others may gain less.
        self.compile_gain = 2.0 if self._is_cuda else 1.0
        self.compile_seconds = 20.0 if self._is_cuda else 0.0
        # A small card often has a slow processor beside it, as in a notebook, which takes longer to compile.
        if self._is_cuda and kind_of_card(self.describe()) == "large":
            self.compile_repays_after_seconds = 60

        self.wants_few_shapes = not self.is_cpu
        self.keeps_attention_scores = not (self.is_cpu or self._is_cuda)  # It has no fused kernel for training.
        self.can_record = self._is_cuda  # As CUDA graphs.
        self.sums_during_backward = self._is_cuda  # With DDP.
        if self._is_cuda:
            torch.cuda.set_device(self.torch)

    @contextmanager
    def fast_math(self) -> Iterator[None]:
        """Turns on TF32 for fp32 matmuls, and turns off cuDNN's attention, which spends a second on each new shape."""
        if not self._is_cuda:
            yield
            return
        backend = torch.backends.cuda
        allowed_tf32 = backend.matmul.allow_tf32
        allowed_cudnn = backend.cudnn_sdp_enabled()
        backend.matmul.allow_tf32 = True
        backend.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            backend.matmul.allow_tf32 = allowed_tf32
            backend.enable_cudnn_sdp(allowed_cudnn)

    def recorder(self) -> Recorder:
        """Returns a recorder of CUDA graphs."""
        return Recorder(self.torch)

    def describe(self) -> str:
        """Returns the name of the card or the processor."""
        return torch.cuda.get_device_name(self.torch) if self._is_cuda else machine.processor_name()

    def has_native_bf16(self) -> bool:
        """Tells whether the device has a matrix unit for bf16."""
        if self._is_cuda:
            return torch.cuda.get_device_capability(self.torch) >= (8, 0)
        # The public torch.cpu.get_capabilities came with torch 2.11, and torch_xla needs 2.9.
        # The second call asks the system for the matrix unit, which a virtual machine may list and not grant.
        return self.is_cpu and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()

    def gains_from_int16(self) -> bool:
        """Tells whether int16 matmuls are this CPU's best.

        AVX-512 without VNNI multiplies fp32 as fast. Its bf16 beats int16 only on some tasks, and is coarser.
        """
        if not self.is_cpu or self.has_native_bf16():
            return False
        return torch.backends.cpu.get_cpu_capability() == "AVX2" or torch.cpu._is_vnni_supported()

    def matmul_rate(self, precision: Precision) -> float:
        """Measures FLOP/s in about 50 ms. Sizes grow only while quick: emulated bf16 can be 100 times slower."""
        sizes = (128, 256, 512) if self.is_cpu else (256, 1024, 4096)
        rate = 0.0
        for size in sizes:
            matrix = torch.ones(size, size, dtype=DTYPES[precision], device=self.torch)
            with self.fast_math():
                best = min(self._time_matmul(matrix) for _ in range(4))
            rate = max(rate, 2 * size**3 / best)
            if best > 0.003:
                break
        return rate

    def _time_matmul(self, matrix: torch.Tensor) -> float:
        self.synchronize()
        started = time.perf_counter()
        product = torch.mm(matrix, matrix.T)  # XLA computes only what is still held.
        self.synchronize()
        del product
        return time.perf_counter() - started

    def end_graph(self) -> None:
        """Runs the work that has been traced so far. Only XLA traces any."""

    def synchronize(self) -> None:
        if not self.is_cpu:
            torch.get_device_module(self.torch).synchronize()

    def seed(self, seed: int) -> None:
        module = torch.default_generator if self.is_cpu else torch.get_device_module(self.torch)
        module.manual_seed(seed)

    def memory(self) -> int:
        """Returns the bytes that tensors may take. It ignores other programs, so that the plan doesn't vary."""
        if self._is_cuda:
            return int(torch.cuda.get_device_properties(self.torch).total_memory) - 2**30  # CUDA's own context.
        if self.is_cpu:
            return machine.memory_limit() // self._local_ranks - 2**29  # Python and the libraries.
        return torch.mps.recommended_max_memory()

    def memory_in_use(self) -> int:
        if self._is_cuda:
            return torch.cuda.max_memory_allocated(self.torch)
        if self.is_cpu:
            return psutil.Process().memory_info().rss
        return torch.mps.driver_allocated_memory()

    def tidy(self, step: int) -> None:
        """Now and then frees the buffers that Apple's GPU keeps for every shape that it has met."""
        if self.torch.type == "mps" and step % _STEPS_BETWEEN_TIDYING == 0:
            self.release_memory()

    def release_memory(self) -> None:
        """Gives back the memory that torch's allocator has cached."""
        if not self.is_cpu:
            torch.get_device_module(self.torch).empty_cache()
