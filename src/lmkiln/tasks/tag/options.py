"""The options that only `train tag` has."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from lmkiln.config import values
from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.values import option


class TagDataOptions(DataOptions):
    tags: Annotated[list[str], BeforeValidator(values.listed)] | None = option(
        None, "The names of tags that the data gives as numbers, from 0 on: O,B-PER,I-PER."
    )


class TagOptions(TrainOptions):
    data: TagDataOptions = Field(default_factory=TagDataOptions)
    shift: bool = option(True, "Let validation choose how readily the finished model marks an entity.")
