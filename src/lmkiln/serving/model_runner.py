"""Runs the model on a batch of inputs from several requests, and sends each its own result."""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lmkiln.config.commands import EmbedOptions, GenerateOptions, PredictOptions
from lmkiln.inference.finders import commands_for, embedder_for, predictor_for
from lmkiln.inference.held_model import HeldModel
from lmkiln.serving.job_queue import Item
from lmkiln.supervisor.failures import explanation
from lmkiln.tasks.completions import Completion
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter


class Prompt(NamedTuple):
    """A text or a conversation, with the limits that may differ within a batch."""

    content: Any
    max_tokens: int | None
    stops: Sequence[str]


class ModelRunner:
    def __init__(self, model: HeldModel, device: str, reporter: Reporter) -> None:
        self._model = model
        self._reporter = reporter
        commands = model.commands(predictor_for, reporter)
        commands.open(device)
        self.about = commands.about(device)

    def run(self, batch: Sequence[Item]) -> None:
        """A bad input fails its own request alone, and no failure ends the server."""
        job = batch[0].job
        try:
            job.run(batch, job.options)
        except Exception as error:
            explained = explanation(error)
            jobs = list(dict.fromkeys(item.job for item in batch))
            if isinstance(explained, InputError) and len(jobs) > 1:
                for each in jobs:
                    self.run([item for item in batch if item.job is each])
                return
            if not explained:
                self._reporter.say(traceback.format_exc())
            for item in batch:
                item.send("error", explained or LmkilnError("The model failed. The server's log has the cause."))

    def predictions(self, batch: Sequence[Item], options: PredictOptions) -> None:
        commands = self._model.commands(predictor_for, self._reporter)
        self._send(batch, list(commands.predict([item.input for item in batch], options)))

    def outputs(self, batch: Sequence[Item], options: GenerateOptions) -> None:
        commands = self._model.commands(commands_for, self._reporter)
        self._send(batch, list(commands.generate([item.input for item in batch], None, options)))

    def vectors(self, batch: Sequence[Item], options: EmbedOptions) -> None:
        """Each result is a vector and the number of tokens that were read for it."""
        commands = self._model.commands(embedder_for, self._reporter)
        texts = [item.input for item in batch]
        vectors = np.concatenate(list(commands.embed(texts, options)))
        self._send(batch, list(zip(vectors, commands.count_tokens(texts, options), strict=True)))

    def completions(self, batch: Sequence[Item], options: GenerateOptions) -> None:
        """Each input is a `Prompt`, and each result a `Completion`."""
        self._model.commands(commands_for, self._reporter).complete(list(map(_completion, batch)), options)

    def _send(self, batch: Sequence[Item], results: list[Any]) -> None:
        for item, result in zip(batch, results, strict=True):
            item.send("result", result)


def _completion(item: Item) -> Completion:
    prompt: Prompt = item.input
    return Completion(
        prompt.content,
        show=partial(item.send, "piece"),
        on_end=partial(item.send, "result"),
        is_wanted=lambda: item.job.is_wanted,
        max_tokens=prompt.max_tokens,
        stops=prompt.stops,
    )
