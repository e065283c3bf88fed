"""The public functions. Each command is a thin call of the one with its name.

Options are keyword arguments, named like the flags: `batch_tokens=4096`, `model={"layers": 4}`.
"""

from lmkiln.api import (
    artifacts,
    back_translation,
    embedding,
    evaluation,
    generation,
    inspection,
    loading,
    prediction,
    sweeps,
    training,
)
from lmkiln.supervisor.failures import explained

batches = explained(inspection.batches)
cache = explained(inspection.cache)
doctor = explained(inspection.doctor)
records = explained(inspection.records)
status = explained(inspection.status)
export = explained(artifacts.export)
mine = explained(artifacts.mine)
report = explained(artifacts.report)
demo = explained(training.demo)
prepare = explained(training.prepare)
resume = explained(training.resume)
train = explained(training.train)
embed = explained(embedding.embed)
evaluate = explained(evaluation.evaluate)
generate = explained(generation.generate)
predict = explained(prediction.predict)
score = explained(evaluation.score)
load = explained(loading.load)
serve = explained(loading.serve)
sweep = explained(sweeps.sweep)
backtranslate = explained(back_translation.backtranslate)
LoadedModel = loading.LoadedModel

__all__ = [
    "LoadedModel",
    "backtranslate",
    "batches",
    "cache",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "generate",
    "load",
    "mine",
    "predict",
    "prepare",
    "records",
    "report",
    "resume",
    "score",
    "serve",
    "status",
    "sweep",
    "train",
]
