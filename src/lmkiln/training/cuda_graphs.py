"""Runs forward and backward passes as CUDA graphs.

A small batch keeps a GPU busy for less time than Python needs to launch its kernels. So a pass is recorded the
second time that its shapes come up, and from then on one launch replays it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device, is_out_of_memory
from lmkiln.models.compilation import stance
from lmkiln.models.forward.inputs import Arrays, Inputs, staged
from lmkiln.models.forward.objective import Objective

_MOST_RECORDINGS = 96  # Each holds memory of its own.
_MOST_MEMORY_FOR_SUMS = 0.05  # A model that needs more is too large to be held back by launches.
Result = tuple[Tensor, list[int]]  # The loss, and the numbers of the parameters that it depends on.


@dataclass
class _Recording:
    """A recorded pass, with the tensors that it reads and those that it fills in."""

    inputs: Inputs
    replay: Callable[[], None]
    result: Result


class Replayer:
    """Accumulates gradients, by replaying a recorded pass wherever it has one for the shapes."""

    def __init__(self, objective: Objective, parameters: Sequence[Tensor], device: Device) -> None:
        self._objective = objective
        self._parameters = parameters
        self._recorder = device.recorder()
        self._sums = [torch.zeros_like(parameter) for parameter in parameters]  # A recording needs fixed addresses.
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._can_record = True

    @staticmethod
    def suits(objective: Objective, parameters: Sequence[Tensor], device: Device) -> bool:
        """Tells whether this model's passes can be recorded, and would gain from it."""
        return (
            device.can_record
            and objective.is_repeatable
            and not objective.setup.recompute_activations
            and sum(parameter.nbytes for parameter in parameters) < _MOST_MEMORY_FOR_SUMS * device.memory()
        )

    @property
    def recordings(self) -> int:
        return len(self._recordings)

    def zero_gradients(self) -> None:
        torch._foreach_zero_(self._sums)

    def add_gradients(self, batch: Batch, weight: float) -> Tensor:
        """Adds the gradients of the loss times `weight`. Returns the loss, which the next call overwrites."""
        arrays = self._objective.arrays(batch, rounded=True) | {"weight": np.array(weight, np.float32)}
        key = (self._objective.minds_packing and batch.is_packed, *(array.shape for array in arrays.values()))
        if key in self._seen and key not in self._recordings:
            self._record(key, batch, arrays)
        recording = self._recordings.get(key)
        if recording:
            for name, array in arrays.items():
                recording.inputs[name].copy_(staged(array, self._sums[0].device), non_blocking=True)
            recording.replay()
            loss, used = recording.result
        else:  # This also does all that must happen only once, such as compiling and tuning kernels.
            loss, used = self._pass(Inputs.of(batch, arrays, self._sums[0].device))
            self._seen.add(key)
        for number in used:
            self._parameters[number].grad = self._sums[number]
        return loss

    def _pass(self, inputs: Inputs) -> Result:
        """Runs a forward and a backward pass, and adds its gradients to the sums."""
        loss = self._objective.loss(inputs)
        found = torch.autograd.grad(loss * inputs["weight"], self._parameters, allow_unused=True)
        used = [number for number, gradient in enumerate(found) if gradient is not None]
        torch._foreach_add_([self._sums[number] for number in used], [found[number] for number in used])
        return loss.detach(), used

    def _record(self, key: Hashable, batch: Batch, arrays: Arrays) -> None:
        """Records a pass over these shapes, if there is room and the model allows it."""
        if not (self._can_record and len(self._recordings) < _MOST_RECORDINGS and self._recorder.has_room()):
            return
        inputs = Inputs.of(batch, {name: array.copy() for name, array in arrays.items()}, self._sums[0].device)
        try:
            with stance("eager_on_recompile", self._objective.is_compiled):  # Compiling waits for the GPU.
                replay, result = self._recorder.record(lambda: self._pass(inputs))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._can_record = False  # The model asks the GPU for values in mid-pass, as most mixtures of experts do.
        else:
            self._recordings[key] = _Recording(inputs, replay, result)
