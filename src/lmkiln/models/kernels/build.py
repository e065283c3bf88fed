"""Builds cpu.cpp with the machine's own compiler, for its own instruction set, and keeps the result."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

from lmkiln.files import cache_folder, staged
from lmkiln.machine import find_compiler

_SOURCE = Path(__file__).with_name("cpu.cpp")
_FLAGS = ["-O3", "-std=c++17", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
_DEADLINE_SECONDS = 300


class BuildError(Exception):
    """The kernels can't be built here. The message says why in one line."""


def _run(command: list[str]) -> bytes:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or [f"status {result.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((x for x in lines if 'error' in x), lines[-1])}")
    return result.stdout


def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    compiler = find_compiler()
    if compiler is None:
        raise BuildError("no C++ compiler was found")
    command = [compiler, *_FLAGS, f"-DSTORED={'bf16' if dtype == torch.bfloat16 else 'float'}"]
    # The predefined macros name the compiler's version and this CPU's features, so machines can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    if b"__AVX512F__" in macros:
        command.append("-mprefer-vector-width=512")
    name = hashlib.sha256(_SOURCE.read_bytes() + macros + " ".join(command).encode()).hexdigest()[:24]
    library = cache_folder() / "kernels" / f"{name}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with staged(library) as staging:
                _run([*command, "-shared", "-fPIC", str(_SOURCE), "-o", str(staging)])
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(str(error)) from error
