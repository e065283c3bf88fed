"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
"""

from lmkiln.api.inspecting import batches, cache, doctor, records, status
from lmkiln.api.making import export, mine, report
from lmkiln.api.training import demo, prepare, resume, train
from lmkiln.api.using import evaluate, generate, predict, score

__all__ = [
    "batches",
    "cache",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "mine",
    "predict",
    "prepare",
    "records",
    "report",
    "resume",
    "score",
    "status",
    "train",
]
