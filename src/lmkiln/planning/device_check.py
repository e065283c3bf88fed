"""Trust no device untried: a short real step, compared with stock transformers in fp32 on the CPU."""

import copy
import importlib
from collections.abc import Callable

import torch

from lmkiln.config.plan import Precision, Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device, moved
from lmkiln.distributed.fsdp import local
from lmkiln.models.builder import Model
from lmkiln.models.forward.objective import Objective
from lmkiln.models.forward.trial_model import TrialModel

_TOLERANCES: dict[Precision, float] = {"fp32": 0.01, "int16": 0.01, "fp16": 0.02, "bf16": 0.1}
Result = tuple[float, torch.Tensor]  # The loss, and a sample of the gradients.


class WrongNumbers(Exception):
    pass


def import_model(trial: TrialModel) -> None:
    """Imports the check's model. transformers would do that at its first use, once the budget's clock runs."""
    importlib.import_module(f"transformers.models.{trial.shape.arch}.modeling_{trial.shape.arch}")


class Probe:
    """A tiny model of the run's own kind, so that the check tries the kernels that the run will use."""

    def __init__(self, trial: TrialModel) -> None:
        self._model = trial.build()
        self._batch = trial.batch
        self._ours = trial.objective
        self._expected = self._run(lambda model: trial.stock_objective(model, Setup()))

    def check(self, device: Device, setup: Setup) -> None:
        actual = self._run(lambda model: self._ours(moved(model, device.torch), setup))
        is_tpu = device.traces and device.has_native_bf16()  # It multiplies even fp32 in bf16.
        compare(actual, self._expected, "bf16" if is_tpu else setup.precision)

    def _run(self, make_objective: Callable[[Model], Objective]) -> Result:
        return loss_and_gradients(make_objective(copy.deepcopy(self._model)), self._batch)


def loss_and_gradients(objective: Objective, batch: Batch) -> Result:
    objective.zero_grad()
    loss = objective(batch) / batch.targets
    loss.backward()
    gradients = (local(p.grad).flatten() for p in objective.parameters() if p.grad is not None)
    sample = torch.cat([gradient[:: len(gradient) // 16384 + 1] for gradient in gradients]).cpu()
    objective.zero_grad()
    return loss.item(), sample


def compare(actual: Result, expected: Result, precision: Precision) -> None:
    tolerance = _TOLERANCES[precision]
    if not abs(actual[0] - expected[0]) <= tolerance * (0.1 * expected[0] + 0.01):
        raise WrongNumbers(f"it computed a loss of {actual[0]:.4f} where {expected[0]:.4f} is right")
    error = float((actual[1] - expected[1]).norm() / (expected[1].norm() + 1e-6))
    if not error <= tolerance:
        raise WrongNumbers(f"its gradients were off by {error:.0%}")
