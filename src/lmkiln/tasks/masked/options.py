"""The options that only `train masked` has."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from lmkiln.config import values
from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.values import Options, option
from lmkiln.tasks.text_batches import check_whole_rows
from lmkiln.util.errors import InputError


class MaskOptions(Options):
    rate: Annotated[float, Field(gt=0, lt=1)] | None = option(None, "The share of tokens to predict.")
    split: Annotated[str, BeforeValidator(values.percentages)] | None = option(
        None, "The percentages of those that are masked, swapped at random and left alone, such as 80/10/10."
    )
    whole_word: bool = option(False, "Choose all of a word's tokens together.")


class MaskedDataOptions(DataOptions):
    pack: bool = option(True, "Fill each row with text. Without it, an encoder gets one record a row.")


class MaskedOptions(TrainOptions):
    data: MaskedDataOptions = Field(default_factory=MaskedDataOptions)
    mask: MaskOptions = Field(default_factory=MaskOptions)


def check_options(options: MaskedOptions) -> None:
    if options.data.pack:
        check_whole_rows(options)
    elif options.data.stream or options.batch_ramp:
        raise InputError("--data.stream and --batch-ramp need packed rows. Leave them out, or --data.no-pack.")
