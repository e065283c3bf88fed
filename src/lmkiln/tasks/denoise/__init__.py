"""Restores noised text, in any number of languages, with any parallel text mixed in as it is."""

from dataclasses import replace

from lmkiln.tasks import seq2seq
from lmkiln.tasks.denoise.options import DenoiseOptions
from lmkiln.tasks.denoise.task import Denoise, DenoiseBatches, DenoiseRecipe
from lmkiln.tasks.recognition import recognise_text
from lmkiln.tasks.seq2seq.options import check_pairs

SPEC = replace(
    seq2seq.SPEC,
    task=Denoise,
    batches=DenoiseBatches,
    recipe=DenoiseRecipe,
    summary="An encoder-decoder, like BART or T5, from plain text, as a base for seq2seq.",
    options=DenoiseOptions,
    shared_options=("data.documents",),
    check_options=check_pairs,
    recognise=recognise_text,
    records=None,
    pipeline="text2text-generation",
    next_command="train seq2seq --source FILE --target FILE --base {}",
    counted_vocabulary=0,
)
