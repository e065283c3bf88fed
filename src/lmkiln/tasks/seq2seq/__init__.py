"""Writes a target text for a source text: translation in any number of directions, or summarisation."""

from lmkiln.tasks.seq2seq.batches import Seq2SeqBatches
from lmkiln.tasks.seq2seq.options import Seq2SeqOptions, check_pairs_are_given
from lmkiln.tasks.seq2seq.reader import shown_pairs
from lmkiln.tasks.seq2seq.recipe import Seq2SeqRecipe
from lmkiln.tasks.seq2seq.recognition import recognise
from lmkiln.tasks.seq2seq.task import Seq2Seq
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Seq2Seq,
    Seq2SeqBatches,
    Seq2SeqRecipe,
    summary="An encoder-decoder that translates or summarises, from pairs of texts.",
    options=Seq2SeqOptions,
    shared_options=("teacher", "teacher_weight"),
    check_options=check_pairs_are_given,
    scores=("bleu", "chrf", "sari", "rouge_l"),
    recognise=recognise,
    records=shown_pairs,
    pipeline="translation",
    next_command="generate {} --input FILE",
    commands="lmkiln.tasks.seq2seq.commands:EncoderDecoderCommands",
    procedures={"backtranslate": "lmkiln.tasks.seq2seq.back_translation:BackTranslation"},
    counted_vocabulary=4096,
)
