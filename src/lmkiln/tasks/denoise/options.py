"""The options that only `train denoise` has."""

from typing import Annotated, Literal

from pydantic import Field

from lmkiln.config.values import Options, option
from lmkiln.tasks.seq2seq.options import PairOptions


class NoiseOptions(Options):
    kind: Literal["infill", "span"] | None = option(None, "BART's text infilling, or T5's span corruption.")
    rate: Annotated[float, Field(gt=0, lt=1)] | None = option(None, "The share of the text that is hidden.")
    span: Annotated[float, Field(ge=1, le=1000)] | None = option(None, "A hidden span's mean length.")
    shuffle: bool | None = option(None, "Shuffle the sentences too. By default, unless a record is a line.")


class DenoiseOptions(PairOptions):
    noise: NoiseOptions = Field(default_factory=NoiseOptions)
