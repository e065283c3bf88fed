"""Predicts the next token, on packed rows."""

from lmkiln.tasks.causal.task import Causal, CausalBatches, CausalRecipe
from lmkiln.tasks.recognition import recognise_text
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.text_batches import TEXT_OPTIONS, check_whole_rows

SPEC = TaskSpec(
    Causal,
    CausalBatches,
    CausalRecipe,
    summary="A decoder, like GPT, that continues text.",
    shared_options=(*TEXT_OPTIONS, "teacher", "teacher_weight", "questions"),
    check_options=check_whole_rows,
    counted_vocabulary=16384,
    recognise=recognise_text,
    scores=("bits_per_byte",),
    pipeline="text-generation",
    commands="lmkiln.tasks.causal.commands:DecoderCommands",
)
