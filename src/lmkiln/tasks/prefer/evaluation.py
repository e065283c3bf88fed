"""Scores a finished decoder on preferences, against the model that it was trained from."""

from typing import Any

import numpy as np
import torch

from lmkiln.config.commands import EvaluateOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.tasks.commands import ModelCommands, TaskEvaluation
from lmkiln.tasks.kinds import DECODER
from lmkiln.tasks.prefer import SPEC
from lmkiln.tasks.prefer.batches import PreferBatches
from lmkiln.tasks.prefer.metrics import likelihood_metrics, reward_metrics
from lmkiln.tasks.trained_model import load


def evaluate_pairs(commands: ModelCommands, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
    """The two models are loaded one after the other."""
    reporter = corpus.reporter
    loaded = commands.load(options.device)
    evaluation = TaskEvaluation(SPEC, loaded, corpus, options)
    batches = evaluation.batches
    assert isinstance(batches, PreferBatches)

    def log_probabilities(model: Model) -> np.ndarray:
        """With an empty table, a model is taken for its own reference, and so fills it."""
        batches.references.values.fill(np.nan)
        evaluation.scores(model)
        return batches.references.values[: batches.references.spare_slot].copy()

    own = log_probabilities(loaded.model)
    del loaded
    found = likelihood_metrics(own) | {"examples": len(batches.valid)}
    if not options.base:
        reporter.notice("The loss and the rewards are measured against a reference model. Name it with --base.")
        return found
    base = load(options.base, DECODER, options.device, reporter)
    task = batches.task
    if base.tokenizer.vocabulary() != task.tokenizer.vocabulary() or context_of(base.model.config) < task.length:
        reporter.notice(
            f"{options.base} has other tokens or a shorter context than {commands.place}, so it can't be the "
            "reference, and there is no loss or reward. --base names another."
        )
        return found
    reference = log_probabilities(base.model)
    rewards = task.options.beta * (own - reference)
    loss = task.pair_losses(torch.from_numpy(rewards[::2] - rewards[1::2])).mean().item()
    of_base = {f"base_{name}": value for name, value in likelihood_metrics(reference).items()}
    return {"loss": loss, **reward_metrics(rewards), **of_base, **found}
