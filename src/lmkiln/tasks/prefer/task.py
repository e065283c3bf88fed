"""The preference task: its examples, its rows and its loss."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, padded
from lmkiln.data.preparing.layouts import ExampleList
from lmkiln.data.reading import Record
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_messages import Message
from lmkiln.data.tokenizers.chat_replies import shared_start
from lmkiln.data.tokenizers.chat_template import ChatFormat, template_of
from lmkiln.data.tokenizers.long_texts import enough_of
from lmkiln.tasks.base import Example, Key, Metrics, Result
from lmkiln.tasks.chat.replies_task import RepliesTask
from lmkiln.tasks.prefer.columns import Pair
from lmkiln.tasks.prefer.metrics import likelihood_metrics, reward_metrics
from lmkiln.tasks.prefer.options import PreferOptions
from lmkiln.tasks.prefer.reader import as_text, pair_of
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config


class Prefer(RepliesTask):
    """Makes an example of each pair, and two rows of each example: the chosen conversation, then the rejected one.

    An example's `input_ids` are the two conversations, end to end. Its `bounds` say where the reply starts, where the
    two part, and where the first ends. Its `label` is the length of the longer, which is one too many if it was cut.
    """

    options: PreferOptions
    rows_together = 2
    chats: bool  # Whether a prompt that is plain text goes through the chat template.

    @cached_property
    def format(self) -> ChatFormat:
        if not template_of(self.tokenizer.folder):
            raise InputError("These pairs are messages, and the model has no chat template. Give them as plain text.")
        return ChatFormat(self.tokenizer, self.reporter)

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """The last id of a conversation is only a target, so a row has room for one more than its length."""
        room = min(self.length + 1, np.iinfo(self.tokenizer.dtype).max)  # The bounds are stored as ids are.
        for pair in map(pair_of, records):
            try:
                chosen, start = self._encoded(pair, pair.chosen, room + 1)
                rejected, _ = self._encoded(pair, pair.rejected, room + 1)
            except Unusable as error:
                yield self.refused("pair", error)
                continue
            longer = max(len(chosen), len(rejected))
            chosen = chosen[:room]
            rejected = rejected[:room]
            if chosen == rejected:
                yield "too_long" if longer > room else "same_replies"
                continue
            shared = shared_start(chosen, rejected)
            start = max(1, shared if start is None else min(start, shared))
            yield [{"input_ids": chosen + rejected, "bounds": [start, shared, len(chosen)], "label": longer}]

    def _encoded(self, pair: Pair, side: list[Message], count: int) -> tuple[list[int], int | None]:
        """Returns the first ids of the prompt with this side, and where the reply starts, if the data says."""
        if pair.form == "messages" or (pair.form == "text" and self.chats):
            context = [message._replace(is_context=True) for message in pair.prompt]
            replies = [message._replace(is_context=False) for message in side]
            ids, spans = self.format.encode(context + replies, count, pair.tools)
            return ids, spans[0][0]
        if pair.form == "whole texts":
            return self._text_ids(as_text(pair.prompt + side), count), None
        prompt = as_text(pair.prompt)
        ids = self._text_ids(prompt + as_text(side), count)
        # A token may span the end of the prompt and the start of the reply.
        return ids, shared_start(self._text_ids(prompt, count), ids)

    def _text_ids(self, text: str, count: int) -> list[int]:
        encode = self.tokenizer.prompt_ids
        return [*encode(enough_of(text, count, encode)), self.end_id][:count]

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        """What the two replies begin with cancels out of the loss. So it gets targets only for the rewards' sake."""
        inputs = []
        labels = []
        for ids, (start, shared, end) in zip(examples.first.tolist(), examples.second.tolist(), strict=True):
            first = start if examples.for_evaluation else max(start, shared)
            for side in (ids[:end], ids[end:]):
                inputs.append(side[:-1])
                labels.append([NO_TARGET] * (first - 1) + side[first:])
        if not inputs:  # There are fewer pairs than ranks.
            return pair_batch(*np.zeros((2, 0, 1), np.int64))
        batch = pair_batch(padded(inputs, 0), padded(labels, NO_TARGET))
        return replace(batch, text_tokens=int(examples.first.lengths.sum()))

    def pair_losses(self, margins: "Tensor") -> "Tensor":
        """Returns each pair's loss, given how far its chosen reply's reward is above its rejected reply's."""
        import torch.nn.functional as F

        return -F.logsigmoid(margins)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        """Each row's outputs are its log probability and the reference's."""
        own, reference = np.concatenate([result.outputs for result in results]).T
        return reward_metrics(self.options.beta * (own - reference)) | likelihood_metrics(own)

    def configure(self, config: "Config") -> None:
        config.lmkiln_beta = self.options.beta


def pair_batch(input_ids: np.ndarray, labels: np.ndarray) -> Batch:
    """Returns a batch whose rows are pairs in turn. No token sees the padding after it, so it needs no mask."""
    starts = np.zeros_like(input_ids)
    return Batch(input_ids, labels, starts, rows_together=2, loss_divisor=len(labels) // 2, can_be_padded=False)
