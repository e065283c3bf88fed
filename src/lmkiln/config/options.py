"""Every option, with its type and its help. `None` means that lmkiln derives the value."""

import codecs
import json
import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from lmkiln.config.units import parse_count, parse_duration


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _numbers(value: Any) -> Any:
    """`0.9 0.95` and `0.9,0.95` mean the same."""
    items = _as_list(value)
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number, not true or false.")
    return parse_count(value) if isinstance(value, str) else value


def _duration(value: Any) -> str:
    parse_duration(str(value))
    return str(value).strip()


def _timeout(value: Any) -> str:
    text = str(value).strip()
    text += "s" if text.replace(".", "", 1).isdigit() else ""
    if not parse_duration(text).is_time:
        raise ValueError(f"{text!r} is not a time. Write it like 90s or 10min.")
    return text


def _warmup(value: Any) -> Any:
    try:
        share = float(value)
    except (TypeError, ValueError):
        return _duration(value)
    if not 0 <= share < 1:
        raise ValueError(f"give a share of the budget below 1, such as 0.05, or a unit, such as {value}steps.")
    return share


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Common ones are utf-8, utf-16 and cp1252.") from None
    return codecs.lookup(name).name


def _assignments(value: Any) -> Any:
    """KEY=VALUE pairs. A value is JSON where it can be, and text otherwise."""
    if isinstance(value, dict):
        return value
    fields = {}
    for item in _as_list(value):
        key, equals, text = str(item).partition("=")
        if not equals:
            raise ValueError(f"{item!r} is not of the form KEY=VALUE.")
        try:
            fields[key] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            fields[key] = text
    return fields


def _names(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value) if type(value) is int else value


def _split(value: Any) -> str:
    parts = str(value).strip().split("/")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts) or sum(map(int, parts)) != 100:
        raise ValueError(f"{value!r} is not three percentages that add up to 100, such as 80/10/10.")
    return "/".join(parts)


