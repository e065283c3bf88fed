"""The chat task: its examples, its rows, and how a model learns a new template."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.batching.batch import Batch, share_of
from lmkiln.data.batching.blocks import random_batch
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, RecordSurvey
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_template import REPLY_END, ROLE_TOKENS, ChatFormat, template_of
from lmkiln.data.tokenizers.factory import chat_tokenizer, named_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.batch_source import perplexity
from lmkiln.tasks.chat.packing import filled, members_of, rows_for
from lmkiln.tasks.chat.reader import Conversations, as_messages
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.tasks.recipe import Recipe, with_pipeline
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_SHORTEST_EVALUATION_ROW = 256


class Chat(ExampleTask):
    """Makes an example of each conversation: its ids, and where among them each reply starts and ends."""

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """One id more than a row uses is kept, which marks a conversation as truncated."""
        limit = min(self.length + 2, np.iinfo(self.tokenizer.dtype).max)  # A reply's bounds are stored as ids are.
        for record in records:
            try:
                ids, spans = self.format.encode(as_messages(record), self.length + 2)
            except Unusable:
                yield "refused_by_template"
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

    def sample(self, model: "Model") -> str:
        from lmkiln.models.generation.decoder import StockDecoder, continue_ids

        valid = self.data.valid
        ids, spans = next(valid.texts(valid.entries(np.array([len(valid) // 2]))))
        prompt = ids[: spans[0]]
        options = GenerateOptions(greedy=True, max_new_tokens=48)
        (reply,) = continue_ids(StockDecoder(model, self.tokenizer), [prompt], options)
        return f"{' '.join(self.decode(prompt).split())[-200:]}\n  > {self.decode(reply).strip()}"


class ChatBatches(ExampleBatches):
    """Reads conversations, and gives the tokenizer a chat template if it has none."""

    task: Chat
    layout = TwoRuns("replies", second_is_text=False)
    sorts_by_length = False  # Conversations are packed, so there is little padding to save.
    longest_default_row = 2048
    record_noun = "conversation"

    def records(self, corpus: Corpus) -> Records:
        return Conversations(corpus)

    def store(self, preparation: Preparation, records: Records, valid: Records | None, surveyed: RecordSurvey) -> None:
        if not surveyed.records:
            about = records.corpora[0].about
            raise InputError(f"No conversation in {about} has a reply from the assistant. See --data.column.")
        super().store(preparation, records, valid, surveyed)

    def extend_tokenizer(self, tokenizer: TextTokenizer) -> TextTokenizer:
        return chat_tokenizer(tokenizer, self.reporter)

    def before_encoding(self, records: Records) -> None:
        self.task.length = self.default_length()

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


class ChatRecipe(Recipe):
    task: Chat
    batches: ChatBatches
    chats = True

    def traits(self) -> Traits:
        """The batch's scale is an estimate, whose result benchmarks/chat.py measures."""
        lengths = self.batches.data.row_lengths(-1)
        return Traits(contexts=(self.task.length,) * 4, batch_scale=0.5, row_lengths=lengths, packs_examples=True)

    def model(self, shape: Shape) -> "Model":
        model = super().model(shape)
        model.generation_config.eos_token_id = list(dict.fromkeys([self.task.format.reply_end, self.task.end_id]))
        return model

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        """A trained model already knows how to end a text and how to start a line, so new tokens start like those."""
        from lmkiln.models.token_starts import start_like

        task = self.task
        base = self.options.named_tokenizer
        if not (self.options.base and base):
            return
        if not template_of(named_tokenizer(base, task.reporter).folder):
            start_like(model, task.token_id(REPLY_END), [task.end_id])
            for role, token in ROLE_TOKENS.items():
                start_like(model, task.token_id(token), task.encode(f"\n{role.title()}:"))

    def usage(self) -> str:
        return with_pipeline(
            "text-generation",
            'messages = [{"role": "user", "content": "A dog runs in the park."}]\n'
            'print(model(messages, max_new_tokens=60, do_sample=False)[0]["generated_text"][-1]["content"])',
        )
