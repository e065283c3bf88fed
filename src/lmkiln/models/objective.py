"""A task's loss as one module around the stock model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lmkiln.config.plan import Setup
from lmkiln.data.rows import NO_TARGET, Batch
from lmkiln.devices.device import DTYPES
from lmkiln.devices.xla import split_rows
from lmkiln.events import Reporter
from lmkiln.models.building import Model
from lmkiln.models.kernels.fused import FusedKernels
from lmkiln.models.kernels.reference import TorchKernels


class Objective(nn.Module):
    """Called with a batch, gives the loss summed over its targets."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__()
        self.model, self.setup, self.dtype = model, setup, DTYPES[setup.precision]
        self.kernels = TorchKernels(setup.precision)
        self.kernels.products.install(model)
        self._compiled_tokens = 0

    def assess(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and whatever else the task's metrics need: a value or a row for each target."""
        return self(batch), torch.empty(0)

    def compile_for(self, tokens: int) -> None:
        """Training batches of exactly this size run compiled. Odd ones run eagerly, so nothing compiles twice."""
        self._compiled_tokens = tokens

    def _compile_layers(self) -> None:
        """For batches whose shapes vary. The layers are alike, so they share what is compiled."""
        for module in self.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile()

    def _runs_compiled(self, batch: Batch) -> bool:
        return torch.is_grad_enabled() and batch.size == self._compiled_tokens

    def _stock_pass(self) -> AbstractContextManager[Any]:
        model = self.model
        wanted = self.setup.recompute_activations and model.supports_gradient_checkpointing
        if wanted and not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return torch.autocast(model.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(array), self.model.device
        if device.type == "cuda":  # From ordinary memory, a copy waits for the GPU.
            return tensor.pin_memory().to(device, non_blocking=True)
        return split_rows(tensor.to(device)) if device.type == "xla" else tensor.to(device)

    def _on_device(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._tensor(batch.input_ids), self._tensor(batch.labels).flatten()

    def _targets(self, batch: Batch) -> Tensor:
        return self._tensor(batch.labels[(batch.labels != NO_TARGET) | batch.is_fixed])

    def _positions(self, batch: Batch) -> Tensor:
        """Found on the CPU, so that the device is never asked how many there are."""
        return self._tensor(np.flatnonzero((batch.labels != NO_TARGET) | batch.is_fixed))

    def _with_targets(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of flat hidden states, those worth the output layer's cost, with their targets."""
        if self._runs_compiled(batch) or not 0 < batch.targets < 0.9 * batch.labels.size:
            return hidden, self._tensor(batch.labels).flatten()
        return hidden.index_select(0, self._positions(batch)), self._targets(batch)


class FastObjective(Objective):
    """Our own forward pass over a stock model's parameters. Dropout is on the embedding and each block's output."""

    _layer: Callable[..., Any]

    def __init__(self, model: Model, setup: Setup, dropout: float) -> None:
        super().__init__(model, setup)
        self._dropout = dropout
        if setup.compiler == "kernels":
            self.kernels = FusedKernels(setup.precision)
        self._compiled = TorchKernels(setup.precision)

    def compile_for(self, tokens: int) -> None:
        super().compile_for(tokens)
        self._compiled.compile()

    def _kernels_for(self, batch: Batch) -> TorchKernels:
        return self._compiled if self._runs_compiled(batch) else self.kernels

    def _run(self, module: nn.Module, settings: Sequence[Any], *inputs: Tensor | None) -> Any:
        layer: Callable[..., Any] = partial(self._layer, module, *settings)
        if with_whole_weights := getattr(module, "with_whole_weights", None):
            layer = partial(with_whole_weights, layer)
        if self.setup.recompute_activations and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

    def _project(self, hidden: Tensor, *linears: nn.Linear) -> Tensor:
        def joined(tensors: Sequence[Tensor]) -> Tensor:
            return (torch.cat([*tensors]) if len(tensors) > 1 else tensors[0]).to(self.dtype)

        biases = [linear.bias for linear in linears if linear.bias is not None]
        weight = joined([linear.weight for linear in linears])
        return self.kernels.products.linear(hidden, weight, joined(biases) if biases else None)

    def _drop(self, x: Tensor) -> Tensor:
        if not (self.training and self._dropout and x.is_cpu and x.numel() % 8 == 0):
            return F.dropout(x, self._dropout, self.training)
        # A CPU draws random numbers one at a time, so each is made to serve eight values.
        draws = torch.randint(-(2**63), 2**63 - 1, (x.numel() // 8,)).view(torch.uint8).view(x.shape)
        dropped = min(255, max(1, round(256 * self._dropout)))
        return x * (draws >= dropped).to(x.dtype).mul_(256 / (256 - dropped))


@torch.no_grad()
def assess(objective: Objective, reporter: Reporter, batch: Batch) -> tuple[float, np.ndarray]:
    """`Objective.assess`, in micro-batches."""
    objective.eval()
    results = []
    for part in batch.split(objective.setup.micro_batch_tokens):
        results.append(objective.assess(part))
        reporter.progress()
    losses, outputs = zip(*results, strict=True)
    return float(torch.stack(losses).sum()), torch.cat(outputs).cpu().numpy()
