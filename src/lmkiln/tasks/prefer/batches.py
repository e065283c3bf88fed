"""Batches of pairs, each with its reference log probabilities."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.config.units import parse_duration
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.blocks import random_batch
from lmkiln.data.preparing.example_store import Examples
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.chat_template import template_of
from lmkiln.data.tokenizers.factory import chat_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.base import Key, Metrics, Result
from lmkiln.tasks.batch_source import EvalStep, Results
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.tasks.prefer.options import USUAL_BETA
from lmkiln.tasks.prefer.reader import WITH_TOOLS, Pairs
from lmkiln.tasks.prefer.reference import ReferenceTable, UntrainedModel, all_entries
from lmkiln.tasks.prefer.task import Prefer, pair_batch
from lmkiln.tasks.prefer.template_use import explain, template_use
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

# When a run goes further than planned, the reference is computed for this share more. So it is loaded only a few times.
_FURTHER_SHARE = 0.5


class PreferBatches(ExampleBatches):
    """Reads pairs, and has the reference model score each once, no sooner than it has to."""

    task: Prefer
    untrained: UntrainedModel  # The recipe gives it.
    layout = TwoRuns("bounds", second_is_text=False)
    longest_default_row = 2048
    record_noun = "pair"
    uses_template = False  # Whether any pair that is trained on goes through the chat template.
    _is_only_evaluating = False

    def records(self, corpus: Corpus) -> Records:
        return Pairs(corpus)

    def store(self, preparation: Preparation, records: Records, valid: Records | None, surveyed: RecordSurvey) -> None:
        if not surveyed.records:
            reasons = Counter(str(record.dropped).replace("_", " ") for record in records)
            found = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            raise InputError(
                f"No row of {records.corpora[0].about} has a prompt with two different replies ({found}).\n"
                "Check the columns, or name them with --data.column PROMPT,CHOSEN,REJECTED."
            )
        forms = {label.removesuffix(WITH_TOOLS) for label in surveyed.labels}
        use = template_use(self.task.options, forms, self.reporter)
        self.task.chats = use.for_text
        self.uses_template = use.at_all
        self._has_tools = any(label.endswith(WITH_TOOLS) for label in surveyed.labels)
        if not preparation.known:
            explain(use, self.task.options, forms, self.reporter)
        super().store(preparation, records, valid, surveyed)

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        return chat_tokenizer(tokenizer, self.reporter, self._has_tools) if self.uses_template else tokenizer

    def before_encoding(self, records: Records) -> None:
        self.task.length = self.default_length()

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        self.task.chats = bool(template_of(self.task.tokenizer.folder) and getattr(config, "lmkiln_chats", True))
        beta = getattr(config, "lmkiln_beta", USUAL_BETA)
        self.options = self.task.options = self.options.model_copy(update={"beta": beta})
        self._is_only_evaluating = True
        return self.records(corpus)

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        task = self.task
        template = task.format.name if template_of(task.tokenizer.folder) else None
        return Encoding(task.examples, self.layout, [template, task.chats, task.length], content_texts=None)

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        """Both of a pair's rows are as long as the longer."""
        return np.asarray(2 * np.minimum(entries["label"].astype(np.int64) - 1, self.task.length))[:, None]

    def training_entries(self) -> np.ndarray:
        return np.concatenate([all_entries(group) for group in self.data.groups])

    def ledger(self, plan: Plan) -> dict[str, Any]:
        length = self.task.length
        cut = int((self.training_entries()["label"] > length + 1).sum())
        return self.data.account() | self.data.truncation(cut, length)

    @cached_property
    def references(self) -> ReferenceTable:
        return ReferenceTable([] if self._is_only_evaluating else self.data.groups, self.valid)

    def collate(self, examples: ExampleList, keys: Sequence[Key] | np.ndarray, length: int) -> Batch:
        batch = super().collate(examples, keys, length)
        return replace(
            batch, extra={"reference_slot": self.references.slots(examples.entries, examples.for_evaluation)}
        )

    def dry_batch(self, rows: int, length: int) -> Batch:
        """The planner's row is a pair. Random ids share no prompt, which is the most that a pair can cost."""
        random = random_batch(2 * rows, min(math.ceil(length / 2), self.task.length), self.task.tokenizer.size)
        batch = pair_batch(random.input_ids, random.labels)
        return replace(batch, extra={"reference_slot": np.full(2 * rows, self.references.spare_slot)})

    def score(self, model: "Model", results: Results) -> Metrics:
        """A validation before the first step is a pass of the reference model, whose results are kept."""

        def noted() -> Iterator[Result]:
            for result in results:
                self.references.note_validation(result.batch.extra["reference_slot"], result.outputs[:, 0])
                yield result

        return self.task.score(model, noted())

    def checkpoint_tensors(self) -> "dict[str, Tensor]":
        import torch

        return {"reference": torch.from_numpy(self.references.values), "fingerprint": self.untrained.fingerprint}

    def before_step(
        self, model: "Model", plan: Plan, position: int, eval_step: EvalStep, should_stop: Callable[[], bool]
    ) -> None:
        """A pair is scored with the others of the step that first has it, so its numbers don't depend on when."""
        if not position:
            for entries in self.evaluation_entries(plan.block_length, plan.validation.tokens):
                self._score_reference(self.valid, entries, eval_step, for_evaluation=True)
        if not self.references.lacks(self._step_entries(plan, position), for_evaluation=False).any():
            return
        end = self._how_far_ahead(plan, position)
        is_long = end > position + 1
        if is_long:
            self.reporter.phase("scoring pairs with the reference model", opaque=position > 0, unsaved=position > 0)
        with self.untrained.in_place_of(model) if position else nullcontext():
            while position < end:
                entries = self._step_entries(plan, position)
                self._score_reference(self.data.groups[0], entries, eval_step, for_evaluation=False)
                position += len(entries)
                if is_long and should_stop():
                    break
        if is_long:
            self.reporter.phase("training", unsaved=True)

    def _how_far_ahead(self, plan: Plan, position: int) -> int:
        """Returns the position up to which pairs are scored now.

        Beneath adapters the reference is always at hand. Otherwise the first step ends it, so it scores all that the
        plan expects the run to reach.
        """
        if self.untrained.is_at_hand or self.options.dry_run:
            return position + 1
        after_a_pass = position + self.blocks_per_epoch(plan)
        budget = parse_duration(self.options.budget)
        if position or budget.unit != "steps":
            planned = plan.expected_tokens / plan.tokens_per_block
            return min(math.ceil(max(planned, (1 + _FURTHER_SHARE) * position)), after_a_pass)
        steps = 0
        while steps < budget.amount and position < after_a_pass:
            position += self.ordered(plan).in_batch(position)
            steps += 1
        return position

    def _step_entries(self, plan: Plan, position: int) -> np.ndarray:
        order = self.ordered(plan)
        return order.entries(position, order.in_batch(position))

    def _score_reference(self, pairs: Examples, entries: np.ndarray, eval_step: EvalStep, for_evaluation: bool) -> None:
        """Fills the table for those of the pairs that it lacks. The model must be the reference."""
        entries = entries[self.references.lacks(entries, for_evaluation)]
        if len(entries):
            batch = self.collate(pairs.listed(entries, self.layout, for_evaluation), [], self.task.length)
            self.references.values[batch.extra["reference_slot"]] = eval_step(batch)[1][:, 0]