Location = Annotated[str, BeforeValidator(_path), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Count = Annotated[int, BeforeValidator(_count), Field(gt=0)]
Column = Annotated[str, BeforeValidator(_names)]
Amount = Annotated[str, BeforeValidator(_duration)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Language = Annotated[str, Field(pattern=r"^[a-z]{2,3}([_-][A-Za-z]{2,4})?$")]
TextMetric = Literal["bleu", "chrf", "rouge"]
TextMetrics = Annotated[list[TextMetric], BeforeValidator(_numbers)]
TRAINED_TOKENIZERS = ("bpe", "wordpiece", "unigram")
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "llmc", "uint16", "int32"]


def option(default: Any, help: str) -> Any:
    return Field(default=default, description=help)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class ReadOptions(Options):
    format: Format = option("auto", "How the files are laid out. By default, told from content and name.")
    documents: Literal["file", "paragraph", "line"] = option("file", "What one record is in a text file.")
    column: Column | None = option(None, "The column or JSON field that holds the text. For pairs, give two.")
    encoding: Annotated[str, AfterValidator(_encoding)] | None = option(None, "The files' text encoding.")
    skip_damaged: bool = option(False, "Skip and count damaged records instead of stopping.")
    limit: Count | None = option(None, "Read only the first N records (of token files, N tokens).")
    config: str | None = option(None, "The configuration of a Hub data set.")
    split: str | None = option(None, "The split of a Hub data set (default: train).")


class RowOptions(ReadOptions):
    length: Count | None = option(None, "Tokens in a row.")
    label: Column | None = option(None, "The column or JSON field that holds a classifier's label.")


class DataOptions(RowOptions):
    sources: Locations = option([], "Files, folders, globs or URLs.")
    label_kind: Literal["class", "score"] | None = option(None, "Whether labels are classes or real numbers.")
    pack: bool = option(True, "Fill each row with text. Without it, an encoder gets one record a row.")
    shuffle: bool = option(True, "Visit the data in a new random order each epoch.")
    stream: bool = option(False, "Train while reading, without storing the prepared data.")
    temperature: Positive | None = option(None, "Languages are sampled by size^(1 / this). Default: 5.")
    weights: Annotated[list[Positive], BeforeValidator(_numbers)] | None = option(
        None, "Each source's share of the training tokens, in the order given."
    )


class CleanOptions(Options):
    duplicates: Literal["keep", "exact", "near"] = option("keep", "Which repeated records to drop.")
    min_length: Count | None = option(None, "Drop records with fewer characters.")
    max_length: Count | None = option(None, "Drop records with more characters.")
    max_tokens_per_character: Positive | None = option(
        None, "Drop records that compress worse than this under the tokenizer."
    )


class ModelOptions(Options):
    arch: str | None = option(None, "The stock architecture, by its transformers name.")
    size: Count | None = option(None, "Pick a shape with about this many parameters, such as 124M.")
    layers: Count | None = option(None, "Number of layers.")
    width: Count | None = option(None, "Hidden size.")
    heads: Count | None = option(None, "Number of attention heads.")
    context: Count | None = option(None, "The longest input that the model takes, in tokens.")
    dropout: Share | None = option(None, "Dropout rate.")
    set: Annotated[dict[str, Any], BeforeValidator(_assignments)] = option(
        {}, "KEY=VALUE for any field of the stock config. Repeatable."
    )


class MaskOptions(Options):
    rate: Annotated[float, Field(gt=0, lt=1)] | None = option(None, "The share of tokens to predict.")
    split: Annotated[str, BeforeValidator(_split)] | None = option(
        None, "The percentages of those that are masked, swapped at random and left alone, such as 80/10/10."
    )
    whole_word: bool = option(False, "Choose all of a word's tokens together.")


class NoiseOptions(Options):
    kind: Literal["infill", "span"] | None = option(None, "BART's text infilling, or T5's span corruption.")
    rate: Annotated[float, Field(gt=0, lt=1)] | None = option(None, "The share of the text that is hidden.")
    span: Annotated[float, Field(ge=1, le=1000)] | None = option(None, "A hidden span's mean length.")
    shuffle: bool | None = option(None, "Shuffle the sentences too. By default, unless a record is a line.")


class LoraOptions(Options):
    rank: Count | None = option(None, "Train low-rank adapters of this rank on --base, and save them merged.")
    alpha: Positive | None = option(None, "The adapters' scale is alpha / rank (default: 2).")
    dropout: Share = option(0.0, "Dropout on the adapters' input.")
    targets: Annotated[list[str], BeforeValidator(_numbers)] | None = option(
        None, "The names of the layers to adapt, such as q_proj. By default, every linear layer in the blocks."
    )


class OptimizerOptions(Options):
    name: Literal["muon", "adamw"] | None = option(None, "Muon with AdamW for the rest, or AdamW alone.")
    matrix_lr: Positive | None = option(None, "Peak rate of the matrices inside the layers.")
    embedding_lr: Positive | None = option(None, "Peak rate of the embedding.")
    output_lr: Positive | None = option(None, "Peak rate of the output layer.")
    lr: Positive | None = option(None, "Plain AdamW's one peak rate. Selects AdamW.")
    betas: Annotated[list[Share], BeforeValidator(_numbers), Field(min_length=2, max_length=2)] | None = option(
        None, "AdamW's two betas."
    )
    weight_decay: Annotated[float, Field(ge=0)] | None = option(None, "Decoupled weight decay of matrices.")
    clip: Annotated[float, Field(ge=0)] | None = option(None, "Largest gradient norm; 0 turns clipping off.")


class ScheduleOptions(Options):
    name: Literal["trapezoid", "linear", "cosine", "constant"] | None = option(
        None, "How the rate falls after warm-up."
    )
    warmup: Annotated[float | str, BeforeValidator(_warmup)] | None = option(
        None, "A share of the budget (0.05), or an amount with a unit (100steps)."
    )


class TrainOptions(Options):
    task: str = option("", "What to train.")
    budget: Amount = option("10min", "90s, 10min, 24h, 2000steps, 500M-tokens or 3epochs.")
    out: Location | None = option(None, "The run folder. By default a new one under runs/.")
    valid: Locations = option([], "Validation data. Without it a share of the data is held out.")
    source: Locations = option([], "A file of source lines. Repeat it, with --target, for more directions.")
    target: Locations = option([], "The file whose lines answer those of --source.")
    valid_source: Locations = option([], "The same, for validation.")
    valid_target: Locations = option([], "The same, for validation.")
    valid_references: Locations = option([], "Alternative targets for one --valid-source.")
    language: Language | None = option(None, "The data's one language, such as en.")
    source_language: Language | None = option(None, "Where the files' names don't say.")
    target_language: Language | None = option(None, "Where the files' names don't say.")
    prefix: str | None = option(None, "Text to put before each source, such as T5's `summarize:`.")
    add_vocab: Count | None = option(None, "Add up to this many tokens, learnt from the data, to those of --base.")
    label_smoothing: Share | None = option(None, "By default 0.1 if the data is seen several times.")
    metric: TextMetric | None = option(None, "What picks an encoder-decoder's best step.")
    patience: Annotated[int, Field(ge=0)] | None = option(
        None, "Stop after this many validations with no better model; 0 for never."
    )
    base: Location | None = option(None, "Start from this run folder, model folder or Hub model.")
    tokenizer: Location | None = option(None, "bpe, wordpiece, unigram, bytes, or a tokenizer's name or path.")
    lowercase: bool = option(False, "Make a new tokenizer that lower-cases its input.")
    vocab_size: Count | None = option(None, "The size of a new tokenizer's vocabulary.")
    batch_tokens: Count | None = option(None, "Tokens in one step.")
    batch_ramp: Annotated[list[Count], BeforeValidator(_numbers), Field(min_length=2, max_length=2)] | None = option(
        None, "Instead, the tokens in the first step and in the last. The batch grows over 60% of the budget."
    )
    micro_batch_tokens: Count | None = option(None, "The most tokens in one forward pass.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    precision: Literal["auto", "fp32", "bf16"] = option("auto", "The precision of matrix products.")
    compile: bool | None = option(None, "Use torch.compile. By default, when the budget repays it.")
    seed: Seed = option(0, "Seeds the weights, the data order and dropout.")
    stall_timeout: Annotated[str, BeforeValidator(_timeout)] = option("5min", "How long a run may go without progress.")
    checkpoint_every: Amount | None = option(None, "Interval between checkpoints, in any budget unit.")
    keep_checkpoints: Count = option(2, "How many checkpoints to keep.")
    evaluate_every: Amount | None = option(None, "Interval between validations, in any budget unit.")
    dry_run: bool = option(False, "Print the plan, take one real step, and write no run.")
    data: DataOptions = Field(default_factory=DataOptions)
    clean: CleanOptions = Field(default_factory=CleanOptions)
    model: ModelOptions = Field(default_factory=ModelOptions)
    mask: MaskOptions = Field(default_factory=MaskOptions)
    noise: NoiseOptions = Field(default_factory=NoiseOptions)
    lora: LoraOptions = Field(default_factory=LoraOptions)
    optimizer: OptimizerOptions = Field(default_factory=OptimizerOptions)
    schedule: ScheduleOptions = Field(default_factory=ScheduleOptions)

    @property
    def named_tokenizer(self) -> str | None:
        """The tokenizer to load, or None if one is to be trained."""
        return None if self.tokenizer in TRAINED_TOKENIZERS else self.tokenizer or self.base


class ResumeOptions(Options):
    budget: Amount | None = option(None, "A new total, which extends the run.")


class DemoOptions(Options):
    budget: Amount = option("45s", "How long to train.")
    out: Location | None = option(None, "The run folder. By default runs/demo, or the next free name.")


class DecodingOptions(Options):
    max_new_tokens: Count | None = option(
        None, "The most tokens to add: by default 100, or for an encoder-decoder three times its input's and 10."
    )
    greedy: bool = option(False, "Always take the likeliest token.")
    beams: Count | None = option(None, "Beam search's width: by default 4 for an encoder-decoder, and else off.")
    length_penalty: float = option(1.0, "A beam's score is its log probability over its length to this power.")
    no_repeat_ngram: Annotated[int, Field(ge=0)] = option(0, "Never repeat a run of this many tokens; 0 for off.")
    source_language: Language | None = option(None, "A language code, such as en.")
    target_language: Language | None = option(None, "A language code, such as de.")
    prefix: str | None = option(None, "Text to put before each source, such as T5's `summarize:`.")
    batch_size: Count | None = option(None, "Inputs decoded at once.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")


class GenerateOptions(DecodingOptions):
    input: Location | None = option(None, "A file with one prompt a line; - is standard input.")
    output: Location | None = option(None, "A file to write, with one line for each prompt.")
    temperature: Annotated[float, Field(ge=0)] = option(0.8, "Higher is more varied, and 0 is greedy.")
    top_k: Annotated[int, Field(ge=0)] = option(0, "Sample among the K likeliest tokens; 0 for all.")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(0.95, "Sample within this much probability.")
    seed: Seed | None = option(None, "Makes sampling repeatable.")
    n_best: Count = option(1, "Give this many outputs for each input, with their scores, as JSON Lines.")
    score: Location | None = option(None, "Instead of generating, give the log probability of this file's lines.")


class ScoreOptions(Options):
    metric: TextMetrics = option(["bleu", "chrf"], "Any of bleu, chrf and rouge.")
    hypotheses: Location | None = option(None, "A file of outputs, one a line.")
    references: Locations = option([], "Files of right answers, line by line.")
    target_language: Language | None = option(None, "A language code. BLEU splits zh, ja, ko and th by character.")


class EvaluateOptions(DecodingOptions):
    source: Location | None = option(None, "For an encoder-decoder, a file of source lines.")
    target: Location | None = option(None, "Their right answers.")
    references: Locations = option([], "Further right answers.")
    metric: TextMetrics | None = option(None, "Any of bleu, chrf and rouge.")
    suite: Literal["glue"] | None = option(None, "Instead of scoring DATA, fine-tune on each task of a suite.")
    suite_data: Location | None = option(None, "The folder that holds the suite's tasks.")
    budget: Amount | None = option(None, "The budget for each task of a suite (default: 3epochs).")
    out: Location | None = option(None, "Where a suite's runs go. By default a new folder under runs/.")
    data: RowOptions = Field(default_factory=RowOptions)


class PredictOptions(Options):
    input: Location | None = option(None, "A table, or a file with one text a line; - is standard input.")
    output: Location | None = option(None, "A file to write, with one line for each input.")
    probabilities: bool = option(False, "Write JSON Lines, with each label's or likely token's probability.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    data: ReadOptions = Field(default_factory=ReadOptions)


class RecordsOptions(Options):
    data: ReadOptions = Field(default_factory=ReadOptions)


class BatchesOptions(Options):
    steps: str = option(":", "START:END; 0:10 is the first ten steps.")
