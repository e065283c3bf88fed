"""The options that only `train simplify` has."""

from pydantic import Field

from lmkiln.config.commands import ControlValues
from lmkiln.config.values import Location, Share, option
from lmkiln.tasks.seq2seq.options import Seq2SeqDataOptions, Seq2SeqOptions


class ControlOptions(ControlValues):
    parser: Location | None = option(
        None, "A spaCy pipeline's name or path, or none. By default, one that is installed.", "model"
    )


class SimplifyDataOptions(Seq2SeqDataOptions):
    least_change: Share = option(0.0, "Drop training pairs that differ in less than this share, such as 0.15.")


class SimplifyOptions(Seq2SeqOptions):
    data: SimplifyDataOptions = Field(default_factory=SimplifyDataOptions)
    control: ControlOptions = Field(default_factory=ControlOptions)
