"""All that lmkiln derives for a run, with the reasons. Resuming reuses it instead of deriving it again."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from lmkiln.config.units import format_bytes, format_count

FORMAT_VERSION = 2

Precision = Literal["fp32", "bf16", "fp16", "int16"]
FilePrecision = Literal["fp32", "bf16", "fp16"]
Storage = Literal[FilePrecision, "nf4"]
Compiler = Literal["eager", "kernels", "torch.compile"]


class Workload(BaseModel):
    """What the choice of precision and compiler rests on, kept so that another machine can choose again."""

    flops: float = 0.0
    has_kernels: bool = False
    fixed_shapes: bool = True


class Setup(BaseModel):
    """How the numbers are computed."""

    device: str = "cpu"
    precision: Precision = "fp32"
    compiler: Compiler = "eager"
    threads: int = 1
    micro_batch_tokens: int = 4096
    recompute_activations: bool = False
    processes: int = 1
    parallel: Literal["ddp", "fsdp"] = "ddp"
    frozen: Storage = "fp32"  # How the matrices under adapters are held.
    memory: int = 0  # The bytes that a rank is expected to need at its peak.
    workload: Workload | None = None
    provisional: list[str] = []  # Automatic choices that the machine limited. Resuming makes them again.

    @property
    def is_sharded(self) -> bool:
        return self.parallel == "fsdp" and self.processes > 1

    def describe_threads(self) -> str:
        """Returns the words that follow a CPU's name in the plan, or "" for another device."""
        if self.device != "cpu":
            return ""
        return f", {self.threads} threads" if self.threads > 1 else f", {self.threads} thread"

    def shrink(self, row_length: int) -> str | None:
        """Takes the next step towards less memory, and describes it. Returns None when no step is left."""
        if self.micro_batch_tokens >= 2 * row_length:
            self.micro_batch_tokens = self.micro_batch_tokens // row_length // 2 * row_length
            return f"in micro-batches of {self.micro_batch_tokens:,} tokens"
        if not self.recompute_activations:
            self.recompute_activations = True
            return "with activation checkpointing"
        return None


class Shape(BaseModel):
    """Describes the model's architecture and size, and how its weights start."""

    arch: str
    layers: int
    decoder_layers: int = 0  # Of an encoder-decoder, whose `layers` are its encoder's.
    width: int
    heads: int
    mlp: int
    context: int
    vocab_size: int
    parameters: int
    trained_parameters: int | None = None  # If only some are.
    frozen_layers: int = 0  # The lowest ones, which are not trained. If there are any, nor are the embeddings.
    frozen_parts: list[str] = []  # Those that --freeze names instead.
    table_parameters: int = 0  # Those in embeddings and in the vocabulary's output layer.
    base_precision: FilePrecision | None = None  # Of a base under adapters. Older runs took every base for fp32.
    output_share: float = 1.0  # The share of positions that go through the vocabulary's output layer.
    sampled_tokens: int = 0  # If any, training's softmax on a CPU is over so many, which are drawn anew in each step.
    dropout: float = 0.0
    has_stock_pass: bool = False  # Training calls the stock model, so the dropout has to be in its config.
    has_tuning_pass: bool = False  # A trained decoder of Llama's design goes through lmkiln's own forward pass.
    has_dropout_with_adapters: bool = False  # Runs of format version 1 left it out of lmkiln's own forward pass.
    has_standard_scores: bool = False  # A score's output layer is trained in standard units.
    labels: str | None = None  # In words, the kind and number of a head's outputs.
    initialisation: Literal["tuned", "stock", "base"] = "tuned"
    began_tuned: bool = False  # Of a base model. Its weights are then far larger than a published model's.


class Stage(BaseModel):
    """From this share of the budget on, a step takes `tokens` tokens, in rows of at most `length`."""

    start: float
    tokens: int
    length: int


