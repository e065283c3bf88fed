"""Checks a device before it is trusted: a short real step is compared with stock transformers in fp32 on the CPU."""

import copy
import importlib
from typing import NamedTuple

import torch

from lmkiln.config.plan import Precision, Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device, moved
from lmkiln.distributed.fsdp import local
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.trial_model import TrialModel

# The gradients' relative error. These are estimates, meant to pass each precision's rounding and fail a wrong kernel.
_TOLERANCES: dict[Precision, float] = {"fp32": 0.01, "int16": 0.01, "fp16": 0.02, "bf16": 0.1}
_SAMPLED_PER_GRADIENT = 16384  # So that checking a large model takes little memory.


class PassResult(NamedTuple):
    """The mean loss of one forward and backward pass, and an evenly spaced sample of its gradients."""

    loss: float
    gradients: torch.Tensor


class WrongNumbers(Exception):
    """A device, precision or compiler gave a result that is too far from the right one."""


def import_model(trial: TrialModel) -> None:
    """Imports the check's model. transformers would do that at its first use, once the budget's clock runs."""
    importlib.import_module(f"transformers.models.{trial.shape.arch}.modeling_{trial.shape.arch}")


class Probe:
    """Runs a tiny model of the run's own kind, so that the check tries the kernels that the run will use."""

    def __init__(self, trial: TrialModel) -> None:
        self._trial = trial
        self._model = trial.build()
        stock = trial.stock_objective(copy.deepcopy(self._model), Setup())
        self._expected = loss_and_gradients(stock, trial.batch)

    def check(self, device: Device, setup: Setup) -> None:
        """Raises WrongNumbers unless the device, with this setup, agrees with the stock model on the CPU."""
        model = moved(copy.deepcopy(self._model), device.torch)
        actual = loss_and_gradients(self._trial.objective(model, setup), self._trial.batch)
        is_tpu = device.traces and device.has_native_bf16()  # It multiplies even fp32 in bf16.
        compare(actual, self._expected, "bf16" if is_tpu else setup.precision)


def loss_and_gradients(objective: Objective, batch: Batch) -> PassResult:
    """Runs a forward and a backward pass, and leaves no gradients behind."""
    objective.zero_grad()
    loss = objective(batch) / batch.targets
    loss.backward()
    found = (weight.grad for weight in objective.parameters() if weight.grad is not None)
    gradients = (local(gradient).to_dense().flatten() for gradient in found)
    sample = torch.cat([gradient[:: len(gradient) // _SAMPLED_PER_GRADIENT + 1] for gradient in gradients]).cpu()
    objective.zero_grad()
    return PassResult(loss.item(), sample)


def compare(actual: PassResult, expected: PassResult, precision: Precision) -> None:
    """Raises WrongNumbers if the two differ by more than this precision explains, or if either is not a number."""
    tolerance = _TOLERANCES[precision]
    if not abs(actual.loss - expected.loss) <= tolerance * (0.1 * expected.loss + 0.01):
        raise WrongNumbers(f"it computed a loss of {actual.loss:.4f} where {expected.loss:.4f} is right")
    error = float((actual.gradients - expected.gradients).norm() / (expected.gradients.norm() + 1e-6))
    if not error <= tolerance:
        raise WrongNumbers(f"its gradients were off by {error:.0%}")
