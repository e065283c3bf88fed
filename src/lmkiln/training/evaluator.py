"""Runs the model that is being trained without training it: for validation, samples and saving."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.compilation import stance
from lmkiln.models.forward.whole_batch import evaluated_loss
from lmkiln.training.step import Stepper
from lmkiln.util import machine
from lmkiln.util.events import Reporter


class Evaluator:
    """Uses a stepper's model, eagerly and with whole weights. Every rank must make the same calls."""

    def __init__(self, stepper: Stepper, reporter: Reporter) -> None:
        self.model = stepper.model
        self.device = stepper.device
        self.group = stepper.group
        self._stepper = stepper
        self._objective = stepper.objective
        self._reporter = reporter
        self._is_unsharded = False

    def eval_step(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Returns a global batch's summed loss and its outputs. Each row is evaluated once, by one rank."""
        passes = partial(self._eval_step, batch.share(self.group.rank, self.group.size))
        with self._not_training():
            loss, outputs = self._stepper.retry.run(passes, self._stepper.free_memory)
        if self.group.size == 1:
            joined = np.concatenate(outputs)
        else:
            found = self.group.gather((loss, [row for part in outputs for row in part.tolist()]))
            loss = sum(each for each, _ in found)
            joined = np.array([row for _, rows in found for row in rows])
        return evaluated_loss(self._objective, batch, loss, joined), joined

    def divided(self, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        """Returns `work(items)`, of which each rank does a share. Sharded weights need all ranks in every pass."""
        group = self.group
        if group.size == 1 or self._objective.setup.is_sharded:
            return work(items)
        results: list[Any] = [None] * len(items)
        for rank, share in enumerate(group.gather(work(items[group.rank :: group.size]))):
            results[rank :: group.size] = share
        return results

    def mean_loss(self, batch: Batch) -> float:
        loss, _ = self.eval_step(batch)
        return loss / max(1, batch.targets)

    @torch.no_grad()
    def _eval_step(self, rows: Batch) -> tuple[float, list[np.ndarray]]:
        """Returns the summed loss of this rank's rows, and the outputs of each micro-batch."""
        self._objective.eval()
        losses = []
        outputs = []
        for part, real_rows in self._stepper.micro_batches.for_evaluation(rows):
            loss, output = self._objective.eval_step(part)
            self.device.end_graph()
            if real_rows:
                losses.append(loss.cpu())
                outputs.append(_without_padding(output.cpu().numpy(), part, real_rows, rows.input_ids.shape[1]))
            self._reporter.progress()
        total = float(torch.stack(losses).sum()) if losses else 0.0
        return total, outputs

    @contextmanager
    def plain_model(self) -> Iterator[Model]:
        """Gives the model in a form that can be called like any other."""
        dtype = self._objective.dtype
        # Otherwise compact weights would be widened to fp32, and for every token that is decoded.
        is_narrow = self._objective.setup.frozen != "fp32" and dtype != torch.float32 and not self.device.traces
        with self._not_training(), torch.autocast(self.device.torch.type, dtype) if is_narrow else nullcontext():
            yield self._copy_on_the_cpu() if self.device.traces else self.model

    def _copy_on_the_cpu(self) -> Model:
        """Returns a copy for decoding, whose shapes change at every token. XLA would compile each."""
        copies: dict[int, Any] = {id(x): x.cpu() for x in self.model.buffers()}
        copies |= {id(x): torch.nn.Parameter(x.detach().cpu(), x.requires_grad) for x in self.model.parameters()}
        return copy.deepcopy(self.model, copies)

    @contextmanager
    def _not_training(self) -> Iterator[None]:
        """Makes the weights whole, and keeps anything from being compiled for validating or decoding."""
        if self._objective.setup.recompute_activations:  # Memory is short, and this work needs it in other sizes.
            machine.return_freed_memory()
        with self._unsharded(), stance("force_eager", self._objective.is_compiled), self.device.fast_math():
            yield

    @contextmanager
    def _unsharded(self) -> Iterator[None]:
        """Gathers the sharded weights that lie outside the layers. It may be nested."""
        if self._is_unsharded or not self._objective.setup.is_sharded:
            yield
            return
        root: Any = self._objective
        self._is_unsharded = True
        root.unshard()
        yield
        root.reshard()  # Or the next pass would use these weights, and miss any update.
        self._is_unsharded = False


def _without_padding(outputs: np.ndarray, part: Batch, rows: int, length: int) -> np.ndarray:
    """Returns outputs that are by row, or by row and token, without what was added to give `part` a fixed shape."""
    if len(outputs) != len(part.labels):
        return outputs
    is_by_token = not part.has_row_labels and outputs.shape[:2] == part.input_ids.shape == part.labels.shape
    return outputs[:rows, :length] if is_by_token else outputs[:rows]
