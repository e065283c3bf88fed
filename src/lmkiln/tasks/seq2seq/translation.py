"""Runs an encoder-decoder on any number of texts: output i answers text i. Validation and inference both use it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lmkiln.config.commands import DecodingOptions
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.data.tokenizers.frames import Frame, Pair
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model, quiet_transformers
from lmkiln.models.configs import context_of
from lmkiln.models.generation.decoder import inputs_at_once
from lmkiln.models.generation.encoder_decoder import Output, output_limit, translate_ids
from lmkiln.models.generation.exported import ExportedTranslator
from lmkiln.scoring.texts import text_metrics
from lmkiln.tasks.batch_source import Divided, undivided
from lmkiln.tasks.seq2seq.rows import pair_batch, runs_of
from lmkiln.util.events import Reporter

Sampling = dict[str, Any] | None
_BATCHES_SORTED_AT_ONCE = 16
_PAIRS_SCORED_AT_ONCE = 8


class StockTranslator:
    """Translates and scores pairs with a stock encoder-decoder."""

    def __init__(self, model: Model, tokenizer: TextTokenizer) -> None:
        self._model = model
        self.tokenizer = tokenizer
        self.context = context_of(model.config)
        # These are estimates. A batch runs until its last output ends, and a CPU is soon kept busy.
        features_at_once = 2**13 if model.device.type == "cpu" else 2**15
        self.batch_size = max(4, min(64, features_at_once // model.config.hidden_size))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def translate(
        self, frame: Frame, sources: Sequence[list[int]], options: DecodingOptions, best: int, sampling: Sampling
    ) -> list[list[Output]]:
        with quiet_transformers():
            return translate_ids(self._model, self.tokenizer, frame, sources, options, best, sampling)

    @torch.no_grad()
    def token_scores(self, pairs: Sequence[Pair]) -> list[list[float]]:
        """Returns the log probability of each token of each target."""
        batch = pair_batch(pairs, self.tokenizer, self.context)
        arrays = {"input_ids": batch.input_ids, "labels": batch.labels, **batch.extra}
        inputs = {name: torch.from_numpy(array).to(self._model.device) for name, array in arrays.items()}
        labels = inputs.pop("labels")
        logits = self._model(**inputs, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        rows = zip(losses.view_as(labels), labels, strict=True)
        return [(-row[wanted != NO_TARGET]).tolist() for row, wanted in rows]


Translator = StockTranslator | ExportedTranslator


class Translation:
    """Translates in one direction, and counts what it has to cut."""

    def __init__(
        self,
        translator: Translator,
        frame: Frame,
        options: DecodingOptions,
        reporter: Reporter,
        length: int | None = None,
        batch_tokens: int | None = None,
        divided: Divided = undivided,
    ) -> None:
        """Sources are cut at `length`, by default the model's context. `batch_tokens` replaces a batch size in rows."""
        self._translator = translator
        self._tokenizer = translator.tokenizer
        self.frame = frame
        self._options = options.model_copy(update={"beams": options.beams or frame.beams})
        self._reporter = reporter
        self._length = length or translator.context
        self._batch_tokens = batch_tokens
        self._divided = divided
        self._cut_inputs = 0
        self._cut_outputs = 0

    def score(
        self, sources: Sequence[str], references: Sequence[Sequence[str]], metrics: Sequence[str], language: str | None
    ) -> dict[str, Any]:
        """Returns these metrics of the sources' outputs against their references."""
        outputs = self._divided(lambda share: list(self.outputs(share)), list(sources))
        return text_metrics(metrics, outputs, references, language, sources)

    def outputs(self, texts: Iterable[str | None], best: int = 1, sampling: Sampling = None) -> Iterator[Any]:
        """Yields each text's output, or with `best` above 1 a dict of its outputs and their scores."""
        size = self._batch_tokens or self._batch_size(best)
        # With a batch of one, each line is answered as soon as it arrives.
        sorted_at_once = size * _BATCHES_SORTED_AT_ONCE if size > 1 else 1
        for chunk in portions(texts, sorted_at_once, lambda text: len(text or "")):
            numbers = [number for number, text in enumerate(chunk) if text and text.strip()]
            sources = self._ids([chunk[number] or "" for number in numbers])
            results = dict(zip(numbers, self.outputs_of(sources, best, sampling), strict=True))
            yield from (results.get(number, "") for number in range(len(chunk)))

    def outputs_of(self, sources: Sequence[list[int]], best: int = 1, sampling: Sampling = None) -> list[Any]:
        """Does the same for sources that are given as ids."""
        framed = list(map(self._framed, sources))
        order = sorted(range(len(sources)), key=lambda number: len(framed[number]))
        results: list[Any] = [None] * len(sources)
        for run in self._batches([len(sources[number]) for number in order], best):
            found = self._translator.translate(
                self.frame, [framed[n] for n in order[run]], self._options, best, sampling
            )
            for number, outputs in zip(order[run], found, strict=True):
                limit = output_limit(self._length, self.frame, framed[number], self._options)
                self._cut_outputs += len(outputs[0][0]) >= limit
                texts = [self._tokenizer.decode(ids).strip() for ids, _ in outputs]
                results[number] = texts[0] if best == 1 else {"texts": texts, "scores": [x for _, x in outputs]}
            self._reporter.progress()
        return results

    def _batch_size(self, best: int) -> int:
        options = self._options
        return options.batch_size or inputs_at_once(self._translator.batch_size, max(best, options.beams or 1))

    def _batches(self, lengths: list[int], best: int) -> Iterable[slice]:
        if self._batch_tokens:
            return runs_of(lengths, self._batch_tokens)
        size = self._batch_size(best)
        return (slice(start, start + size) for start in range(0, len(lengths), size))

    def _ids(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """Returns one id more than the model can take, which shows that a text is too long."""
        return self._tokenizer.first_ids(texts, self._length + 1, target)

    def _framed(self, ids: list[int]) -> list[int]:
        """Returns the source in its frame, and counts it if it has to be cut."""
        self._cut_inputs += len(self.frame.before + ids + self.frame.after) > self._length
        return self.frame.around(ids, self._length)

    def log_probabilities(self, pairs: Iterable[tuple[str, str]]) -> Iterator[dict[str, float]]:
        """Yields for each source and target the target's log probability, and its number of tokens."""
        size = self._options.batch_size or _PAIRS_SCORED_AT_ONCE
        for chunk in portions(pairs, size, lambda pair: sum(map(len, pair))):
            sources = self._ids([source for source, _ in chunk])
            targets = self._ids([target for _, target in chunk], target=True)
            encoded = [(self.frame, *pair) for pair in zip(sources, targets, strict=True)]
            for _, source, target in encoded:
                self._framed(source)
                self._cut_inputs += len(self.frame.prompt + target) > self._length
            for scores in self._translator.token_scores(encoded):
                yield {"log_probability": round(sum(scores), 5), "tokens": len(scores)}

    def report_cuts(self) -> None:
        if self._cut_inputs:
            self._reporter.notice(f"Inputs truncated to the model's {self._length} tokens: {self._cut_inputs:,}.")
        if self._cut_outputs:
            self._reporter.notice(f"Outputs truncated at their limit: {self._cut_outputs:,}. See --max-new-tokens.")
