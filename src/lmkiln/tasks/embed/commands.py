"""Uses a finished embedding model: gives vectors, and scores its search."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.config.commands import EmbedOptions, EvaluateOptions, PredictOptions
from lmkiln.config.options import ReadOptions
from lmkiln.data.preparing.ledger import Ledger
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.snapshots import local_folder
from lmkiln.models.builder import Model
from lmkiln.tasks.batch_source import nothing_to_evaluate
from lmkiln.tasks.commands import About, ExportedHead, ModelCommands
from lmkiln.tasks.embed.embedder import Embedder
from lmkiln.tasks.embed.evaluation import Scores, pair_scores, search_scores
from lmkiln.tasks.embed.exported_head import PoolingHead
from lmkiln.tasks.embed.modules import Modules
from lmkiln.tasks.embed.plain_text import passage_words
from lmkiln.tasks.embed.reader import PairRecords, TextPair
from lmkiln.tasks.prediction import lines_of
from lmkiln.tasks.wrong_task import WrongTask
from lmkiln.util.errors import InputError


class EmbedCommands(ModelCommands):
    def compares_with_base(self, corpus: Corpus | None) -> bool:
        return True

    def open(self, device: str) -> None:
        self._embedder(device)

    def about(self, device: str) -> About:
        return About("vectors", texts=2)

    def _embedder(self, device: str) -> Embedder:
        embedder = self.kept("embedder", device, lambda: Embedder(self.place, device, self.reporter))
        embedder.reporter = self.reporter
        return embedder

    def count_tokens(self, texts: Sequence[str], options: EmbedOptions) -> list[int]:
        embedder = self._embedder(options.device)
        return [len(text.ids) for text in embedder.reader.read(texts, embedder.modules.prompt(options.prompt_name))]

    def exported_head(self, model: Model) -> ExportedHead:
        modules = Modules.read(Path(local_folder(self.place, self.reporter, weights=False)))
        return PoolingHead(modules, model.config.hidden_size)

    def embed(self, inputs: Iterable[str] | Corpus, options: EmbedOptions) -> Iterator[np.ndarray]:
        embedder = self._embedder(options.device)
        prompt = embedder.modules.prompt(options.prompt_name)
        if options.prompt_name is None and not prompt and embedder.modules.query_prompt:
            self.reporter.notice("This model has prompts for searching. Give --prompt-name query or document.")
        texts = (record.texts[0] for record in lines_of(inputs)) if isinstance(inputs, Corpus) else inputs
        yield from embedder.stream(texts, prompt)
        embedder.report_cuts()

    def predict(self, inputs: Iterable[str | Sequence[str]] | Corpus, options: PredictOptions) -> Iterator[Any]:
        raise InputError(f"{self.place} gives vectors, and has no labels or masks. Use `lmkiln embed`.")

    def evaluate(self, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
        """Returns the model's metrics, and as `base_NAME` those of the model that it is compared with."""
        searched = None
        if options.corpus:
            reading = ReadOptions(encoding=options.data.encoding, skip_damaged=options.data.skip_damaged)
            searched = Corpus.find(options.corpus, reading, self.reporter)
        embedder = Embedder(self.place, options.device, self.reporter, options.data.length)
        base = self._base(embedder, options) if options.base else None
        records = PairRecords(corpus, options.data.label, passage_words(embedder.length))
        wrong_task = WrongTask(self.spec)
        wrong_task.watch(corpus)
        with wrong_task.explaining():
            pairs = self._pairs(records)

        def scores_of(each: Embedder) -> Scores:
            is_search = bool(searched) or not records.has_scores
            found = search_scores(each, pairs, searched) if is_search else pair_scores(each, pairs)
            each.report_cuts()
            return found

        self.reporter.phase("evaluating")
        metrics, counts = scores_of(embedder)
        if base:
            self.reporter.phase("evaluating the base model")
            metrics |= {f"base_{name}": value for name, value in scores_of(base)[0].items()}
        return metrics | counts

    def _base(self, trained: Embedder, options: EvaluateOptions) -> Embedder:
        """A base whose files name no prompts gets those that it was trained with, as it did before the first step."""
        base = Embedder(str(options.base), options.device, self.reporter, options.data.length)
        if not (base.modules.query_prompt or base.modules.document_prompt):
            base.modules = replace(base.modules, prompts=trained.modules.prompts)
        return base

    def _pairs(self, records: PairRecords) -> list[TextPair]:
        ledger = Ledger()
        pairs = []
        for record in records:
            ledger.read += 1
            if record.dropped:
                ledger.drop(record.dropped, 1)
            else:
                ledger.kept += 1
                pairs.append(TextPair.of(record))
        if not pairs:
            raise nothing_to_evaluate(records.corpus, ledger)
        if ledger.dropped:
            self.reporter.notice(f"Not every pair is scored: {ledger.describe()}.")
        return pairs
