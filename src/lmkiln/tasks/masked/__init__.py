"""Predicts masked tokens, on packed rows or on one record a row."""

from lmkiln.tasks.masked.options import MaskedOptions, check_options
from lmkiln.tasks.masked.task import Masked, MaskedRecipe, masked_batches
from lmkiln.tasks.recognition import recognise_text
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.text_batches import TEXT_OPTIONS

SPEC = TaskSpec(
    Masked,
    masked_batches,
    MaskedRecipe,
    summary="An encoder, like BERT, that fills in masked words.",
    options=MaskedOptions,
    shared_options=(*TEXT_OPTIONS, "questions"),
    check_options=check_options,
    recognise=recognise_text,
    scores=("accuracy",),
    pipeline="fill-mask",
    next_command='predict {} --text "It was a [MASK] day."',
    commands="lmkiln.tasks.masked.commands:EncoderCommands",
    counted_vocabulary=4096,
)
