"""The options that all tasks share, for training and of reading data. `None` means that lmkiln derives the value."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from lmkiln.config import limits, values
from lmkiln.config.limits import at_most
from lmkiln.config.values import (
    TRAINED_TOKENIZERS,
    Amount,
    Code,
    Column,
    Count,
    Format,
    Launcher,
    Location,
    Locations,
    Options,
    Parallel,
    Positive,
    Seed,
    Share,
    SlurmWord,
    option,
)

Length = Annotated[Count, at_most(limits.MAX_CONTEXT)]
BatchTokens = Annotated[Count, at_most(limits.MAX_BATCH_TOKENS)]
Rate = Annotated[Positive, at_most(limits.MAX_RATE)]
Layers = Annotated[str, BeforeValidator(values.layer_numbers)]
Processes = Annotated[Count, at_most(limits.MAX_PROCESSES)]


def _shallow_enough(fields: dict[str, Any]) -> dict[str, Any]:
    """Refuses too many layers under any config's name for them. Each is built before a model can be measured."""
    for key, value in fields.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int) and value > limits.MAX_LAYERS:
            raise ValueError(f"{key}={value} is over the limit of {limits.MAX_LAYERS} layers.")
    return fields


class ReadOptions(Options):
    format: Format = option("auto", "How the files are laid out. By default, told from content and name.")
    documents: Literal["file", "paragraph", "line", "endoftext"] = option(
        "file", "What one record is in a text file. With endoftext, lines of <|endoftext|> part them."
    )
    column: Column | None = option(None, "The column or JSON field that holds the text. For pairs, give two.")
    encoding: Annotated[str, AfterValidator(values.encoding_name)] | None = option(None, "The files' text encoding.")
    skip_damaged: bool = option(False, "Skip and count damaged records instead of stopping.")
    limit: Count | None = option(None, "Read only the first N records (of token files, N tokens).")
    config: str | None = option(None, "The configuration of a Hub data set.")
    split: str | None = option(None, "The split of a Hub data set (default: train), or a workbook's sheet.")


class RowOptions(ReadOptions):
    length: Length | None = option(None, "Tokens in a row.")
    label: Column | None = option(None, "The column or JSON field that holds a classifier's label.")


