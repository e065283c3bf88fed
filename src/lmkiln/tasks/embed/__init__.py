"""Gives texts vectors, in which a query lies near the passages that answer it."""

from lmkiln.tasks.embed.batches import EmbedBatches
from lmkiln.tasks.embed.options import EmbedTaskOptions
from lmkiln.tasks.embed.reader import shown_records
from lmkiln.tasks.embed.recipe import EmbedRecipe
from lmkiln.tasks.embed.recognition import recognise
from lmkiln.tasks.embed.task import Embed
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Embed,
    EmbedBatches,
    EmbedRecipe,
    summary="Embeddings for search, from queries with passages, scored pairs or plain text.",
    options=EmbedTaskOptions,
    shared_options=("data.weights", "data.label", "data.documents"),
    recognise=recognise,
    scores=("ndcg_at_10", "pearson"),
    records=shown_records,
    pipeline="sentence-similarity",
    library="sentence-transformers",
    next_command="embed {} --input FILE --output vectors.npy",
    commands="lmkiln.tasks.embed.commands:EmbedCommands",
)
