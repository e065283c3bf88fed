"""The gradients of a loss over the whole batch, when that is divided among micro-batches or ranks.

This is gradient caching. All the rows' outputs are computed and gathered, and the loss gives a gradient for each.
Every micro-batch then goes backward with its rows' gradients. The update is that of one pass over the whole batch.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import Device
from lmkiln.distributed.group import Group
from lmkiln.models.forward.whole_batch import WholeBatchLoss
from lmkiln.training.memory_retry import MemoryRetry
from lmkiln.training.micro_batches import MicroBatch
from lmkiln.util.events import Reporter


@dataclass(frozen=True)
class GradientCache:
    """A rank's first micro-batch keeps its activations, so only any further ones go forward twice."""

    objective: WholeBatchLoss
    ddp: DistributedDataParallel | None
    device: Device
    group: Group
    retry: MemoryRetry
    reporter: Reporter

    def add_gradients(self, rows: Batch, parts: list[MicroBatch], seed: int, weight: float) -> Tensor:
        """Adds the gradients of the summed loss times `weight`, for this rank's `rows`, which make up the `parts`.

        Returns this rank's part of that loss.
        """
        outputs = [self._without_activations(parts, index, seed) for index in range(1, len(parts))]
        if parts:
            outputs.insert(0, self._with_activations(parts, 0, seed))
        real = [output.detach() for output, part in zip(outputs, parts, strict=True) if part.real_rows]
        loss, gradient = self._loss_and_gradient(rows, torch.cat(real) if real else None, weight)

        gradients = gradient.split([part.real_rows for part in parts]) if parts else ()
        for index, own in enumerate(gradients):
            output = self._with_activations(parts, index, seed) if index else outputs[0]
            output.backward(own if len(own) else torch.zeros_like(output))
            self.device.end_graph()
            self.reporter.progress()
        return loss

    def _loss_and_gradient(self, rows: Batch, own: Tensor | None, weight: float) -> tuple[Tensor, Tensor]:
        """Returns this rank's part of the loss, and the gradient of its own outputs. A rank with no rows has none."""
        if rows.whole:
            self.retry.meet()
            outputs, mine = self.group.concatenated(own, self.device.torch)
        else:
            assert own is not None
            outputs, mine = own, slice(None)
        loss = self.objective.loss_of(outputs.requires_grad_(), self.objective.inputs(rows.whole or rows))
        (gradient,) = torch.autograd.grad(loss * weight, outputs)
        is_counted_here = self.group.is_leader or not rows.whole  # Every rank has computed the same loss.
        return loss.detach() * is_counted_here, gradient[mine]

    def _without_activations(self, parts: list[MicroBatch], index: int, seed: int) -> Tensor:
        """With gradients off, other kernels may run and draw other dropout. So they stay on, where FSDP allows it."""
        self._seed(seed, index)
        with torch.set_grad_enabled(not self.objective.setup.is_sharded):
            outputs: Tensor = self.objective(parts[index].batch, outputs_only=True).detach()
        self.device.end_graph()
        self.reporter.progress()
        return outputs

    def _with_activations(self, parts: list[MicroBatch], index: int, seed: int) -> Tensor:
        self._seed(seed, index)
        is_last = index == len(parts) - 1
        with self.ddp.no_sync() if self.ddp and not is_last else nullcontext():
            outputs: Tensor = (self.ddp or self.objective)(parts[index].batch, outputs_only=True)
        return outputs

    def _seed(self, seed: int, index: int) -> None:
        """Makes both passes over a micro-batch draw the same dropout. A CPU reads only a seed's lowest 32 bits."""
        self.device.seed((seed + index * 2_654_435_761) % 2**63)
