"""The options of the tasks that train an encoder-decoder."""

from typing import Annotated, Literal

from pydantic import Field

from lmkiln.config import limits
from lmkiln.config.limits import at_most
from lmkiln.config.options import DataOptions, TrainOptions
from lmkiln.config.values import (
    Amount,
    Count,
    Device,
    Language,
    Location,
    Locations,
    Options,
    Seed,
    Share,
    TextMetric,
    option,
)
from lmkiln.util.errors import InputError


class PairDataOptions(DataOptions):
    temperature: Annotated[float, Field(ge=0.05)] | None = option(
        None, "Languages are sampled by size^(1 / this). Default: 5."
    )


class PairOptions(TrainOptions):
    source: Locations = option([], "A file of source lines. Repeat it, with --target, for more directions.", "data")
    target: Locations = option([], "The file whose lines answer those of --source.", "data")
    valid_source: Locations = option([], "The same, for validation.", "validation data")
    valid_target: Locations = option([], "The same, for validation.", "validation data")
    valid_references: Locations = option([], "Alternative targets for one --valid-source.", "validation data")
    language: Language | None = option(None, "The data's one language, such as en.")
    source_language: Language | None = option(None, "Where the files' names don't say.")
    target_language: Language | None = option(None, "Where the files' names don't say.")
    prefix: str | None = option(None, "Text to put before each source, such as T5's `summarize:`.")
    add_vocab: Annotated[Count, at_most(limits.MAX_VOCABULARY)] | None = option(
        None, "Add up to this many tokens, learnt from the data, to those of --base."
    )
    label_smoothing: Share | None = option(None, "By default 0.1 if the data is seen several times.")
    metric: TextMetric | None = option(None, "What picks an encoder-decoder's best step.")
    data: PairDataOptions = Field(default_factory=PairDataOptions)


class Seq2SeqDataOptions(PairDataOptions):
    detokenize: bool = option(False, "Undo Penn Treebank tokenisation in the pairs.")
    subword_sampling: Share = option(0.0, "In training, split this share of the tokens into smaller ones, such as 0.1.")


class Seq2SeqOptions(PairOptions):
    data: Seq2SeqDataOptions = Field(default_factory=Seq2SeqDataOptions)


class BackTranslationOptions(Options):
    source: Locations = option([], "A file of source lines.")
    target: Locations = option([], "The file whose lines answer those of --source.")
    monolingual: Locations = option([], "More text in the target language, with a sentence on each line.")
    reverse: Location | None = option(None, "A model that translates the other way. By default one is trained.")
    budget: Amount = option("10min", "A time for all stages together, or steps, tokens or epochs for each model.")
    out: Location | None = option(None, "The folder for all stages. By default one under runs/.")
    base: Location | None = option(None, "Start each model from this one.")
    valid: Locations = option([], "A table of validation pairs. Without any, some real pairs are held out.")
    valid_source: Locations = option([], "A file of source lines, for validation.")
    valid_target: Locations = option([], "Their targets.")
    source_language: Language | None = option(None, "Where the files' names don't say.")
    target_language: Language | None = option(None, "Where the files' names don't say.")
    config: Location | None = option(None, "A TOML file with any other options of `train seq2seq`, for each model.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    launcher: Literal["local", "inline"] = option("local", "Train in supervised workers, or in the calling process.")
    seed: Seed = option(0, "Seeds each model.")


def check_pairs(options: PairOptions) -> None:
    if len(options.source) != len(options.target):
        raise InputError(
            f"There are {len(options.source)} --source files and {len(options.target)} --target. Give them in pairs."
        )
    if options.valid_references and len(options.valid_source) != 1:
        raise InputError("--valid-references are alternative targets for exactly one --valid-source. Give that one.")
    if len(options.valid_source) != len(options.valid_target or options.valid_references[:1]):
        raise InputError("Give one --valid-target for each --valid-source, in the same order.")
    if options.add_vocab and not options.named_tokenizer:
        raise InputError("--add-vocab extends the tokenizer of --base. For a new tokenizer, give --vocab-size.")


def check_pairs_are_given(options: PairOptions) -> None:
    check_pairs(options)
    if not (options.source or options.data.sources):
        raise InputError(
            f"No data was given. Name a table of pairs, or: lmkiln train {options.task} --source FILE --target FILE"
        )
