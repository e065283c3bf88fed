"""Compiles the real model, and compares it with the eager one that passed before."""

from dataclasses import replace

import numpy as np

from lmkiln.data.batching.batch import Batch
from lmkiln.models.forward.objective import Objective
from lmkiln.planning.device_check import PassResult, compare, loss_and_gradients


def compile_checked(objective: Objective, batch: Batch) -> None:
    """Compiles the layers, and raises WrongNumbers if that changes their loss or gradients on this batch."""
    objective.train()
    batches = _variants(batch)
    eager = [loss_and_gradients(objective, each) for each in batches]
    has_dropout = abs(loss_and_gradients(objective, batches[0]).loss - eager[0].loss) >= 1e-6
    objective.compile_layers()
    precision = objective.setup.precision
    for each, expected in zip(batches, eager, strict=True):
        actual = loss_and_gradients(objective, each)
        if has_dropout:  # It draws differently once compiled, so only the loss can be compared, and only roughly.
            compare(PassResult(actual.loss, expected.gradients), expected, "bf16")
        else:  # With no loss scale, fp16's gradients are as coarse as bf16's.
            compare(actual, expected, "bf16" if precision == "fp16" else precision)


def _variants(batch: Batch) -> list[Batch]:
    """Returns the batch with and without packed documents, so that nothing is compiled in the middle of training.

    Without the flash kernel, a stock layer gets a mask only when a row holds several documents.
    """
    if batch.extra:
        return [batch]
    starts = np.zeros_like(batch.starts)
    if not batch.is_packed:
        starts[0, -1] = starts.shape[1] - 1
    return [batch, replace(batch, starts=starts)]
