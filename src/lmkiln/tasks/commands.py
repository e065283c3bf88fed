"""What `generate`, `predict` and `evaluate` do with a finished model. A task overrides those that it can serve."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch

from lmkiln.config.commands import EmbedOptions, EvaluateOptions, GenerateOptions, PredictOptions
from lmkiln.data.batching.batch import Batch
from lmkiln.data.reading.corpus import Corpus
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.forward.objective import eval_step
from lmkiln.models.forward.whole_batch import evaluated_loss
from lmkiln.models.generation.exported import Facts
from lmkiln.scoring.findings import dumped
from lmkiln.tasks import AllOptions
from lmkiln.tasks.base import BaseTask, ExampleTask
from lmkiln.tasks.completions import Completion
from lmkiln.tasks.kinds import DECODER, ENCODER_DECODER
from lmkiln.tasks.prediction import record_predictions, records_of
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.trained_model import Loaded, load, wrong_kind
from lmkiln.tasks.wrong_task import WrongTask
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Prompt = str | Sequence[Mapping[str, Any]]  # Text, or for a chat model a list of messages.
Replier = Callable[[Prompt, Callable[[str], None]], str]  # It shows a reply as it comes, and returns it.
T = TypeVar("T")


@dataclass(frozen=True)
class About:
    """Says how a model is used. The server's page offers what this lists."""

    use: Literal["predict", "complete", "converse", "rewrite", "vectors"]
    texts: int = 1  # In one input.
    has_probabilities: bool = False
    takes_records: bool = False  # An input may be a dict of fields.
    example: str = ""
    directions: Sequence[tuple[str | None, str | None]] = ()  # The languages of the source and the target.
    controls: Mapping[str, float] = field(default_factory=dict)  # With their defaults.


