"""Rewrites text to be simpler. It is the seq2seq task, with tokens before each source that say how."""

from dataclasses import replace

from lmkiln.tasks import seq2seq
from lmkiln.tasks.seq2seq.recognition import recognise_without_inviting
from lmkiln.tasks.simplify.options import SimplifyOptions
from lmkiln.tasks.simplify.recipe import SimplifyRecipe
from lmkiln.tasks.simplify.task import Simplify, SimplifyBatches

SPEC = replace(
    seq2seq.SPEC,
    task=Simplify,
    batches=SimplifyBatches,
    recipe=SimplifyRecipe,
    summary="An encoder-decoder that simplifies text, with controls for length, wording and syntax.",
    options=SimplifyOptions,
    recognise=recognise_without_inviting,
    extras=dict.fromkeys(("rapidfuzz", "spacy", "wordfreq"), "simplify"),
    next_command="generate {} --input FILE --control.length 0.8",
    counted_vocabulary=0,
)
