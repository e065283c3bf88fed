"""Predicts a class or a real-valued score, for a text or a pair of texts."""

from lmkiln.tasks.classify.batches import ClassifyBatches
from lmkiln.tasks.classify.options import ClassifyOptions
from lmkiln.tasks.classify.reader import shown_records
from lmkiln.tasks.classify.recipe import ClassifyRecipe
from lmkiln.tasks.classify.recognition import recognise
from lmkiln.tasks.classify.task import Classify
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Classify,
    ClassifyBatches,
    ClassifyRecipe,
    summary="A classifier that gives a text, or a pair, a label or a score.",
    options=ClassifyOptions,
    shared_options=("data.weights", "data.label", "teacher", "teacher_weight"),
    scores=("accuracy", "micro_f1", "macro_f1", "pearson"),
    recognise=recognise,
    records=shown_records,
    pipeline="text-classification",
    next_command="predict {} --input FILE",
    commands="lmkiln.tasks.classify.commands:ClassifierCommands",
    procedures=dict.fromkeys(("glue", "superglue"), "lmkiln.tasks.classify.glue:run_glue"),
)
