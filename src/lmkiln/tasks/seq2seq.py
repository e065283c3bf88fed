"""From a source text to a target text: translation in any number of directions, or summarisation."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.commands import DecodingOptions
from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.example_store import Examples, PairLimits
from lmkiln.data.framing import Frame, Framing, Pair
from lmkiln.data.grouping import GroupedExamples
from lmkiln.data.labels import Labels
from lmkiln.data.parallel import ParallelRecords, Part, PartFinder
from lmkiln.data.preparation import Preparation
from lmkiln.data.prepared_examples import PreparedExamples
from lmkiln.data.ragged import Ragged, columns_before, joined
from lmkiln.data.records import Records, survey_records
from lmkiln.data.rows import NO_TARGET, Batch, share_of
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.tokenizer_making import framed_tokenizer
from lmkiln.data.treebank import Detokenized, looks_tokenized
from lmkiln.errors import InputError
from lmkiln.scoring.texts import MAIN_FIGURE, text_metrics
from lmkiln.tasks.base import Assess, Metrics, Task

if TYPE_CHECKING:
    from lmkiln.models.building import Model
    from lmkiln.models.objective import Objective

_TEMPERATURE = 5.0
_LONGEST_SENTENCE, _LONGEST_DOCUMENT = 256, 512
_DECODED_TOKENS_AT_ONCE = 4096


class Seq2Seq(Task):
    role = "seq2seq"
    next_command = "generate {} --input FILE"
    data: PreparedExamples
    controls: tuple[str, ...] = ()  # Those that each pair's label holds.

    def prepare(self, preparation: Preparation) -> PreparedExamples:
        options = self.options
        languages = options.source_language or options.language, options.target_language or options.language
        reading, valid_reading = preparation.readings()
        self.reporter.phase("finding the data", opaque=True)
        parts, valid_parts = self._parts(
            *(PartFinder(each, languages, self.reporter, preparation.known_files) for each in (reading, valid_reading))
        )
        pairs = ParallelRecords(parts)
        records, valid = self._as_written(pairs, ParallelRecords(valid_parts, pairs.groups) if valid_parts else None)
        preparation.check([*records.corpora, *(valid.corpora if valid else [])])
        self._is_paired = [is_paired for _, is_paired in pairs.groups]
        directions = [direction for direction, _ in pairs.groups]
        self._translates = all(source and target and source != target for source, target in directions)
        self.length = options.data.length or options.model.context or self._default_length()
        temperature = options.data.temperature or _TEMPERATURE
        surveyed = survey_records(records, valid, self.reporter, temperature)

        def framed(tokenizer: TextTokenizer) -> TextTokenizer:
            needs = directions, options.prefix, self._special_tokens(tokenizer), self.controls
            return framed_tokenizer(tokenizer, *needs, options.add_vocab, surveyed, self.reporter)

        scale = 2 if self._translates else 1  # Two languages share few words.
        basis = preparation.basis(records.corpora, valid.corpora if valid else [], surveyed, self.role, framed, scale)
        self._frames = Framing.of(basis.tokenizer.folder).frames
        if [(frame.source, frame.target) for frame in self._frames] != directions:
            raise InputError("The data's languages are not those that this run began with. Give another --out.")
        self._added = np.array([(len(frame.before + frame.after), len(frame.prompt)) for frame in self._frames])
        if (room := self.length - int(self._added.max())) < 1:
            raise InputError(
                f"Rows of {self.length} tokens have no room for text beside the special ones. Raise --data.length."
            )
        weights = [size ** (1 / temperature) for size in surveyed.group_sizes] if len(directions) > 1 else None
        limits = PairLimits(room, tuple(bool(a and b and a != b) for a, b in directions))
        self._metric = options.metric or self._default_metric()
        sets, labels = (self._labelled(records), valid and self._labelled(valid)), Labels(()) if self.controls else None
        return PreparedExamples(preparation, basis, *sets, surveyed, labels=labels, limits=limits, weights=weights)

    def _as_written(self, records: Records, valid: Records | None) -> tuple[Records, Records | None]:
        if self.options.data.detokenize:
            return Detokenized(records), Detokenized(valid) if valid and looks_tokenized(valid) else valid
        if self.options.task != "denoise" and looks_tokenized(records):
            self.reporter.notice(
                "The text looks tokenised as in the Penn Treebank (-LRB-, spaces before punctuation), and the "
                "model would write that way. --data.detokenize undoes it."
            )
        return records, valid

    def _labelled(self, records: Records) -> Records:
        return records

    def _default_metric(self) -> str:
        return "bleu" if self._translates else "rouge"

    def _parts(self, training: PartFinder, validation: PartFinder) -> tuple[list[Part], list[Part]]:
        options = self.options
        valid = validation.aligned(options.valid_source, options.valid_target, options.valid_references)
        return (
            training.tables(options.data.sources) + training.aligned(options.source, options.target),
            validation.tables(options.valid) + valid,
        )

    def _default_length(self) -> int:
        return _LONGEST_SENTENCE if self._translates else _LONGEST_DOCUMENT

    def _special_tokens(self, tokenizer: TextTokenizer) -> list[str]:
        """Those that the task needs, beside language tags."""
        return []

    def _sizes(self, entries: np.ndarray) -> np.ndarray:
        source, second = entries["first"], entries["second"]
        sides = self._added.T.take(entries["group"], axis=1)  # A side to a row, which is quicker to work along.
        sides[0] += source
        sides[1] += np.where(second, second, source)
        return np.asarray(np.minimum(sides, self.length).T)

    def _examples(self, plan: Plan) -> GroupedExamples:
        return self.data.grouped(plan, self._sizes)

    def traits(self) -> Traits:
        lengths: dict[int, int] = {}
        for (first, second), count in self.data.store.lengths.items():
            total = int(np.minimum(np.array([first, second or first]) + self._added.max(0), self.length).sum())
            lengths[total] = lengths.get(total, 0) + count
        return Traits(
            arch="mbart",
            head_size=32,
            has_two_sides=True,
            output_share=0.5,
            signal=0.5,
            rates=(0.017, 0.012, 0.012, 0.005),
            tuning_rates=(0.008, 0.006, 0.006, 0.002),
            batch_scale=1.25,
            warmup=0.02,
            dropout_from_passes=5,
            smooths_labels=True,
            starts_from_counts=self._translates and all(self._is_paired),
            keeps_best=True,
            validation_cost=3.0,
            row_lengths=lengths,
            longest_side=self.length,
        )

    def has_fused_kernels(self, shape: Shape) -> bool:
        return shape.arch == "mbart" and not self.options.lora.rank

    def model(self, shape: Shape) -> "Model":
        from lmkiln.models.translating import default_generation

        model = super().model(shape)
        model.generation_config = default_generation(self.data.tokenizer, self._frames[0], shape.context)
        return model

    def objective(self, model: "Model", plan: Plan) -> "Objective":
        from lmkiln.models.seq2seq_loss import seq2seq_loss

        return seq2seq_loss(model, plan.setup, plan.label_smoothing)

    def prime(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.counted_start import start_translator

        examples, pairs = self._examples(plan), list[tuple[list[int], list[int]]]()
        while len(pairs) < min(plan.bigram_tokens / plan.tokens_per_block, examples.per_epoch):
            pairs += self.data.groups[0].texts(examples.entries(len(pairs), examples.per_epoch))
        if pairs:
            start_translator(model, pairs, self.options.seed)

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self._examples(plan).per_epoch

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        return self._examples(plan).in_batch(position)

    def _frame(self, group: int, label: float | None = None) -> Frame:
        """An example's own, or with no label the one that the finished model is used with."""
        return self._frames[group]

    def _framing(self, entries: np.ndarray) -> tuple[Ragged, Ragged, Ragged]:
        """`before`, `after` and `prompt` of each example's own frame."""
        before, after, prompt = _parts_of_frames(self._frames)
        return before[entries["group"]], after[entries["group"]], prompt[entries["group"]]

    def _sides(self, examples: Examples, entries: np.ndarray, position: int | None) -> tuple[Ragged, Ragged]:
        """Sources and targets. `position` is for any noise: the first example's in training, or None in validation."""
        return examples.sides(entries)

    def _pairs(self, examples: Examples, entries: np.ndarray) -> list[Pair]:
        """For validation."""
        frames = map(self._frame, entries["group"].tolist(), entries["label"].tolist())
        sources, targets = self._sides(examples, entries, None)
        return list(zip(frames, sources.tolist(), targets.tolist(), strict=True))

    def _rank_batch(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        mine = share_of(blocks, rank, ranks)
        entries = self._examples(plan).entries(position, blocks, mine)
        sources, targets = self._sides(self.data.groups[0], entries, position + mine.start)
        return _framed_batch(self._framing(entries), sources, targets, self.data.tokenizer, self.length)

    def rehearsal_batch(self, rows: int, length: int) -> Batch:
        ids = np.random.default_rng(0).integers(0, self.data.tokenizer.size, (rows, max(2, length // 2 - 1))).tolist()
        return pair_batch(
            [(self._frames[0], row[number == 0 :], row) for number, row in enumerate(ids)],
            self.data.tokenizer,
            self.length,
        )

    def _validation_entries(self, tokens: int) -> np.ndarray:
        return np.concatenate(list(self.data.validation_entries(tokens, self._sizes)))

    def validate(self, assess: Assess, model: "Model", plan: Plan, length: int) -> Metrics:
        """With several directions, each has its own figures, and the plain names are their means."""
        entries = self._validation_entries(plan.validation.tokens)
        groups = np.unique(entries["group"]).tolist()
        each = {group: self._validate_group(assess, model, entries[entries["group"] == group]) for group in groups}
        names = dict.fromkeys(name for scores in each.values() for name in scores)
        metrics = {name: fmean(scores[name] for scores in each.values() if name in scores) for name in names}
        for group, scores in each.items() if len(self._frames) > 1 else ():
            metrics |= {f"{name}_{self._frames[group].name or group}": value for name, value in scores.items()}
        return metrics

    def _validate_group(self, assess: Assess, model: "Model", entries: np.ndarray) -> Metrics:
        group, pairs = int(entries["group"][0]), self._pairs(self.data.valid, entries)
        metrics = {"loss": mean_loss(assess, pairs, self.data.tokenizer, self.length)}
        if self._is_paired[group]:
            frame, (sources, references) = self._frame(group), self.data.written(entries)
            names = dict.fromkeys([self._metric, *(["bleu", "chrf"] if self._translates else [])])
            scores = text_metrics(names, self._outputs(model, entries, frame), references, frame.target, sources)
            metrics |= {name: value for name, value in scores.items() if not isinstance(value, str)}
        return metrics

    def _outputs(self, model: "Model", entries: np.ndarray, frame: Frame) -> list[str]:
        limit = DecodingOptions(greedy=True, max_new_tokens=int(self._sizes(entries)[:, 1].max()) + 8)
        parts = _parts_of(self._pairs(self.data.valid, entries), _DECODED_TOKENS_AT_ONCE)
        return [text for part in parts for text in self._decoded(model, frame, part, limit)]

    def _decoded(self, model: "Model", frame: Frame, pairs: Sequence[Pair], options: DecodingOptions) -> list[str]:
        from lmkiln.models.translating import translate_ids

        tokenizer = self.data.tokenizer
        sources = [frame.around(source, self.length) for _, source, _ in pairs]
        self.reporter.progress()
        return [
            tokenizer.decode(best[0][0]).strip() for best in translate_ids(model, tokenizer, frame, sources, options)
        ]

    def badness(self, metrics: Metrics) -> tuple[float, ...]:
        """Until the outputs are any good, their score is noise."""
        score = metrics.get(MAIN_FIGURE[self._metric], 0) if all(self._is_paired) else 0
        return -score if score >= 2 else 0, metrics["loss"]

    def sample(self, model: "Model") -> str:
        valid, tokenizer, lines = self.data.valid, self.data.tokenizer, []
        entries = valid.entries(np.unique(np.arange(1, 4, 2) * len(valid) // 4))
        for group, pair in zip(entries["group"].tolist(), self._pairs(valid, entries), strict=True):
            (output,) = self._decoded(
                model, self._frame(group), [pair], DecodingOptions(greedy=True, max_new_tokens=60)
            )
            source = tokenizer.decode(pair[1], keep_special=True)
            lines += [" ".join(source.split())[:200], "  > " + " ".join(output.split())]
        return "\n".join(lines)

    def usage(self) -> str:
        spelt = {
            frame.name or "default": [
                [self.data.tokenizer.spelling(x) for x in ids] for ids in (frame.before, frame.after, frame.prompt)
            ]
            for frame in map(self._frame, range(len(self._frames)))
        }
        table = "".join(f"    {name!r}: {tokens!r},\n" for name, tokens in spelt.items())
        return f"""import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForSeq2SeqLM.from_pretrained(".")
# For each direction: the tokens before the text, those after it, and those that the output starts from.
directions = {{
{table}}}
text, direction = "A dog runs in the park.", {next(iter(spelt))!r}
before, after, start = map(tokenizer.convert_tokens_to_ids, directions[direction])
ids = torch.tensor([before + tokenizer(text, add_special_tokens=False)["input_ids"] + after])
output = model.generate(ids, decoder_input_ids=torch.tensor([start]), decoder_start_token_id=start[0])
print(tokenizer.decode(output[0, len(start) :], skip_special_tokens=True))"""

    def account(self, plan: Plan) -> dict[str, Any]:
        room = self.length - int(self._added[:, 0].max())
        cut = sum(count for (first, _), count in self.data.store.lengths.items() if first > room)
        return self.data.account() | self.data.truncation(cut, self.length)


def pair_batch(pairs: Sequence[Pair], tokenizer: TextTokenizer, length: int) -> Batch:
    frames, sources, targets = zip(*pairs, strict=True)
    return _framed_batch(_parts_of_frames(frames), Ragged.of(sources), Ragged.of(targets), tokenizer, length)


def _parts_of_frames(frames: Sequence[Frame]) -> tuple[Ragged, Ragged, Ragged]:
    before, after, prompt = zip(*((frame.before, frame.after, frame.prompt) for frame in frames), strict=True)
    return Ragged.of(before), Ragged.of(after), Ragged.of(prompt)


def _framed_batch(
    framing: tuple[Ragged, Ragged, Ragged], sources: Ragged, targets: Ragged, tokenizer: TextTokenizer, length: int
) -> Batch:
    before, after, prompt = framing
    sources = sources.head(np.maximum(1, length - before.lengths - after.lengths))
    inputs, input_lengths = joined([before, sources, after], tokenizer.pad_id)
    decoder_inputs, _ = joined([prompt, targets], tokenizer.pad_id, length)
    # Only the prompt's last token predicts anything.
    unscored = Ragged.repeated([NO_TARGET] * prompt.lengths.max(initial=0), len(prompt)).head(prompt.lengths - 1)
    end = Ragged.repeated([tokenizer.end_id], len(targets))
    labels, label_lengths = joined([unscored, targets, end], NO_TARGET, length)
    extra = {"attention_mask": columns_before(input_lengths, inputs.shape[1]) * 1, "decoder_input_ids": decoder_inputs}
    return Batch(inputs, labels, np.zeros_like(inputs), extra, int(input_lengths.sum() + label_lengths.sum()))


def mean_loss(assess: Assess, pairs: Sequence[Pair], tokenizer: TextTokenizer, length: int) -> float:
    batches = [pair_batch(part, tokenizer, length) for part in _parts_of(pairs, 2048)]
    return sum(assess(batch)[0] for batch in batches) / sum(batch.targets for batch in batches)


def _parts_of(pairs: Sequence[Pair], tokens: int) -> Iterator[Sequence[Pair]]:
    """Of pairs that are sorted by length, runs with about this many source tokens."""
    start = 0
    for end, (_, source, _) in enumerate(pairs, 1):
        if (end - start) * (len(source) + 1) >= tokens or end == len(pairs):
            yield pairs[start:end]
            start = end
