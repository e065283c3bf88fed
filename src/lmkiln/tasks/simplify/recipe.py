"""Starts a simplifier's control tokens, and searches for the controls that the finished model uses by default."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.tokenizers import controls
from lmkiln.data.tokenizers.controls import Controls
from lmkiln.data.tokenizers.frames import Framing
from lmkiln.hub.names import locate
from lmkiln.scoring.simplicity import compression, sari
from lmkiln.tasks.seq2seq.recipe import Seq2SeqRecipe
from lmkiln.tasks.simplify.task import Simplify

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_MOST_TRIALS = 24
_CALIBRATED_LENGTHS = (0.25, 0.5, 1.0)
_LEAST_LENGTH = 0.8  # An estimate, as a share of the references' own ratio. Below that, SARI rises by mere deletion.
Bounds = dict[str, tuple[float, float]]


class SimplifyRecipe(Seq2SeqRecipe):
    task: Simplify

    def traits(self) -> Traits:
        """SARI on a small sample is too noisy to pick a step by, until the data repeats."""
        return replace(super().traits(), tuning_share=0.15, keeps_best=False)

    def model(self, shape: Shape) -> "Model":
        model = super().model(shape)
        model.generation_config.num_beams = 1  # Stock transformers then decodes as the frame says.
        return model

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        from lmkiln.models.token_starts import start_as_scale

        base = self.options.base
        base_frames = Framing.of(Path(locate(base, "model"))).frames if base else []
        known = {name for frame in base_frames for name in frame.controls}
        for name, ids in self.task.control_ids.items():
            if name not in known:
                start_as_scale(model, ids.tolist())

    def tune(self, model: "Model", plan: Plan, has_time: Callable[[int], bool]) -> bool:
        """Moves one control at a time, in shrinking steps, for as long as SARI rises. Then calibrates the length."""
        task = self.task
        entries = self.batches.sample_of_validation(plan.validation.tuning_tokens)
        sources, references = task.data.written(entries)

        @cache
        def outputs(packed: int) -> list[str]:
            frame = task.frames[0].controlled(controls.unpacked(packed, task.controls), task.tokenizer)
            return list(task.greedy_translation(model, frame, task.longest_output(entries)).outputs(sources))

        tried: dict[int, float] = {}
        for values in self._candidates(self._bounds(), tried):
            if len(tried) == _MOST_TRIALS or not has_time(1 + len(_CALIBRATED_LENGTHS)):
                break
            packed = controls.packed(values)
            best_other = max((score for key, score in tried.items() if key != packed), default=-1)
            tried[packed] = sari(sources, outputs(packed), references)["sari"]
            if tried[packed] > best_other:
                task.defaults = values
        if tried:
            self._calibrate(lambda values: compression(sources, outputs(controls.packed(values))), has_time)
        chosen = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in task.defaults.items())
        task.reporter.say(f"Default controls, the best of {len(tried)} tried: {chosen}.")
        return bool(tried)

    def _calibrate(self, ratio_with: Callable[[Controls], float], has_time: Callable[[int], bool]) -> None:
        """Measures the length that some values of the length control really give."""
        task = self.task
        anchor = task.defaults["length"]
        ratios = {}
        for value in dict.fromkeys([anchor, *_CALIBRATED_LENGTHS]):
            if value == anchor or has_time(1):
                ratios[value] = ratio_with(task.defaults | {"length": value})
        task.calibration = controls.calibration_from(ratios, anchor)
        if task.calibration and task.options.control.length is None:
            task.defaults = task.defaults | {"length": round(ratios[anchor], 2)}

    def _bounds(self) -> Bounds:
        """A value that training hardly saw has no meaning to the model."""
        task = self.task
        seen = task.control_values(task.data.groups[0])
        given = task.options.control.values()
        bounds = {name: tuple(np.quantile(seen[name], [0.02, 0.98])) for name in task.controls if name not in given}
        if "length" in bounds:
            bounds["length"] = (_LEAST_LENGTH * task.defaults["length"], bounds["length"][1])
        return bounds

    def _candidates(self, bounds: Bounds, tried: dict[int, float]) -> Iterator[Controls]:
        """The caller makes a candidate the default if it is the best so far, and the search then goes on that way."""
        task = self.task
        yield task.defaults
        for step in (0.15, 0.05):
            for name, (lowest, highest) in bounds.items():
                for change in (-step, step):
                    while lowest <= (value := round(task.defaults[name] + change, 2)) <= highest:
                        values = task.defaults | {name: value}
                        if controls.packed(values) not in tried:
                            yield values
                        if task.defaults != values:
                            break

    def results(self) -> dict[str, Any]:
        return {"controls": self.task.defaults}
