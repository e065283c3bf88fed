"""The simplify task: its controls, and the tokens that they put before each source."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from lmkiln.config.languages import base_language
from lmkiln.config.plan import Plan
from lmkiln.data.batching.length_groups import GroupedExamples
from lmkiln.data.preparing.example_store import Examples
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.ragged import Ragged, joined
from lmkiln.data.preparing.records import Records
from lmkiln.data.tokenizers import controls
from lmkiln.data.tokenizers.controls import Calibration, Controls
from lmkiln.data.tokenizers.frames import Frame, Framing
from lmkiln.tasks.seq2seq.batches import Seq2SeqBatches
from lmkiln.tasks.seq2seq.reader import Part, PartFinder, in_one_spelling
from lmkiln.tasks.seq2seq.rows import FrameParts
from lmkiln.tasks.seq2seq.task import Seq2Seq
from lmkiln.tasks.simplify import measures
from lmkiln.tasks.simplify.near_copies import WithoutNearCopies
from lmkiln.tasks.simplify.options import SimplifyOptions
from lmkiln.tasks.simplify.reader import ControlledRecords
from lmkiln.util.errors import InputError

_SAMPLED_PAIRS = 5000


class Simplify(Seq2Seq):
    """A pair's label holds the values of its controls, packed into one number."""

    options: SimplifyOptions
    calibration: Calibration

    def control_values(self, examples: Examples) -> dict[str, np.ndarray]:
        """Returns each control's values in an evenly spaced sample of the examples."""
        labels = examples.entries(np.unique(np.arange(_SAMPLED_PAIRS) * len(examples) // _SAMPLED_PAIRS))["label"]
        rows = [controls.unpacked(label, self.controls) for label in labels.tolist()]
        return {name: np.array([row[name] for row in rows]) for name in self.controls}

    @cached_property
    def defaults(self) -> Controls:
        """The controls of the finished model. Until they are searched for, they are the validation pairs' means."""
        means = {name: float(values.mean()) for name, values in self.control_values(self.data.valid).items()}
        chosen = means | self.options.control.values()
        return {name: controls.value_of(controls.level_of(value)) for name, value in chosen.items()}

    def frame(self, group: int) -> Frame:
        """The controls are tuned greedily. Beam search would keep closer to the source than they ask."""
        calibrated = self.frames[group].model_copy(update={"calibration": self.calibration, "beams": 1})
        return calibrated.controlled(self.defaults, self.tokenizer)

    @cached_property
    def control_ids(self) -> dict[str, np.ndarray]:
        """Each control's tokens, by level."""
        return {name: np.array(list(map(self.token_id, controls.spellings([name])))) for name in self.controls}

    def frames_of(self, entries: np.ndarray) -> FrameParts:
        before, after, prompt = super().frames_of(entries)
        packed = entries["label"].astype(np.int64)
        parts = [before.head(before.lengths - len(self.frames[0].controls))]
        for name, ids in self.control_ids.items():
            levels = packed // controls.LEVELS ** controls.NAMES.index(name) % controls.LEVELS
            parts.append(Ragged(ids, levels, np.ones_like(levels)))
        controlled, lengths = joined(parts, 0)
        return Ragged(controlled.ravel(), np.arange(len(entries)) * controlled.shape[1], lengths), after, prompt


class SimplifyBatches(Seq2SeqBatches):
    """Chooses the controls that can be measured for the data's one language, and labels each pair with them."""

    task: Simplify

    def prepare(self, preparation: Preparation) -> None:
        self._earlier = Framing.of(preparation.run / "tokenizer").frames[0].controls if preparation.known else None
        super().prepare(preparation)
        # A base model's calibration doesn't hold for the model that is trained from it.
        self.task.calibration = []
        self.task.frames = [frame.model_copy(update={"calibration": []}) for frame in self.task.frames]

    def parts(self, training: PartFinder, validation: PartFinder) -> tuple[list[Part], list[Part]]:
        parts, valid = super().parts(training, validation)
        languages = sorted({code for part in in_one_spelling(parts + valid) for code in part.direction if code})
        if len(languages) > 1:
            raise InputError(
                f"A simplifier has one language, and this data has {', '.join(languages)}. See --language."
            )
        if not languages:
            self.reporter.notice("The text is taken to be English. --language says otherwise.")
        language = next(iter(languages), "en")
        self._language = base_language(language)
        self._choose_controls()
        parts, valid = ([replace(part, direction=(language, language)) for part in each] for each in (parts, valid))
        return parts, valid

    def _choose_controls(self) -> None:
        """A run keeps the controls that it began with, whatever has been installed since."""
        given = self.task.options.control
        language = self._language
        parser = None if given.parser == "none" else given.parser or measures.installed_parser(language)
        if self._earlier and "depth" in self._earlier and not parser:
            raise InputError(f"This run began with a spaCy pipeline for {language}. Install it again to go on.")
        possible = {"word_rank": measures.has_word_ranks(language), "depth": bool(parser)}
        names = tuple(self._earlier or (name for name in controls.NAMES if possible.get(name, True)))
        if not possible["word_rank"]:
            self.reporter.notice(f"wordfreq can't rank words of {language} here, so there is no word rank control.")
        if "depth" not in names and given.parser != "none":
            self.reporter.notice(
                f"There is no parser for {language}, so this trains without the depth control. "
                "To add it, install a spaCy pipeline, or name one with --control.parser."
            )
        if missing := given.values().keys() - set(names):
            raise InputError(f"This run has no {min(missing)} control. Leave out its value.")
        self.task.controls = names
        self._parser = parser if "depth" in names else None

    def as_written(self, records: Records, valid: Records | None) -> tuple[Records, Records | None]:
        records, valid = super().as_written(records, valid)
        least_change = self.task.options.data.least_change
        return WithoutNearCopies(records, least_change) if least_change else records, valid

    def labelled(self, records: Records) -> Records:
        return ControlledRecords(records, self.task.controls, self._language, self._parser, self.reporter)

    def default_metric(self) -> str:
        return "sari"

    def ordered(self, plan: Plan) -> GroupedExamples:
        """Sorts by the longer side alone. Both would put the copies in some batches and the rewrites in others."""
        return self.data.grouped(plan, lambda entries: self.task.sizes(entries).max(1, keepdims=True).repeat(2, 1))
