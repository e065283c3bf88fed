"""Uses a finished encoder-decoder, or an export of one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lmkiln.config.commands import DecodingOptions, EvaluateOptions, GenerateOptions
from lmkiln.config.languages import same_language
from lmkiln.config.loader import flag
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.frames import Direction, Frame, Framer, Framing
from lmkiln.models.generation.exported import ExportedTranslator
from lmkiln.tasks.commands import About, ModelCommands, Prompt, plain_text, seed_of
from lmkiln.tasks.completions import Completion
from lmkiln.tasks.seq2seq.reader import Part, PartFinder, in_one_spelling
from lmkiln.tasks.seq2seq.translation import StockTranslator, Translation, Translator
from lmkiln.util.errors import InputError


class EncoderDecoderCommands(ModelCommands):
    def open(self, device: str) -> None:
        self._translator(device)

    def about(self, device: str) -> About:
        frames = Framing.of(self._translator(device).tokenizer.folder).frames
        directions = [(frame.source, frame.target) for frame in frames if frame.target]
        return About("rewrite", directions=directions, controls=frames[0].controls if frames else {})

    def complete(self, completions: Sequence[Completion], options: GenerateOptions) -> None:
        """A search has no text until it ends, so each comes in one piece. Of a conversation, the last turn is read."""
        tokenizer = self._translator(options.device).tokenizer
        for limit in dict.fromkeys(each.max_tokens for each in completions):
            alike = [each for each in completions if each.max_tokens == limit]
            texts = [each.prompt if isinstance(each.prompt, str) else each.prompt[-1]["content"] for each in alike]
            outputs = self.generate(texts, None, options.model_copy(update={"max_new_tokens": limit, "chat": None}))
            for completion, source, text in zip(alike, texts, list(outputs), strict=True):
                completion.prompt_tokens = len(
                    tokenizer.first_ids([source], self._translator(options.device).context)[0]
                )
                completion.tokens = len(tokenizer.ids([text], target=True)[0])
                completion.is_cut = bool(limit and completion.tokens >= limit)
                completion.update(text, is_whole=True)

    def generate(
        self, prompts: Iterable[Prompt | None], targets: Iterable[str] | None, options: GenerateOptions
    ) -> Iterator[Any]:
        """It samples only if a sampling option asks it to. With `targets`, it scores those instead of writing."""
        if options.chat or options.system is not None:
            raise InputError(f"--chat and --system are for a decoder, which {self.place} is not. Leave them out.")
        translator = self._translator(options.device)
        translator.seed(seed_of(options))
        framer = self.kept("framer", options.device, lambda: Framer(translator.tokenizer))
        frame = _requested_frame(framer, options)
        asked = options.model_dump(include={"temperature", "top_k", "top_p"})
        if options.temperature == 0:
            options = options.model_copy(update={"greedy": True})
        sampling = asked if asked.keys() & options.model_fields_set and not options.greedy else None
        if options.n_best > 1 and not sampling and (options.greedy or options.beams == 1):
            raise InputError("--n-best needs beam search or sampling. Leave out --greedy or --beams 1.")
        translation = Translation(translator, frame, options, self.reporter)
        texts = map(plain_text, prompts)
        if targets is None:
            yield from translation.outputs(texts, options.n_best, sampling)
        else:
            yield from translation.log_probabilities(_line_by_line(texts, targets))
        translation.report_cuts()

    def evaluate(self, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
        return self._evaluate(self._finder(options).tables(corpus.sources), options)

    def evaluate_files(self, options: EvaluateOptions) -> dict[str, Any]:
        assert options.source
        targets = [options.target] if options.target else []
        return self._evaluate(self._finder(options).aligned([options.source], targets, options.references), options)

    def _finder(self, options: EvaluateOptions) -> PartFinder:
        return PartFinder(options.data, (options.source_language, options.target_language), self.reporter)

    def _evaluate(self, parts: Sequence[Part], options: EvaluateOptions) -> dict[str, Any]:
        """Every line counts, as it would for `score` on the output of `generate`."""
        if len({part.direction for part in in_one_spelling(parts)}) > 1:
            raise InputError("The data has several directions. Evaluate one at a time.")
        source_language, target_language = parts[0].direction
        records = [record.texts for part in parts for record in part.read() if record.texts]
        translator = self._translator(options.device)
        frame = _requested_frame(Framer(translator.tokenizer), options, parts[0].direction)
        translation = Translation(translator, frame, options, self.reporter)
        self.reporter.phase("evaluating")
        language = frame.target or target_language
        translates = not same_language(frame.source or source_language, language)
        metrics = options.metric or _default_metrics(frame, translates)
        scores = translation.score([texts[0] for texts in records], [texts[1:] for texts in records], metrics, language)
        translation.report_cuts()
        pairs = sorted(((texts[0], texts[1]) for texts in records), key=lambda pair: len(pair[1]))
        found = list(translation.log_probabilities(pairs))
        loss = -sum(each["log_probability"] for each in found) / sum(each["tokens"] for each in found)
        return {**scores, "loss": loss, "examples": len(records)}

    def _translator(self, device: str) -> Translator:
        if self.is_export:
            return self.kept("export", device, lambda: ExportedTranslator(Path(self.place), device, self.reporter))
        return StockTranslator(*self.load(device))


def _default_metrics(frame: Frame, translates: bool) -> Sequence[str]:
    if frame.controls:
        return ["sari"]
    return ["bleu", "chrf"] if translates else ["bleu", "chrf", "rouge"]


def _requested_frame(framer: Framer, options: DecodingOptions, hint: Direction = (None, None)) -> Frame:
    """`hint` is what the files' names say. It counts only where the model has languages to choose from."""
    frames = framer.framing.frames
    has_choice = any(frame.target for frame in frames) if frames else framer.framing.family != "plain"
    source, target = hint if has_choice else (None, None)
    frame = framer.requested(options.source_language or source, options.target_language or target, options.prefix)
    given = options.control.values()
    if unknown := given.keys() - frame.controls.keys():
        has = ", ".join(flag(f"control.{name}") for name in frame.controls) or "none: see `lmkiln train simplify`"
        raise InputError(f"This model has no {flag(f'control.{min(unknown)}')}. Its controls are {has}.")
    return frame.controlled(frame.controls | given, framer.tokenizer)


def _line_by_line(sources: Iterable[str | None], targets: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields each source with its target, and at the end refuses unequal counts."""
    counts = [0, 0]
    for pair in zip_longest((source or "" for source in sources), targets):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        if counts[0] == counts[1]:
            yield pair
    if counts[0] != counts[1]:
        raise InputError(
            f"The files have unequal line counts: the input has {counts[0]:,}, and --score has {counts[1]:,}."
        )