class Rates(BaseModel):
    """Holds the optimizer's settings. Each learning rate is its peak."""

    name: Literal["muon", "adamw"]
    matrix_lr: float
    embedding_lr: float
    output_lr: float
    vector_lr: float
    momentum: float
    betas: tuple[float, float]
    weight_decay: float
    clip: float
    orthogonalising_rounds: Literal[3, 5] = 5
    updates_used_rows: bool = False  # On a CPU, a step leaves alone the embedding's rows that it didn't use.
    updates_used_output_rows: bool = False  # So it does with the output layer's, of which a sampled softmax uses few.


class Schedule(BaseModel):
    """Says how the learning rates rise and fall."""

    name: Literal["trapezoid", "linear", "cosine", "constant"]
    warmup: float | str
    flat: float


class Validation(BaseModel):
    """Says on how many tokens and how often a run validates, and what it does with the results."""

    tokens: int
    times: int
    keep_best: bool
    averages: bool = False
    patience: int = 0
    cost: float = 1 / 3  # Of a token, beside training on one.
    tuning_share: float = 0.0  # Of a time budget, for the task to tune the finished model.
    tuning_tokens: int = 0  # Of validation data, in each of its trials.


class FineTuning(BaseModel):
    """Says how a trained model with a head makes the most of its budget."""

    head_examples: int = 0  # The head is solved on at most so many, before the first step.
    head_seconds: float | None = None  # By when the pass over those must end.
    kept_examples: int = 0  # The frozen layers' states are kept for so many, where that can be done.
    has_dropout: bool = True


class PassLimit(BaseModel):
    """Where a run ends if a time budget would take it further."""

    passes: int
    is_expected: bool  # To come before the time is up.


@dataclass(frozen=True)
class Traits:
    """Holds what the planner needs to know of a task.

    The defaults are a decoder's. benchmarks/sweep.py compares the plans that they give with others nearby.
    """

    arch: str = "qwen3"
    head_size: int = 64
    has_two_sides: bool = False
    output_share: float = 1.0
    signal: float = 1.0  # What a token teaches, beside a decoder's.
    rates: tuple[float, float, float, float] = (0.03, 0.2, 0.008, 0.01)  # Matrix, embedding, output, vector.
    tuning_rates: tuple[float, float, float, float] = (0.01, 0.07, 0.003, 0.003)  # For a base that began tuned.
    weight_size: float | None = None  # Of a published decoder that is to be tuned in small steps, at rates to suit it.
    batch_scale: float = 1.0
    output_rate_scale: float = 1.0
    contexts: tuple[int, int, int, int] = (256, 512, 1024, 2048)  # As the budget grows.
    warmup: float = 0.0
    dropout_from_passes: float = 2
    smooths_labels: bool = False
    label_smoothing: float | None = None  # If the user gave it.
    validation_cost: float = 1 / 3
    tuning_share: float = 0.0
    short_rows: int | None = 256  # The least that early rows are cut to.
    brief_run_rows: int | None = None  # For a run whose batch would hold few rows of the context's length.
    starts_from_counts: bool = False
    counted_rate_scales: tuple[float, float, float] = (1, 1, 1)  # After such a start: matrix, embedding, output.
    counted_signal: float | None = None  # If a token teaches more after such a start.
    samples_per_width: int = 0  # If a new model's softmax may be sampled, over how many tokens for each feature.
    keeps_best: bool = False
    freezes: bool = False  # Whether a trained model's lower layers are frozen when a time budget is short.
    solved_outputs: int = 0  # Of a new head that can be solved for, on a trained model's frozen features.
    row_lengths: dict[int, int] | None = None  # Where a block is an example, how many there are of each length.
    packs_examples: bool = False
    longest_side: int | None = None  # Where such a length is a source's and a target's together.


