"""The options that only `train embed` has."""

from typing import Annotated

from pydantic import Field

from lmkiln.config.options import TrainOptions
from lmkiln.config.values import Options, option


class NegativesOptions(Options):
    mine: bool = option(True, "Give each query a hard negative: the wrong passage that best matches its words.")
    temperature: Annotated[float, Field(ge=0.001, le=10)] = option(0.05, "The loss divides the cosines by this.")


class PromptsOptions(Options):
    query: str | None = option(None, "Text to put before each query. By default, that of --base.")
    document: str | None = option(None, "Text to put before each passage. By default, that of --base.")


class EmbedTaskOptions(TrainOptions):
    negatives: NegativesOptions = Field(default_factory=NegativesOptions)
    prompts: PromptsOptions = Field(default_factory=PromptsOptions)
