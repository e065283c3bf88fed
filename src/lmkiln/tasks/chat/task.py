"""The chat task: its examples and its rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.data.batching.batch import Batch, share_of
from lmkiln.data.batching.blocks import random_batch
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.data.tokenizers.factory import chat_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.base import Example, Key, Metrics, Result
from lmkiln.tasks.batch_source import EvalStep, perplexity
from lmkiln.tasks.chat.packing import filled, members_of, rows_for
from lmkiln.tasks.chat.reader import Conversations, conversation_of
from lmkiln.tasks.chat.replies_task import RepliesTask
from lmkiln.tasks.chat.samples import Exchange
from lmkiln.tasks.chat.tool_calls import CallChecker
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_SHORTEST_EVALUATION_ROW = 256
_CONVERSATIONS_AT_ONCE = 256


class Chat(RepliesTask):
    """Makes an example of each conversation: its ids, and where among them each reply starts and ends."""

    is_version_1 = False  # A run of that format goes on reading its data as it began.

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.reporter, self.is_version_1)

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """One id more than a row uses is kept, which marks a conversation as truncated."""
        limit = min(self.length + 2, np.iinfo(self.tokenizer.dtype).max)  # A reply's bounds are stored as ids are.
        for record in records:
            messages, tools = conversation_of(record)
            try:
                ids, spans = self.format.encode(messages, self.length + 2, tools)
            except Unusable as error:
                yield self.refused("conversation", error)
                continue
            bounds = [min(bound, limit) for span in spans if span[0] <= self.length for bound in span]
            yield [{"input_ids": ids[: min(spans[-1][1], limit)], "replies": bounds}] if bounds else "too_long"

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        lengths = examples.first.lengths
        if examples.for_evaluation:  # Short rows are quicker, and the loss doesn't depend on them.
            length = min(length, max(_SHORTEST_EVALUATION_ROW, int(lengths.max())))
        rows = rows_for(lengths, length)
        order = members_of(rows)
        conversations = zip(examples.first[order].tolist(), examples.second[order].tolist(), strict=True)
        return filled(rows, conversations, max(rows)[0])

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        loss = 0.0
        targets = 0
        for result in results:
            loss += result.loss
            targets += result.batch.targets
        return {"perplexity": perplexity(loss / max(1, targets))}


class ChatBatches(ExampleBatches):
    """Reads conversations, and gives the tokenizer a chat template if it has none."""

    task: Chat
    layout = TwoRuns("replies", second_is_text=False)
    sorts_by_length = False  # Conversations are packed, so there is little padding to save.
    longest_default_row = 2048
    record_noun = "conversation"
    has_tools = False  # Whether any conversation, for training or validation, defines or calls one.

    def prepare(self, preparation: Preparation) -> None:
        self.task.is_version_1 = preparation.known is not None and preparation.known.version == 1
        super().prepare(preparation)

    def records(self, corpus: Corpus) -> Records:
        conversations = Conversations(corpus, self.task.is_version_1)
        self.has_tools |= conversations.has_tools
        return conversations

    def store(self, preparation: Preparation, records: Records, valid: Records | None, surveyed: RecordSurvey) -> None:
        if not surveyed.records:
            about = records.corpora[0].about
            reasons = Counter(str(record.dropped).replace("_", " ") for record in records)
            found = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            raise InputError(
                f"No conversation in {about} has a reply from the assistant to train on ({found}).\n"
                "See --data.column, and leave out any --data.skip-damaged to see what the damage is."
            )
        super().store(preparation, records, valid, surveyed)

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        return chat_tokenizer(tokenizer, self.reporter, self.has_tools)

    def before_encoding(self, records: Records) -> None:
        self.task.length = self.default_length()
        self._check_template_takes_some(records)

    def _check_template_takes_some(self, records: Records) -> None:
        """Raises an error with the template's own words, if it refuses every conversation."""
        refusal = None
        for record in records:
            if record.dropped:
                continue
            messages, tools = conversation_of(record)
            try:
                self.task.format.encode(messages, self.task.length + 2, tools)
                return
            except Unusable as error:
                refusal = refusal or error
                self.reporter.progress()
        raise InputError(
            f"No conversation in {records.corpora[0].about} can be used. Of the first, {refusal}.\n"
            "Change the conversations to suit the template, or choose another model. `lmkiln records` shows them."
        )

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        key = [None, None, self.task.format.name, self.task.length]
        return Encoding(self.task.examples, self.layout, key, content_texts=None)

    def sizes(self, length: int, entries: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(entries["first"] - 1, self.task.length))[:, None]

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """The rows depend on the lengths of all the conversations, but a rank reads only those in its own rows."""
        if ranks == 1:
            return super().batch_for_rank(plan, position, blocks, length, rank, ranks)
        entries = self.ordered(plan).entries(position, blocks)
        rows = rows_for(entries["first"], length)
        mine = rows[share_of(len(rows), rank, ranks)]
        return filled(mine, self.data.groups[0].texts(entries.take(members_of(mine))), max(rows)[0])

    def dry_batch(self, rows: int, length: int) -> Batch:
        return random_batch(rows, length, self.task.tokenizer.size)

    def validation_length(self, plan: Plan, step_length: int) -> int:
        return min(self.task.length, plan.model.context)

    def ledger(self, plan: Plan) -> dict[str, Any]:
        length = self.task.length
        return self.data.account() | self.data.truncation(self.data.longer_than(-1, length), length)

    def exchanges(self, count: int | None = None) -> Iterator[list[Exchange]]:
        """Yields the exchanges of each validation conversation, or of about `count` that are evenly spaced."""
        numbers = np.arange(0, len(self.valid), math.ceil(len(self.valid) / count) if count else 1)
        for first in range(0, len(numbers), _CONVERSATIONS_AT_ONCE):
            for ids, bounds in self.valid.texts(self.valid.entries(numbers[first : first + _CONVERSATIONS_AT_ONCE])):
                spans = zip(bounds[::2], bounds[1::2], strict=True)
                yield [Exchange(ids[: max(1, start)], ids[start:end]) for start, end in spans]

    def evaluate(
        self, model: "Model", eval_step: EvalStep, length: int, most_tokens: int | None = None
    ) -> tuple[Metrics, Metrics]:
        """`lmkiln evaluate` checks every tool call too. That is too slow for each of a run's validations."""
        metrics, counts = super().evaluate(model, eval_step, length, most_tokens)
        if most_tokens or not self.has_tools:
            return metrics, counts
        self.reporter.phase("checking tool calls", opaque=True)
        checker = CallChecker(self.task.tokenizer)
        calls = checker.calls_among(chain.from_iterable(self.exchanges()))
        return metrics | checker.scores(model, calls, math.inf, lambda: True).metrics(), counts
