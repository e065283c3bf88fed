"""Measures how large a trained model's weights are. Families differ tenfold, and so do the rates that suit them."""

import statistics
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

_MATRICES_IN_A_FILE = 16
_ROWS = 16


def weight_size(folder: str) -> float | None:
    """Returns the usual root mean square of a matrix in the layers, from a sample, or None if there is none to read."""
    sizes = []
    for path in sorted(Path(folder).glob("model*.safetensors")):
        with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:  # Loading will explain.
            names = sorted(name for name in file.keys() if name.endswith("_proj.weight"))  # noqa: SIM118
            for name in names[:: len(names) // _MATRICES_IN_A_FILE + 1]:
                matrix = file.get_slice(name)
                if matrix.get_dtype() in ("F32", "F16", "BF16"):  # A quantised matrix's scale is stored elsewhere.
                    sizes.append(matrix[: min(_ROWS, matrix.get_shape()[0])].float().square().mean().sqrt().item())
    sizes = [size for size in sizes if 0 < size < float("inf")]
    return float(f"{statistics.median(sizes):.2g}") if sizes else None