class DataOptions(RowOptions):
    sources: Locations = option([], "Files, folders, globs or URLs.", "data")
    shuffle: bool = option(True, "Visit the data in a new random order each epoch.")
    stream: bool = option(False, "Train while reading, without storing the prepared data.")
    weights: Annotated[list[Positive], BeforeValidator(values.listed)] | None = option(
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
    arch: Annotated[str, BeforeValidator(values.class_name)] | None = option(
        None, "A stock architecture, by its transformers name, or your own: FILE.py:Class."
    )
    size: Annotated[Count, at_most(limits.MAX_PARAMETERS)] | None = option(
        None, "Pick a shape with about this many parameters, such as 124M."
    )
    layers: Annotated[Count, at_most(limits.MAX_LAYERS)] | None = option(None, "Number of layers.")
    width: Annotated[Count, Field(ge=4), at_most(limits.MAX_WIDTH)] | None = option(None, "Hidden size.")
    heads: Annotated[Count, at_most(limits.MAX_HEADS)] | None = option(None, "Number of attention heads.")
    context: Length | None = option(None, "The longest input that the model takes, in tokens.")
    dropout: Share | None = option(None, "Dropout rate.")
    keep_layers: Layers | None = option(None, "Start from only these layers of --base: half, or such as 0,2,5.")
    keep_decoder_layers: Layers | None = option(None, "Other layers than those, for an encoder-decoder's decoder.")
    set: Annotated[dict[str, Any], BeforeValidator(values.assignments), AfterValidator(_shallow_enough)] = option(
        {}, "KEY=VALUE for any field of the stock config. Repeatable."
    )


class LoraOptions(Options):
    rank: Annotated[Count, at_most(limits.MAX_LORA_RANK)] | None = option(
        None, "Train low-rank adapters of this rank on --base, and save them in peft's format."
    )
    alpha: Positive | None = option(None, "The adapters' scale is alpha / rank (default: 2).")
    dropout: Share = option(0.0, "Dropout on the adapters' input.")
    targets: Annotated[list[str], BeforeValidator(values.listed)] | None = option(
        None, "The names of the layers to adapt, such as q_proj. By default, every linear layer in the blocks."
    )
    bits: Annotated[int, AfterValidator(values.bits)] | None = option(
        None, "4 rounds the frozen layers to 4 bits (QLoRA), and 16 never does. By default, 4 if nothing else fits."
    )
    merge: bool = option(True, "Also save the base with the adapters merged in.")


class OptimizerOptions(Options):
    name: Literal["muon", "adamw"] | None = option(None, "Muon with AdamW for the rest, or AdamW alone.")
    matrix_lr: Rate | None = option(None, "Peak rate of the matrices inside the layers.")
    embedding_lr: Rate | None = option(None, "Peak rate of the embedding.")
    output_lr: Rate | None = option(None, "Peak rate of the output layer.")
    lr: Rate | None = option(None, "Plain AdamW's one peak rate. Selects AdamW.")
    betas: Annotated[list[Share], BeforeValidator(values.listed), Field(min_length=2, max_length=2)] | None = option(
        None, "AdamW's two betas."
    )
    weight_decay: Annotated[float, Field(ge=0)] | None = option(None, "Decoupled weight decay of matrices.")
    clip: Annotated[float, Field(ge=0)] | None = option(None, "Largest gradient norm; 0 turns clipping off.")


class ScheduleOptions(Options):
    name: Literal["trapezoid", "linear", "cosine", "constant"] | None = option(
        None, "How the rate falls after warm-up."
    )
    warmup: Annotated[float | str, BeforeValidator(values.warmup)] | None = option(
        None, "A share of the budget (0.05), or an amount with a unit (100steps)."
    )


class SlurmOptions(Options):
    partition: SlurmWord | None = option(None, "The partition to submit to.")
    nodes: Count = option(1, "Number of nodes.")
    gpus: Annotated[int, Field(ge=0)] = option(0, "GPUs on each node, with a process for each.")
    cpus: Count | None = option(None, "Cores for each process. By default four for each GPU.")
    memory: SlurmWord | None = option(None, "Memory on each node, such as 64G.")
    time: Annotated[str, BeforeValidator(values.slurm_time)] | None = option(
        None, "One job's time limit, such as 4h. By default a time budget and 30 minutes, or else 24h."
    )
    constraint: SlurmWord | None = option(None, "The features that the nodes must have.")
    account: SlurmWord | None = option(None, "The account to charge.")


class TrainOptions(Options):
    task: Annotated[str, BeforeValidator(values.class_name)] = option("", "What to train.")
    budget: Amount = option("10min", "90s, 10min, 24h, 2000steps, 500M-tokens or 3epochs.")
    out: Location | None = option(None, "The run folder. By default a new one under runs/.")
    valid: Locations = option([], "Validation data. Without it a share of the data is held out.", "validation data")
    patience: Annotated[int, Field(ge=0)] | None = option(
        None, "Stop after this many validations with no better model; 0 for never."
    )
    base: Location | None = option(
        None, "Start from this run folder, model folder or Hub model (NAME[@REVISION]).", "model"
    )
    freeze: Annotated[int | str, BeforeValidator(values.frozen)] | None = option(
        None, "Leave so many of the lowest layers of --base as they are, or its encoder, decoder or embeddings."
    )
    teacher: Location | None = option(None, "Also learn what this trained model predicts (distillation).", "model")
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = option(0.5, "The teacher's share of each target.")
    tokenizer: Location | None = option(None, "bpe, wordpiece, unigram, bytes, or a tokenizer's name or path.", "model")
    lowercase: bool = option(False, "Make a new tokenizer that lower-cases its input.")
    vocab_size: Count | None = option(None, "The size of a new tokenizer's vocabulary.")
    vocab_for: Annotated[str, AfterValidator(values.hardware)] | None = option(
        None, "Size the vocabulary for this hardware, such as T4, 8xH100 or cpu, and not for what is found here."
    )
    batch_tokens: BatchTokens | None = option(None, "Tokens in one step.")
    batch_ramp: (
        Annotated[list[BatchTokens], BeforeValidator(values.listed), Field(min_length=2, max_length=2)] | None
    ) = option(None, "Instead, the tokens in the first step and in the last. The batch grows over 60% of the budget.")
    micro_batch_tokens: BatchTokens | None = option(None, "The most tokens in one forward pass.")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|xla|cuda(:\d+)?)$")] = option(
        "auto", "auto, cpu, mps, xla, cuda or cuda:N."
    )
    processes: Processes | None = option(None, "Ranks on this machine. By default, one for each GPU.")
    parallel: Parallel = option(
        "auto", "Whether each rank holds the whole model, or a share. By default, the whole if it fits."
    )
    launcher: Launcher = option("local", "Train in supervised workers, in the calling process, or in a Slurm job.")
    track: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(values.listed)] = option(
        [], "Also send the metrics to tensorboard, wandb or both."
    )
    code: Code = option([], "Files or modules that define the classes which --base or --config needs.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] = option("auto", "The precision of matrix products.")
    compile: bool | None = option(None, "Use torch.compile. By default, when the budget repays it.")
    seed: Seed = option(0, "Seeds the weights, the data order and dropout.")
    stall_timeout: Annotated[str, BeforeValidator(values.timeout)] = option(
        "5min", "How long a run may go without progress."
    )
    checkpoint_every: Amount | None = option(None, "Interval between checkpoints, in any budget unit.")
    keep_checkpoints: Count = option(2, "How many checkpoints to keep.")
    keep_every: Amount | None = option(None, "Keep a model in RUN/milestones at this interval, in any budget unit.")
    questions: Locations = option(
        [], "Files of multiple-choice questions or minimal pairs, to score in each validation.", "validation data"
    )
    evaluate_every: Amount | None = option(None, "Interval between validations, in any budget unit.")
    dry_run: bool = option(False, "Print the plan, take one real step, and write no run.")
    plan_for: Annotated[str, AfterValidator(values.cards)] | None = option(
        None, "With --dry-run, plan for GPUs such as T4, 24GB or 8xH100. No weights are loaded, and no step is taken."
    )
    data: DataOptions = Field(default_factory=DataOptions)
    clean: CleanOptions = Field(default_factory=CleanOptions)
    model: ModelOptions = Field(default_factory=ModelOptions)
    lora: LoraOptions = Field(default_factory=LoraOptions)
    optimizer: OptimizerOptions = Field(default_factory=OptimizerOptions)
    schedule: ScheduleOptions = Field(default_factory=ScheduleOptions)
    slurm: SlurmOptions = Field(default_factory=SlurmOptions)

    @property
    def named_tokenizer(self) -> str | None:
        """The tokenizer to load, or None if one is to be trained."""
        return None if self.tokenizer in TRAINED_TOKENIZERS else self.tokenizer or self.base or self.teacher

    @property
    def source_of_tokenizer(self) -> str:
        """The flag that names that tokenizer."""
        if self.tokenizer:
            return "--tokenizer"
        return "--base" if self.base else "--teacher"
