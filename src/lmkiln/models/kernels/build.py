"""Builds the C++ files with the machine's own compiler, for its own instruction set, and keeps the result."""

import ctypes
import hashlib
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from lmkiln.util.files import cache_folder, staged
from lmkiln.util.machine import find_compiler

_FLAGS = ["-O3", "-std=c++17", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
_DEADLINE_SECONDS = 300
_CHECKSUM_BYTES = 32
_BUILDING = threading.Lock()


class BuildError(Exception):
    """The kernels can't be built here. The message says why in one line."""


def _run(command: list[str]) -> bytes:
    """Runs the compiler, and returns its standard output."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or [f"status {result.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((x for x in lines if 'error' in x), lines[-1])}")
    return result.stdout


def build_in_background() -> None:
    """Starts building in the background. Importing torch keeps one core busy for longer than this takes on another."""

    def build() -> None:
        for name in ("matmuls", "cpu", "unpadded"):
            with suppress(BuildError):
                _built(name, bf16=False)

    threading.Thread(target=build, daemon=True, name="kernels").start()


def load_library(name: str, bf16: bool = False) -> ctypes.CDLL:
    """Loads a library, and builds it if need be. Import torch first, so that both use the same OpenMP."""
    try:
        return ctypes.CDLL(str(_built(name, bf16)))
    except OSError as error:
        raise BuildError(str(error)) from error


def _is_whole(library: Path) -> bool:
    """Tells whether a library ends with its own checksum. A damaged one could crash, or give wrong numbers."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _built(name: str, bf16: bool) -> Path:
    """Returns the path of the library in the cache, and builds it unless it is there."""
    source = Path(__file__).with_name(f"{name}.cpp")
    compiler = find_compiler()
    if compiler is None:
        raise BuildError("no C++ compiler was found")
    command = [compiler, *_FLAGS, f"-DSTORED={'bf16' if bf16 else 'float'}"]
    # The predefined macros name the compiler's version and this CPU's features, so machines can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    if b"__AVX512F__" in macros:
        command.append("-mprefer-vector-width=512")
    code = source.read_bytes() + source.with_name("shared.h").read_bytes()
    digest = hashlib.sha256(code + macros + " ".join(command).encode()).hexdigest()[:24]
    library = cache_folder() / "kernels" / f"{digest}.so"
    try:
        with _BUILDING:
            if not _is_whole(library):
                library.parent.mkdir(parents=True, exist_ok=True)
                with staged(library) as staging:
                    _run([*command, "-shared", "-fPIC", str(source), "-o", str(staging)])
                    with staging.open("r+b") as file:  # A loader ignores what follows the library.
                        file.write(hashlib.sha256(file.read()).digest())
        return library
    except OSError as error:
        raise BuildError(str(error)) from error
