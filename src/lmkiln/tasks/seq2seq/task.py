"""The seq2seq task: its examples, its rows and its metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.commands import DecodingOptions
from lmkiln.data.batching.batch import Batch
from lmkiln.data.preparing.example_writer import encoded_texts
from lmkiln.data.preparing.layouts import ExampleList, TwoRuns
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.reading import Record
from lmkiln.data.tokenizers.frames import Frame
from lmkiln.data.tokenizers.subword_sampling import SubwordSampler
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.batch_source import Divided, undivided
from lmkiln.tasks.seq2seq.options import Seq2SeqOptions
from lmkiln.tasks.seq2seq.rows import FrameParts, framed_batch, parts_of_frames

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.tasks.seq2seq.translation import Translation

LAYOUT = TwoRuns()
_DECODED_TOKENS_AT_ONCE = 4096


class Seq2Seq(ExampleTask):
    """Examples come in groups, one for each direction. A group of text with no targets is for denoising."""

    role = "seq2seq"
    options: Seq2SeqOptions
    # The batch source sets these from the data.
    frames: list[Frame]
    is_paired: list[bool]
    translates: bool
    metric: str
    controls: tuple[str, ...] = ()  # Those that each pair's label holds.
    divided: Divided = staticmethod(undivided)

    @cached_property
    def frame_sizes(self) -> np.ndarray:
        """The tokens that each group's frame adds to a source and to a target: [groups, 2]."""
        return np.array([(len(frame.before + frame.after), len(frame.prompt)) for frame in self.frames])

    @property
    def room(self) -> int:
        """The most tokens of text that fit on either side."""
        return self.length - int(self.frame_sizes.max())

    def examples(self, records: Sequence[Record]) -> Iterator[list[Example] | str]:
        """A text with no target is cut into pieces that fit."""
        for record, texts in zip(records, encoded_texts(records, self.tokenizer, second_is_target=True), strict=True):
            if not texts:
                yield "empty"
            elif len(texts["second_ids"]):
                yield [{**texts, "label": float(record.label or 0)}]
            else:
                ids = texts["input_ids"]
                yield [{"input_ids": piece} for piece in np.array_split(ids, math.ceil(len(ids) / self.room))]

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        """Returns the tokens of each example's source and target, in their frame: [examples, 2]."""
        sides = self.frame_sizes.T.take(entries["group"], axis=1)  # A side to a row, which is quicker to work along.
        sides[0] += entries["first"]
        sides[1] += np.where(entries["second"], entries["second"], entries["first"])
        return np.asarray(np.minimum(sides, self.length).T)

    def sides(self, examples: ExampleList, keys: Sequence[Key]) -> tuple[Ragged, Ragged]:
        """Returns the sources and the targets."""
        if not self._sampler or examples.for_evaluation:
            return examples.first, examples.second
        sources = []
        targets = []
        for key, source, target in zip(keys, examples.first.tolist(), examples.second.tolist(), strict=True):
            generator = np.random.default_rng(key)
            sources.append(self._sampler(source, self.room, generator))
            targets.append(self._sampler(target, self.room, generator))
        return Ragged.of(sources), Ragged.of(targets)

    @cached_property
    def _sampler(self) -> SubwordSampler | None:
        rate = getattr(self.options.data, "subword_sampling", 0)  # Not every task on pairs has the option.
        return SubwordSampler(self.tokenizer, rate) if rate else None

    def frame(self, group: int) -> Frame:
        """Returns the frame that the finished model is used with."""
        return self.frames[group]

    def frames_of(self, entries: np.ndarray) -> FrameParts:
        """Returns the frames that these examples are trained with."""
        before, after, prompt = parts_of_frames(self.frames)
        return before[entries["group"]], after[entries["group"]], prompt[entries["group"]]

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        sources, targets = self.sides(examples, keys)
        return framed_batch(self.frames_of(examples.entries), sources, targets, self.tokenizer, self.length)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        """With several directions, each has its own figures, and the plain names are their means."""
        by_group: dict[int, list[tuple[np.ndarray, float, int]]] = defaultdict(list)
        for result in results:  # Each batch has one direction.
            entries = result.examples.entries
            by_group[int(entries["group"][0])].append((entries, result.loss, result.batch.targets))
        each = {}
        for group, batches in by_group.items():
            parts, losses, targets = zip(*batches, strict=True)
            each[group] = {"loss": sum(losses) / sum(targets), **self._text_scores(model, group, np.concatenate(parts))}
        names = dict.fromkeys(name for scores in each.values() for name in scores)
        metrics = {name: fmean(scores[name] for scores in each.values() if name in scores) for name in names}
        if len(self.frames) > 1:
            for group, scores in each.items():
                metrics |= {f"{name}_{self.frames[group].name or group}": value for name, value in scores.items()}
        return metrics

    def _text_scores(self, model: "Model", group: int, entries: np.ndarray) -> Metrics:
        if not self.is_paired[group]:
            return {}
        frame = self.frame(group)
        names = list(dict.fromkeys([self.metric, *(["bleu", "chrf"] if self.translates else [])]))
        sources, references = self.data.written(entries)
        translation = self.greedy_translation(model, frame, self.longest_output(entries))
        scores = translation.score(sources, references, names, frame.target)
        return {name: value for name, value in scores.items() if not isinstance(value, str)}

    def longest_output(self, entries: np.ndarray) -> int:
        """An untrained model never stops by itself, so it is stopped a little after the longest target."""
        return int(self.sizes(entries)[:, 1].max()) + 8

    def greedy_translation(self, model: "Model", frame: Frame, max_new_tokens: int) -> "Translation":
        from lmkiln.tasks.seq2seq.translation import StockTranslator, Translation

        options = DecodingOptions(greedy=True, max_new_tokens=max_new_tokens)
        translator = StockTranslator(model, self.tokenizer)
        return Translation(
            translator, frame, options, self.reporter, self.length, _DECODED_TOKENS_AT_ONCE, self.divided
        )

    def sample(self, model: "Model") -> str:
        valid = self.data.valid
        entries = valid.entries(np.unique(np.arange(1, 4, 2) * len(valid) // 4))
        sources, _ = self.sides(valid.listed(entries, LAYOUT, for_evaluation=True), [])
        lines = []
        for group, source in zip(entries["group"].tolist(), sources.tolist(), strict=True):
            (output,) = self.greedy_translation(model, self.frame(group), 60).outputs_of([source])
            shown = self.tokenizer.decode(source, keep_special=True)
            lines += [" ".join(shown.split())[:200], "  > " + " ".join(output.split())]
        return "\n".join(lines)
