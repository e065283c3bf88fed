"""The options that only `train classify` has."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.values import listed, option


def _cells(value: Any) -> list[str]:
    """Returns the values as a table has them. TOML and Python may give -1 as a number."""
    return [str(each).strip() for each in listed(value)]


class ClassifyDataOptions(DataOptions):
    label_kind: Literal["class", "multi", "score"] | None = option(
        None, "Whether a text has one class, several, or a real number."
    )
    unlabelled: Annotated[list[str], BeforeValidator(_cells)] | None = option(
        None, "The labels that mean that a row has none. By default NA, NULL and the like."
    )


class ClassifyOptions(TrainOptions):
    data: ClassifyDataOptions = Field(default_factory=ClassifyDataOptions)
