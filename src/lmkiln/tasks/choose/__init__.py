"""Picks the right one of several answers or endings, as in SWAG, RACE or COPA."""

from lmkiln.tasks.choose.reader import recognise, shown_records
from lmkiln.tasks.choose.task import Choose, ChooseBatches, ChooseRecipe
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Choose,
    ChooseBatches,
    ChooseRecipe,
    summary="An encoder that picks the right one of several answers.",
    shared_options=("data.weights",),
    scores=("accuracy",),
    recognise=recognise,
    records=shown_records,
    pipeline="multiple-choice",
    next_command="predict {} --input FILE",
)
