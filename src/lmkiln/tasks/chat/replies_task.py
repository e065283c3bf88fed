"""What the tasks whose model replies to prompts have in common."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.reading.rows import Unusable
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.tasks.base import ExampleTask

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_MOST_REFUSALS_QUOTED = 3


class RepliesTask(ExampleTask):
    """Stores an example as its ids and then some bounds, of which the first is where a reply starts."""

    final_sample = ""  # The report's replies leave one, so that the finished model needn't write another.

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.reporter)

    @cached_property
    def _refusals(self) -> set[str]:
        return set()

    def refused(self, noun: str, error: Unusable) -> str:
        """Tells the user of the template's first few objections, and returns the reason for the ledger."""
        self._refusals.add(str(error))
        if len(self._refusals) <= _MOST_REFUSALS_QUOTED:
            self.reporter.left_out(f"A {noun} is dropped if {error}.")
        return "refused_by_template"

    def sample(self, model: "Model") -> str:
        from lmkiln.models.generation.decoder import StockDecoder, continue_ids

        if self.final_sample:
            return self.final_sample
        valid = self.data.valid
        ids, spans = next(valid.texts(valid.entries(np.array([len(valid) // 2]))))
        prompt = ids[: spans[0]]
        options = GenerateOptions(greedy=True, max_new_tokens=48)
        (reply,) = continue_ids(StockDecoder(model, self.tokenizer), [prompt], options)
        return f"{' '.join(self.decode(prompt).split())[-200:]}\n  > {self.decode(reply).strip()}"
