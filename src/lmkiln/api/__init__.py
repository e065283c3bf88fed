"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
"""

from lmkiln.api.inspecting import batches, cache, doctor, records
from lmkiln.api.making import mine
from lmkiln.api.training import demo, prepare, resume, train
from lmkiln.api.using import evaluate, generate, predict, score

__all__ = [
    "batches",
    "cache",
    "demo",
    "doctor",
    "evaluate",
    "generate",
    "mine",
    "predict",
    "prepare",
    "records",
    "resume",
    "score",
    "train",
]