class ExportedHead(torch.nn.Module):
    """Adds outputs and files to a model's ONNX export. Most models need none."""

    outputs: Sequence[str] = ()

    def forward(self, output: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return ()

    def add_files(self, folder: Path) -> None:
        pass


class ModelCommands:
    def __init__(self, spec: TaskSpec, place: str, reporter: Reporter) -> None:
        self.spec = spec
        self.place = place
        self.reporter = reporter
        self.is_export = Facts.at(place) is not None  # CTranslate2 runs it.
        self._kept: dict[tuple[str, str], Any] = {}

    def open(self, device: str) -> None:
        """Loads the model now, so that the first call doesn't have to."""
        self.load(device)

    def about(self, device: str) -> About:
        """Returns what a server needs to know of the model."""
        return About("predict", takes_records=True)

    def complete(self, completions: Sequence[Completion], options: GenerateOptions) -> None:
        """Writes the completions in one batch, and ends each of them."""
        raise wrong_kind(self.place, DECODER)

    def generate(
        self, prompts: Iterable[Prompt | None], targets: Iterable[str] | None, options: GenerateOptions
    ) -> Iterator[Any]:
        """Yields one output for each prompt, in order. None stands for an empty line, and gives an empty output."""
        raise wrong_kind(self.place, DECODER)

    def conversation(self, options: GenerateOptions) -> Replier | None:
        """Returns a function that answers messages, if this is a chat model."""
        return None

    def predict(self, inputs: Iterable[str | Sequence[str]] | Corpus, options: PredictOptions) -> Iterator[Any]:
        """Yields one prediction for each input, in order."""
        if issubclass(self.spec.task, ExampleTask) and self.spec.task.predict is not ExampleTask.predict:
            return self._predict_with_the_task(inputs, options)
        if self.spec.kind.generates:
            raise InputError(f"{self.place} writes text, and has no labels or masks. Use `lmkiln generate`.")
        raise InputError(f"lmkiln can't predict with a {self.spec.kind.noun}. Its model card shows how to use it.")

    def _predict_with_the_task(self, inputs: Iterable[Any] | Corpus, options: PredictOptions) -> Iterator[Any]:
        if options.probabilities:
            self.reporter.notice("--probabilities changes nothing here: this model's task decides what is written.")
        loaded = self.load(options.device)
        context = _EvaluationContext(self.spec, loaded, options, self.reporter)
        task: Any = self.spec.task(context)
        longest = getattr(loaded.model.config, "lmkiln_length", None) or context.batches.longest_default_row
        task.length = min(longest, context_of(loaded.model.config))
        return record_predictions(records_of(inputs), partial(task.predict, loaded.model))

    def embed(self, inputs: Iterable[str] | Corpus, options: EmbedOptions) -> Iterator[np.ndarray]:
        """Yields a vector for each input, in order, as arrays of some rows each. Only one task is ever asked."""
        raise NotImplementedError

    def count_tokens(self, texts: Sequence[str], options: EmbedOptions) -> list[int]:
        """Returns how many tokens `embed` reads of each text."""
        raise NotImplementedError

    def exported_head(self, model: Model) -> ExportedHead:
        return ExportedHead()

    def compares_with_base(self, corpus: Corpus | None) -> bool:
        """Tells whether evaluating on this data also needs the model that a run began from."""
        return False

    def evaluate(self, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
        """Returns the model's metrics on all of the corpus, in bounded memory."""
        return evaluate_task(self.spec, self.load(options.device), corpus, options)

    def evaluate_files(self, options: EvaluateOptions) -> dict[str, Any]:
        """Returns the metrics on the files given with --source and --target."""
        raise wrong_kind(self.place, ENCODER_DECODER)

    def load(self, device: str) -> Loaded:
        def first_load() -> Loaded:
            loaded = load(self.place, self.spec.kind, device, self.reporter)
            self.reporter.phase("running the model")
            return loaded

        return self.kept("model", device, first_load)

    def kept(self, name: str, device: str, make: Callable[[], T]) -> T:
        """Returns what `make` returned the first time, for a model that is called again and again."""
        if (name, device) not in self._kept:
            self._kept[name, device] = make()
        return cast(T, self._kept[name, device])


def evaluate_task(spec: TaskSpec, loaded: Loaded, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
    """Runs a task's validation on a finished model, and on all of the corpus."""
    return TaskEvaluation(spec, loaded, corpus, options).scores(loaded.model)


class TaskEvaluation:
    """Holds a corpus as a task's validation data, read with a finished model's tokenizer and settings."""

    def __init__(self, spec: TaskSpec, loaded: Loaded, corpus: Corpus, options: EvaluateOptions) -> None:
        context = _EvaluationContext(spec, loaded, options, corpus.reporter)
        task = spec.task(context)
        self.batches = context.batches
        self._reporter = corpus.reporter
        trained_length = getattr(loaded.model.config, "lmkiln_length", None)  # A user's examples may depend on it.
        self._length = row_length(loaded.model, options, trained_length or self.batches.longest_default_row)
        wrong_task = WrongTask(spec)
        wrong_task.watch(corpus)
        with wrong_task.explaining():
            self.batches.open_for_evaluation(corpus, loaded.model.config, self._length)
        self._recipe = spec.recipe(task, self.batches)

    def scores(self, model: Model) -> dict[str, Any]:
        self._reporter.phase("evaluating")
        objective = self._recipe.objective(model)

        def evaluated(batch: Batch) -> tuple[float, np.ndarray]:
            loss, outputs = eval_step(objective, self._reporter, batch)
            return evaluated_loss(objective, batch, loss, outputs), outputs

        metrics, counts = self.batches.evaluate(model, evaluated, self._length)
        return metrics | counts | dumped(self.batches.findings().sections)


def plain_text(prompt: Prompt | None) -> str | None:
    if prompt is None or isinstance(prompt, str):
        return prompt
    raise InputError("Only a chat model takes a list of messages. Give this one plain text.")


def seed_of(options: GenerateOptions) -> int:
    return torch.seed() if options.seed is None else options.seed


def row_length(model: Model, options: EvaluateOptions, longest_default: int) -> int:
    context = context_of(model.config)
    length = options.data.length or min(context, longest_default)
    if length > context:
        raise InputError(f"--data.length {length} is longer than the model's context of {context}. Lower it.")
    return length


class _EvaluationContext:
    """Constructs a task around a finished model's tokenizer, with no training data."""

    def __init__(
        self, spec: TaskSpec, loaded: Loaded, options: EvaluateOptions | PredictOptions, reporter: Reporter
    ) -> None:
        self.options = AllOptions.model_validate({"data": options.data.model_dump(exclude_unset=True)})
        self.reporter = reporter
        self._spec = spec
        self._tokenizer = loaded.tokenizer

    def attach(self, task: BaseTask) -> None:
        task.tokenizer = self._tokenizer
        self.batches = self._spec.batches(task)
