"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
"""

from lmkiln.api import inspecting, making, training, using
from lmkiln.runtime.failures import explained

batches = explained(inspecting.batches)
cache = explained(inspecting.cache)
doctor = explained(inspecting.doctor)
records = explained(inspecting.records)
status = explained(inspecting.status)
export = explained(making.export)
mine = explained(making.mine)
report = explained(making.report)
demo = explained(training.demo)
prepare = explained(training.prepare)
resume = explained(training.resume)
train = explained(training.train)
evaluate = explained(using.evaluate)
generate = explained(using.generate)
predict = explained(using.predict)
score = explained(using.score)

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