class Plan(BaseModel):
    """Holds what plan.json does. A field that is added needs a default that keeps older runs as they were."""

    format_version: int = FORMAT_VERSION
    task: str
    expected_tokens: int
    pass_limit: PassLimit | None = None
    model: Shape
    bigram_tokens: int = 0  # How much text is counted to start the embedding and output layer.
    fine_tuning: FineTuning | None = None
    block_length: int  # Where a block is an example, the longest.
    tokens_per_block: float
    weighs_tokens: bool = False  # Without it, --data.weights shares out blocks, which may be examples of any length.
    stages: list[Stage]
    optimizer: Rates
    schedule: Schedule
    label_smoothing: float = 0.0
    validation: Validation
    setup: Setup
    reasons: dict[str, str]

    @property
    def batch_tokens(self) -> int:
        """The tokens in the largest step."""
        return max(stage.tokens for stage in self.stages)

    @property
    def head_examples(self) -> int:
        """The most examples that the head is solved on. It is 0 if the head is only trained by steps."""
        return self.fine_tuning.head_examples if self.fine_tuning and not self.setup.is_sharded else 0

    def describe(self) -> str:
        """Returns the plan as a table of values and reasons, for the user."""
        values = self.values()
        width = max(map(len, values.values()))
        lines = (f"  {name:<12}{value:<{width}}  {self.reasons.get(name, '')}" for name, value in values.items())
        table = "\n".join(["Plan:", *(line.rstrip() for line in lines)])
        if not (self.pass_limit and self.pass_limit.is_expected):
            return table
        return (
            f"{table}\nThe budget is more than this data can use, so the run will end early, after "
            f"{self.pass_limit.passes} passes. {self.advice_on_small_data(self.pass_limit.passes)}"
        )

    def advice_on_small_data(self, passes: float) -> str:
        base = "" if self.model.initialisation == "base" else ", or start from a trained one with --base"
        return (
            f"For a better model, add data{base}. "
            f"To go further all the same, give a budget in epochs, such as --budget {2 * round(passes)}epochs."
        )

    def values(self) -> dict[str, str]:
        """Returns the plan's values in words, under the names that `reasons` uses."""
        model = self.model
        rates = self.optimizer
        setup = self.setup
        layers = f"{model.layers} + {model.decoder_layers}" if model.decoder_layers else model.layers
        smoothing = f", smoothing {self.label_smoothing:.2g}" if self.label_smoothing else ""
        dropout = 0 if self.fine_tuning and not self.fine_tuning.has_dropout else model.dropout
        keep_best = ", keep best" if self.validation.keep_best else ""
        recomputed = ", recomputed" if setup.recompute_activations else ""

        def ramp(values: list[Any]) -> str:
            return " > ".join(f"{value:,}" for value in dict.fromkeys([values[0], values[-1]]))

        rows = {
            "tokens": f"about {format_count(self.expected_tokens)}",
            "vocabulary": f"{model.vocab_size:,}",
            "model": f"{model.arch} {layers} x {model.width}, {format_count(model.parameters)}",
            "labels": model.labels,
            "start": f"counts of {format_count(self.bigram_tokens)} tokens" if self.bigram_tokens else None,
            "softmax": f"over {model.sampled_tokens:,} sampled tokens" if model.sampled_tokens else None,
            "head": f"solved on up to {self.head_examples:,} examples" if self.head_examples else None,
            "frozen": f"{model.frozen_layers} layers" if model.frozen_layers else ", ".join(model.frozen_parts) or None,
            "context": f"{model.context:,}",
            "rows": ramp([stage.length for stage in self.stages]),
            "batch": ramp([stage.tokens for stage in self.stages]) + " tokens",
            "trained": f"about {format_count(model.trained_parameters)}" if model.trained_parameters else None,
            "weights": f"frozen in {setup.frozen}" if model.base_precision else None,
            "optimizer": rates.name,
            "rates": "/".join(f"{lr:.2g}" for lr in (rates.matrix_lr, rates.embedding_lr, rates.output_lr)),
            "schedule": self.schedule.name,
            "regularise": f"dropout {dropout:.2g}, decay {rates.weight_decay:.2g}{smoothing}",
            "validation": f"{format_count(self.validation.tokens)} tokens{keep_best}",
            "device": setup.device + setup.describe_threads(),
            "processes": f"{setup.processes}, {setup.parallel}" if setup.processes > 1 else None,
            "precision": setup.precision,
            "compiler": setup.compiler,
            "micro-batch": f"{setup.micro_batch_tokens:,} tokens{recomputed}",
            "memory": f"about {format_bytes(setup.memory)}" if setup.memory else None,
        }
        return {name: value for name, value in rows.items() if value is not None}
