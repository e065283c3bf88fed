"""Builds an encoder-decoder, starts it, and chooses its best step."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.data.tokenizers.frames import FRAMING_FILE, SPARE_TOKENS, Framing
from lmkiln.scoring.texts import MAIN_FIGURE
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.batch_source import Divided
from lmkiln.tasks.recipe import Recipe
from lmkiln.tasks.seq2seq.batches import Seq2SeqBatches
from lmkiln.tasks.seq2seq.task import Seq2Seq
from lmkiln.util.files import write_json

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.forward.objective import Objective
    from lmkiln.models.forward.trial_model import TrialModel

_LEAST_MEANINGFUL_SCORE = 2  # Of 100.
_TOKENS_FOR_TARGET_COUNTS = 300_000
_SOURCE_WEIGHT = 0.3  # A source's token starts near its translation, so it must be drawn to be told apart from it.


class Seq2SeqRecipe(Recipe):
    task: Seq2Seq
    batches: Seq2SeqBatches

    def traits(self) -> Traits:
        """These numbers are judged together, by the translation race in benchmarks/race.py."""
        task = self.task
        lengths = Counter[int]()
        for (first, second), count in self.batches.data.store.lengths.items():
            sides = np.array([first, second or first]) + task.frame_sizes.max(0)
            lengths[int(np.minimum(sides, task.length).sum())] += count
        can_count = self.batches.can_be_counted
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
            label_smoothing=task.options.label_smoothing,
            starts_from_counts=can_count,
            samples_per_width=8 if can_count and self.may_sample_softmax else 0,
            keeps_best=True,
            validation_cost=3.0,
            row_lengths=lengths,
            longest_side=task.length,
        )

    def trial_model(self) -> "TrialModel":
        from lmkiln.models.forward.trial_model import tiny_encoder_decoder

        return tiny_encoder_decoder(self.kind)

    def has_fused_kernels(self, shape: Shape) -> bool:
        return shape.arch == "mbart" and not self.options.lora.rank

    def model(self, shape: Shape) -> "Model":
        from lmkiln.models.generation.encoder_decoder import default_generation

        model = super().model(shape)
        model.generation_config = default_generation(self.task.tokenizer, self.task.frames[0], shape.context)
        return model

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        from lmkiln.models.forward.encoder_decoder import seq2seq_loss

        return seq2seq_loss(model, plan.setup, plan.label_smoothing) if plan else seq2seq_loss(model, Setup())

    def teacher_objective(self, model: "Model", setup: Setup) -> "Objective":
        from lmkiln.models.forward.encoder_decoder import seq2seq_loss

        return seq2seq_loss(model, setup)

    def divide_work(self, divided: Divided) -> None:
        self.task.divided = divided

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.counted_start import start_translator

        if pairs := self._first_pairs(plan, plan.bigram_tokens):
            start_translator(model, pairs, self.options.seed)

    def target_counts(self, plan: Plan) -> np.ndarray:
        pairs = self._first_pairs(plan, _TOKENS_FOR_TARGET_COUNTS)
        sources, targets = (np.fromiter(chain.from_iterable(side), np.int64) for side in zip(*pairs, strict=True))
        size = plan.model.vocab_size
        counts = np.bincount(targets, minlength=size) + _SOURCE_WEIGHT * np.bincount(sources, minlength=size)
        counts[list(self.task.tokenizer.special_ids)] = len(pairs)  # Those that frame a target are not stored with it.
        return counts

    def _first_pairs(self, plan: Plan, tokens: int) -> list[tuple[list[int], list[int]]]:
        examples = self.batches.ordered(plan)
        pairs: list[tuple[list[int], list[int]]] = []
        while len(pairs) < min(tokens / plan.tokens_per_block, examples.per_epoch):
            pairs += self.batches.data.groups[0].texts(examples.entries(len(pairs), examples.per_epoch))
        return pairs

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        """Until the outputs are any good, their score is noise, and the loss decides."""
        score = metrics.get(MAIN_FIGURE[self.task.metric], 0) if all(self.task.is_paired) else 0
        return -score if score >= _LEAST_MEANINGFUL_SCORE else 0, metrics["loss"]

    def add_files(self, folder: Path) -> None:
        """Records each direction's frame, with room in its outputs for any target that was trained on."""
        lengths = self.batches.data.store.lengths
        spare = max([SPARE_TOKENS, *(target - 3 * source + SPARE_TOKENS for source, target in lengths)])
        frames = map(self.task.frame, range(len(self.task.frames)))
        roomy = [frame.model_copy(update={"spare_tokens": spare}) for frame in frames]
        framing = Framing.of(self.task.tokenizer.folder).model_copy(update={"frames": roomy})
        write_json(folder / FRAMING_FILE, framing.model_dump())

    def usage(self, context: int) -> str:
        spelt = {}
        for frame in map(self.task.frame, range(len(self.task.frames))):
            parts = (frame.before, frame.after, frame.prompt)
            spelt[frame.name or "default"] = [list(map(self.task.tokenizer.spelling, ids)) for ids in parts]
        table = "".join(f"    {name!r}: {tokens!r},\n" for name, tokens in spelt.items())
        return f"""import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForSeq2SeqLM.from_pretrained(".")
# For each direction: the tokens before the text, those after it, and those that the output starts from.
directions = {{
{table}}}
text, direction = "A dog runs in the park.", {next(iter(spelt))!r}
before, after, start = map(tokenizer.convert_tokens_to_ids, directions[direction])
words = tokenizer(text, add_special_tokens=False)["input_ids"][: {context} - len(before + after)]
ids = torch.tensor([before + words + after])
output = model.generate(ids, decoder_input_ids=torch.tensor([start]), decoder_start_token_id=start[0])
print(tokenizer.decode(output[0, len(start) :], skip_special_tokens=True))"""
