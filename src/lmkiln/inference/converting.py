"""An encoder-decoder on lines of text, of any number: line i answers line i."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lmkiln.config.commands import DecodingOptions, EvaluateOptions, GenerateOptions
from lmkiln.config.loading import flag
from lmkiln.data.cutting import portions
from lmkiln.data.framing import Direction, Frame, Framer, Pair
from lmkiln.data.parallel import Part
from lmkiln.data.rows import NO_TARGET
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.exported import ExportedTranslator, Facts
from lmkiln.inference.loading import load
from lmkiln.models.building import Model, quiet_transformers
from lmkiln.models.configs import context_of
from lmkiln.models.decoding import inputs_at_once
from lmkiln.models.translating import Output, output_limit, translate_ids
from lmkiln.scoring.texts import text_metrics
from lmkiln.tasks.seq2seq import pair_batch

_BATCHES_SORTED_AT_ONCE = 16


class _StockTranslator:
    def __init__(self, model: Model, tokenizer: TextTokenizer) -> None:
        self._model, self.tokenizer, self.context = model, tokenizer, context_of(model.config)
        # A batch runs until its last output ends, and a CPU is soon kept busy.
        self.batch_size = max(4, min(64, 2 ** (13 if model.device.type == "cpu" else 15) // model.config.hidden_size))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def translate(
        self,
        frame: Frame,
        sources: Sequence[list[int]],
        options: DecodingOptions,
        best: int,
        sampling: dict[str, Any] | None,
    ) -> list[list[Output]]:
        with quiet_transformers():
            return translate_ids(self._model, self.tokenizer, frame, sources, options, best, sampling)

    @torch.no_grad()
    def token_scores(self, pairs: Sequence[Pair]) -> list[list[float]]:
        batch, device = pair_batch(pairs, self.tokenizer, self.context), self._model.device
        inputs = {
            name: torch.from_numpy(x).to(device) for name, x in {"input_ids": batch.input_ids, **batch.extra}.items()
        }
        logits, labels = self._model(**inputs, use_cache=False).logits, torch.from_numpy(batch.labels).to(device)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return [
            (-row[wanted != NO_TARGET]).tolist() for row, wanted in zip(losses.view_as(labels), labels, strict=True)
        ]


class Converter:
    def __init__(self, place: str, options: DecodingOptions, reporter: Reporter) -> None:
        self.translator = (
            ExportedTranslator(Path(place), options.device, reporter)
            if Facts.at(place)
            else _StockTranslator(*load(place, "seq2seq", options.device, reporter))
        )
        self.tokenizer, self.length = self.translator.tokenizer, self.translator.context
        self._options, self._reporter, self._framer = options, reporter, Framer(self.tokenizer)
        self._cut_inputs = self._cut_outputs = 0

    def choose(self, hint: Direction = (None, None)) -> None:
        """`hint` is what files' names say. It counts only where the model has languages to choose from."""
        options, frames = self._options, self._framer.framing.frames
        has_choice = any(frame.target for frame in frames) if frames else self._framer.framing.family != "plain"
        source, target = hint if has_choice else (None, None)
        frame = self._framer.requested(
            options.source_language or source, options.target_language or target, options.prefix
        )
        given = options.control.values()
        if unknown := given.keys() - frame.controls.keys():
            has = ", ".join(flag(f"control.{name}") for name in frame.controls) or "none: see `lmkiln train simplify`"
            raise InputError(f"This model has no {flag(f'control.{min(unknown)}')}. Its controls are {has}.")
        self.frame = frame.controlled(frame.controls | given, self.tokenizer)

    def answer(
        self, texts: Iterable[str | None], targets: Iterable[str] | None, options: GenerateOptions
    ) -> Iterator[Any]:
        """It samples only if asked to, by a sampling option."""
        self.choose()
        asked = options.model_dump(include={"temperature", "top_k", "top_p"})
        sampling = asked if asked.keys() & options.model_fields_set and not options.greedy else None
        if options.temperature == 0:
            self._options, sampling = options.model_copy(update={"greedy": True}), None
        if options.n_best > 1 and not sampling and (self._options.greedy or options.beams == 1):
            raise InputError("--n-best needs beam search or sampling. Leave out --greedy or --beams 1.")
        if targets is None:
            yield from self.convert(texts, options.n_best, sampling)
        else:
            yield from self.log_probabilities(_in_step(texts, targets))
        self.report()

    def _ids(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """Returns one id more than the model can take, which shows that a text is too long."""
        return self.tokenizer.first_ids(texts, self.length + 1, target)

    def _source(self, ids: list[int]) -> list[int]:
        self._cut_inputs += len(self.frame.before + ids + self.frame.after) > self.length
        return self.frame.around(ids, self.length)

    def convert(
        self, texts: Iterable[str | None], best: int = 1, sampling: dict[str, Any] | None = None
    ) -> Iterator[Any]:
        """Each text's output, or with `best` above 1 a dict of its outputs and their scores."""
        options = self._options
        size = options.batch_size or inputs_at_once(self.translator.batch_size, max(best, options.beams or 1))
        for chunk in portions(texts, size * _BATCHES_SORTED_AT_ONCE if size > 1 else 1, lambda text: len(text or "")):
            numbers = [number for number, text in enumerate(chunk) if text and text.strip()]
            ids = self._ids([chunk[number] or "" for number in numbers])
            sources, results = dict(zip(numbers, map(self._source, ids), strict=True)), {}
            numbers.sort(key=lambda number: len(sources[number]))
            for start in range(0, len(numbers), size):
                part = numbers[start : start + size]
                found = self.translator.translate(self.frame, [sources[n] for n in part], options, best, sampling)
                for number, outputs in zip(part, found, strict=True):
                    self._cut_outputs += len(outputs[0][0]) >= output_limit(
                        self.length, self.frame, sources[number], options
                    )
                    decoded = [self.tokenizer.decode(ids).strip() for ids, _ in outputs]
                    results[number] = decoded[0] if best == 1 else {"texts": decoded, "scores": [x for _, x in outputs]}
                self._reporter.progress()
            yield from (results.get(number, "") for number in range(len(chunk)))

    def log_probabilities(
        self, pairs: Iterable[tuple[str, str]], count_cuts: bool = True
    ) -> Iterator[dict[str, float]]:
        for chunk in portions(pairs, self._options.batch_size or 8, lambda pair: sum(map(len, pair))):
            for scores in self.translator.token_scores(self._pairs(chunk, count_cuts)):
                yield {"log_probability": round(sum(scores), 5), "tokens": len(scores)}

    def _pairs(self, texts: Sequence[tuple[str, str]], count_cuts: bool) -> list[Pair]:
        sources = self._ids([source for source, _ in texts])
        targets = self._ids([target for _, target in texts], target=True)
        for source, target in zip(sources, targets, strict=True) if count_cuts else ():
            self._source(source)
            self._cut_inputs += len(self.frame.prompt + target) > self.length
        return [(self.frame, *pair) for pair in zip(sources, targets, strict=True)]

    def report(self) -> None:
        if self._cut_inputs:
            self._reporter.notice(f"Inputs truncated to the model's {self.length} tokens: {self._cut_inputs:,}.")
        if self._cut_outputs:
            self._reporter.notice(f"Outputs truncated at their limit: {self._cut_outputs:,}. See --max-new-tokens.")


def _in_step(sources: Iterable[str | None], targets: Iterable[str]) -> Iterator[tuple[str, str]]:
    first, second, count, missing = iter(sources), iter(targets), 0, object()
    while (pair := (next(first, missing), next(second, missing))) != (missing, missing):
        if missing in pair:
            counts = [
                count + (each is not missing) + sum(1 for _ in rest)
                for each, rest in zip(pair, (first, second), strict=True)
            ]
            raise InputError(
                f"The files have unequal line counts: the input has {counts[0]:,}, and --score has {counts[1]:,}."
            )
        count += 1
        yield str(pair[0] or ""), str(pair[1])


def evaluate_pairs(place: str, parts: Sequence[Part], options: EvaluateOptions, reporter: Reporter) -> dict[str, Any]:
    """Every line counts, as it would for `score` on the output of `generate`."""
    if len({part.direction for part in parts}) > 1:
        raise InputError("The data has several directions. Evaluate one at a time.")
    records = [record.texts for part in parts for record in part.read() if record.texts]
    converter = Converter(place, options, reporter)
    converter.choose(parts[0].direction)
    reporter.phase("evaluating")
    outputs = list(converter.convert(texts[0] for texts in records))
    frame, (source, target) = converter.frame, parts[0].direction
    translates = (frame.source or source) != (frame.target or target)
    names = options.metric or (["sari"] if frame.controls else ["bleu", "chrf", "rouge"][: 2 if translates else 3])
    sources = [texts[0] for texts in records]
    scores = text_metrics(names, outputs, [texts[1:] for texts in records], frame.target or target, sources)
    pairs = sorted(((texts[0], texts[1]) for texts in records), key=lambda pair: len(pair[1]))
    found = list(converter.log_probabilities(pairs, count_cuts=False))
    loss = -sum(each["log_probability"] for each in found) / sum(each["tokens"] for each in found)
    converter.report()
    return {**scores, "loss": loss, "examples": len(records)}
