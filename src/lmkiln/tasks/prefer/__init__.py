"""Learns from pairs of a better and a worse reply, by direct preference optimisation (Rafailov et al., 2023)."""

from lmkiln.tasks.prefer.batches import PreferBatches
from lmkiln.tasks.prefer.options import PreferOptions
from lmkiln.tasks.prefer.reader import shown_pairs
from lmkiln.tasks.prefer.recipe import PreferRecipe
from lmkiln.tasks.prefer.recognition import recognise
from lmkiln.tasks.prefer.task import Prefer
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Prefer,
    PreferBatches,
    PreferRecipe,
    summary="A decoder that prefers chosen replies to rejected ones, by DPO.",
    options=PreferOptions,
    shared_options=("data.weights",),
    recognise=recognise,
    records=shown_pairs,
    scores=("accuracy",),
    pipeline="text-generation",
    next_command="generate {}",
)
