"""The options that only `train simplify` has."""

from pydantic import Field

from lmkiln.config.commands import ControlValues
from lmkiln.config.values import Location, option
from lmkiln.tasks.seq2seq.options import Seq2SeqOptions


class ControlOptions(ControlValues):
    parser: Location | None = option(
        None, "A spaCy pipeline's name or path, or none. By default, one that is installed.", "model"
    )


class SimplifyOptions(Seq2SeqOptions):
    control: ControlOptions = Field(default_factory=ControlOptions)
