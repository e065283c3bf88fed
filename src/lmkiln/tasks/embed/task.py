"""The embed task: its examples, its rows, its loss and its metrics."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.reading import Record
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.embed.metrics import Ranking, correlations, unit_length
from lmkiln.tasks.embed.modules import Modules
from lmkiln.tasks.embed.options import EmbedTaskOptions
from lmkiln.tasks.embed.reader import TextPair
from lmkiln.tasks.embed.rows import Pair, TextReader, batch_of_pairs, stored

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config
    from lmkiln.tasks.embed.encoder import TextEncoder

LAYOUT = TwoRuns("parts", second_is_text=False)
_PAIRS_IN_A_SAMPLE = 3
_SHOWN_CHARACTERS = 100


class Embed(ExampleTask):
    """Teaches a model to give a query and its passage like vectors."""

    role = "embedder"
    options: EmbedTaskOptions
    modules: Modules  # The batch source sets it, from --base and the options.
    encoder: "TextEncoder"  # The recipe sets it, with the model that is being trained.

    @property
    def reader(self) -> TextReader:
        return TextReader(self.tokenizer, self.modules, self.length)

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        pairs = list(map(TextPair.of, records))
        query_texts = [query for pair in pairs for query in pair.queries]
        passage_texts = [text for pair in pairs for text in (pair.passage, *pair.negatives)]
        queries = iter(self.reader.read(query_texts, self.modules.query_prompt))
        passages = iter(self.reader.read(passage_texts, self.modules.document_prompt))
        for pair in pairs:
            texts = [*islice(queries, len(pair.queries)), *islice(passages, 1 + len(pair.negatives))]
            yield [stored(texts, len(pair.queries), pair.score)] if all(text.ids for text in texts) else "empty"

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        batch = batch_of_pairs(list(map(Pair.of, examples)), self.reader)
        return replace(batch, text_tokens=int(examples.first.lengths.sum()))

    def row_outputs(self, model: "Model", batch: Batch) -> "Tensor":
        return self.encoder(batch)

    def batch_loss(self, outputs: "Tensor", batch: Batch) -> "Tensor":
        from lmkiln.tasks.embed.loss import batch_loss

        return batch_loss(outputs, batch, self.options.negatives.temperature)

    def configure(self, config: "Config") -> None:
        config.lmkiln_role = self.role

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        """Each query searches the passages of all the batches. Pairs with a score get correlations instead."""
        queries: dict[bytes, np.ndarray] = {}
        passages: dict[Hashable, np.ndarray] = {}
        pairs: list[tuple[bytes, bytes]] = []
        scores: list[float] = []
        for result in results:
            batch = result.batch
            texts = [
                ids[mask > 0].tobytes()
                for ids, mask in zip(batch.input_ids, batch.extra["attention_mask"], strict=True)
            ]
            numbered = dict(zip(batch.extra["text_number"].tolist(), texts, strict=True))
            for text, label, vector in zip(texts, batch.labels.tolist(), unit_length(result.outputs), strict=True):
                if label == NO_TARGET:
                    passages[text] = vector
                else:
                    queries[text] = vector
                    pairs.append((text, numbered[label]))
            if "score" in batch.extra:
                scores += batch.extra["score"][batch.labels != NO_TARGET].tolist()

        if scores:
            cosines = [queries[query] @ passages[passage] for query, passage in pairs]
            return {**correlations(cosines, scores), "examples": len(pairs)}
        relevance = defaultdict[bytes, dict[Hashable, float]](dict)
        for query, passage in pairs:
            relevance[query][passage] = 1.0
        ranking = Ranking(np.stack(list(queries.values())))
        ranking.add(list(passages), np.stack(list(passages.values())))
        return {**ranking.metrics([relevance[query] for query in queries]), "examples": len(pairs)}

    def sample(self, model: "Model") -> str:
        """Returns a query, and a few passages with their cosines to it."""
        from lmkiln.tasks.embed.encoder import TextEncoder

        valid = self.data.valid
        entries = valid.entries(np.unique(np.arange(_PAIRS_IN_A_SAMPLE) * len(valid) // _PAIRS_IN_A_SAMPLE))
        first, *others = map(Pair.of, valid.listed(entries, LAYOUT))
        texts = [first.queries[0], first.passage, *(pair.passage for pair in others)]
        prompts = [self.modules.query_prompt, *[self.modules.document_prompt] * (len(texts) - 1)]
        unpooled = np.array(list(map(self.reader.unpooled, prompts)))
        # On XLA, the model that is given here is a copy on the CPU.
        encoder = self.encoder if model is self.encoder.model else TextEncoder(model, self.modules, Setup())
        vectors = unit_length(encoder.vectors(texts, unpooled, self.tokenizer.pad_id))
        query, *passages = (" ".join(self.decode(ids.tolist()).split())[:_SHOWN_CHARACTERS] for ids in texts)
        found = sorted(zip(vectors[1:] @ vectors[0], passages, strict=True), reverse=True)
        return "\n".join([query, *(f"  {cosine:.2f}  {passage}" for cosine, passage in found)])
