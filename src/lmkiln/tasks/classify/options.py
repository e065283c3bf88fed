"""The options that only `train classify` has."""

from typing import Literal

from pydantic import Field

from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.values import option


class ClassifyDataOptions(DataOptions):
    label_kind: Literal["class", "score"] | None = option(None, "Whether labels are classes or real numbers.")


class ClassifyOptions(TrainOptions):
    data: ClassifyDataOptions = Field(default_factory=ClassifyDataOptions)
