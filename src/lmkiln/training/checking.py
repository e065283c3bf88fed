"""Trust no device untried: a short real step, compared with stock transformers in fp32 on the CPU."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lmkiln.config.plan import Precision, Setup, Shape
from lmkiln.data.rows import Batch, random_batch
from lmkiln.data.tokenizer_training import Role
from lmkiln.devices.device import Device, moved
from lmkiln.models.building import Model, new_model
from lmkiln.models.configs import new_config
from lmkiln.models.decoder_loss import StockLoss, decoder_loss
from lmkiln.models.encoder_loss import StockMaskedLoss, encoder_loss
from lmkiln.models.objective import Objective
from lmkiln.models.seq2seq_loss import StockSeq2SeqLoss, seq2seq_loss
from lmkiln.training.sharding import local

_PROBE = Shape(arch="qwen3", layers=1, width=64, heads=2, mlp=96, context=64, vocab_size=128, parameters=0)
MakeObjective = Callable[[Model, Setup], Objective]
# How each kind's shape differs from that, our objective for it, and the stock one.
_KINDS: dict[Role, tuple[dict[str, Any], MakeObjective, MakeObjective]] = {
    "decoder": ({}, decoder_loss, StockLoss),
    "encoder": ({"arch": "modernbert", "layers": 2}, encoder_loss, StockMaskedLoss),
    "seq2seq": ({"arch": "mbart", "decoder_layers": 1}, seq2seq_loss, partial(StockSeq2SeqLoss, smoothing=0.0)),
}
_TOLERANCES: dict[Precision, float] = {"fp32": 0.01, "int16": 0.01, "fp16": 0.02, "bf16": 0.1}
Result = tuple[float, torch.Tensor]  # The loss, and a sample of the gradients.


class WrongNumbers(Exception):
    pass


def import_model(role: Role) -> None:
    """Imports the check's model. transformers would do that at its first use, once the budget's clock runs."""
    arch = _KINDS[_checked_as(role)][0].get("arch", _PROBE.arch)
    importlib.import_module(f"transformers.models.{arch}.modeling_{arch}")


def _checked_as(role: Role) -> Role:
    return "encoder" if role == "classifier" else role


class Probe:
    """A tiny model of the run's own kind, so that the check tries the kernels that the run will use."""

    def __init__(self, role: Role) -> None:
        role = _checked_as(role)
        changes, self._ours, stock = _KINDS[role]
        shape = _PROBE.model_copy(update=changes)
        self._model = new_model(new_config(shape, None, {}, role), tuned=False, seed=0, role=role)
        with torch.no_grad():
            for parameter in self._model.parameters():  # Large enough for every layer to matter to the loss.
                parameter.mul_(5 if parameter.ndim == 2 else 1)
        self._batch = random_batch(2, _PROBE.context, _PROBE.vocab_size)
        if role == "seq2seq":
            self._batch = _as_pairs(self._batch)
        self._expected = self._run(lambda model: stock(model, Setup()))

    def check(self, device: Device, setup: Setup) -> None:
        actual = self._run(lambda model: self._ours(moved(model, device.torch), setup))
        is_tpu = device.traces and device.has_native_bf16()  # It multiplies even fp32 in bf16.
        compare(actual, self._expected, "bf16" if is_tpu else setup.precision)

    def _run(self, make_objective: Callable[[Model], Objective]) -> Result:
        return loss_and_gradients(make_objective(copy.deepcopy(self._model)), self._batch)


def _as_pairs(batch: Batch) -> Batch:
    """Makes each row the target of its own reverse. The last source ends in padding, as real ones do."""
    sources = batch.input_ids[:, ::-1].copy()
    is_real = np.ones_like(sources)
    is_real[-1, _PROBE.context // 2 :] = 0
    extra = {"attention_mask": is_real, "decoder_input_ids": batch.input_ids}
    return Batch(sources, batch.labels, np.zeros_like(sources), extra)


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
