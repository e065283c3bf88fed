"""Tags each word of a text: with its part in an entity, or with a class such as its part of speech."""

from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.tag.batches import TagBatches
from lmkiln.tasks.tag.options import TagOptions
from lmkiln.tasks.tag.reader import shown_records
from lmkiln.tasks.tag.recipe import TagRecipe
from lmkiln.tasks.tag.recognition import recognise
from lmkiln.tasks.tag.task import Tag

SPEC = TaskSpec(
    Tag,
    TagBatches,
    TagRecipe,
    summary="A tagger that finds entities or parts of speech, from tagged words or marked spans.",
    options=TagOptions,
    shared_options=("data.weights", "data.label"),
    recognise=recognise,
    scores=("f1", "accuracy"),
    records=shown_records,
    pipeline="token-classification",
    next_command='predict {} --text "Ada Lovelace lived in London."',
)
