"""What keeps code from being compiled for a device, and what would help on this system. No torch here."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec

from lmkiln.util import machine

_OLDEST_FOR_TRITON = (7, 0)  # The compute capability below which torch.compile refuses a GPU.


@dataclass(frozen=True)
class Obstacle:
    """Why code can't be compiled, and what would help."""

    reason: str
    remedy: str | None = None  # None where nothing that the user can install would help.


def compile_obstacle(device: str, capability: tuple[int, int] | None = None) -> Obstacle | None:
    """Returns what keeps code from being compiled for the device, if anything. `capability` is an NVIDIA GPU's."""
    if device == "xla":
        return Obstacle("XLA compiles each step itself")
    if device == "mps":
        return Obstacle("torch.compile is not reliable on Apple's GPU")
    if device.startswith("cuda"):
        return _triton_obstacle(capability)
    if not machine.find_compiler():
        return Obstacle("no C++ compiler was found", cpu_compiler_remedy())
    return None


def _triton_obstacle(capability: tuple[int, int] | None) -> Obstacle | None:
    if capability and capability < _OLDEST_FOR_TRITON:
        return Obstacle("this GPU is too old for Triton, which torch.compile needs")
    has_triton = find_spec("triton") is not None
    if sys.platform == "win32":
        remedy = "Install the triton-windows package that fits your torch, or train under WSL 2."
        return None if has_triton else Obstacle("torch comes without Triton on Windows", remedy)
    if not has_triton:
        return Obstacle("Triton is not installed", "Reinstall torch with its dependencies, which include Triton.")
    if not machine.find_compiler():
        return Obstacle("no compiler was found, and Triton needs one", "Install g++.")
    return None


def cpu_compiler_remedy() -> str | None:
    """Returns how to get a compiler for the CPU kernels on this system, if there is a way.

    Neither Apple's compiler, which is also what `g++` runs on a Mac, nor Microsoft's can build them.
    """
    if sys.platform == "darwin":
        return None
    if sys.platform == "win32":
        return "Train under WSL 2, where the kernels can be built."
    return "Install g++, or set CXX to a C++ compiler with OpenMP."
