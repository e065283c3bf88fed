"""A batch as tensors on the model's device.

All that depends on its content is worked out on the CPU first, so a forward pass never has to wait for a value from the
device, and can be recorded as a CUDA graph.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.devices.xla import split_rows

Arrays = dict[str, np.ndarray]
_FEWEST_BOUNDARIES = 64  # Batches with fewer documents share one CUDA graph.


@dataclass(frozen=True)
class Inputs:
    """Holds the tensors for the arrays that `arrays_of` gives, by the same names."""

    batch: Batch
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, batch: Batch, arrays: Arrays, device: torch.device) -> "Inputs":
        return cls(batch, {name: _to_device(array, device) for name, array in arrays.items()})

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    @property
    def extra(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.batch.extra}


def arrays_of(batch: Batch, with_boundaries: bool = False, rounded: bool = False) -> Arrays:
    """Returns the batch's own arrays, and these:

    - `positions` and `targets`: where in the flattened batch there is a target, and which it is.
    - `boundaries`: where in it each document starts, and then its end.

    `rounded` pads these to one of a few sizes, with entries that change nothing.
    """
    arrays = {"input_ids": batch.input_ids, "labels": batch.labels, "starts": batch.starts, **batch.extra}
    if batch.labels.ndim == 2 and not batch.is_multi_label:
        positions = np.flatnonzero((batch.labels != NO_TARGET) | batch.is_fixed)
        spare = _round_up(len(positions), batch.labels.size) - len(positions) if rounded else 0
        arrays["positions"] = _extended(positions, spare, 0)
        arrays["targets"] = _extended(batch.labels.ravel()[positions], spare, NO_TARGET)
    if with_boundaries:
        firsts = np.flatnonzero(batch.starts == np.arange(batch.starts.shape[1]))
        count = max(_FEWEST_BOUNDARIES, 2 ** len(firsts).bit_length()) if rounded else len(firsts) + 1
        arrays["boundaries"] = _extended(firsts, count - len(firsts), batch.starts.size).astype(np.int32)
    return arrays


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns a tensor to copy to the device. For a GPU it is pinned, or else the copy would wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = staged(array, device).to(device, non_blocking=device.type == "cuda")
    return split_rows(tensor) if device.type == "xla" else tensor


def _round_up(count: int, most: int) -> int:
    """Rounds a count of targets up by an eighth at most, or to a multiple of 64, so that there are few sizes."""
    if count > 0.6 * most:  # Where most positions have a target, one size serves for all.
        return most
    step = max(64, 2 ** count.bit_length() // 16)
    return min(most, max(1, math.ceil(count / step)) * step)


def _extended(array: np.ndarray, count: int, filler: int) -> np.ndarray:
    return np.concatenate([array, np.full(count, filler, array.dtype)]) if count else array
