"""The tokens that an encoder-decoder wants around a source and before a target, for each direction.

A tokenizer's folder keeps this in framing.json, so it travels with the model.
"""

import re
from pathlib import Path

from pydantic import BaseModel

from lmkiln.data.reading.languages import own_code
from lmkiln.data.tokenizers.controls import Calibration, Controls, calibrated, spelling
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.files import read_json

FRAMING_FILE = "framing.json"
Direction = tuple[str | None, str | None]  # The source's language and the target's, where they are known.

_TAG = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|>>\w+<<|<2[\w-]+>")
_T5_LANGUAGES = {"de": "German", "fr": "French", "ro": "Romanian"}


class Frame(BaseModel):
    source: str | None = None
    target: str | None = None
    before: list[int]
    after: list[int]
    prompt: list[int]  # What the decoder is given, before it predicts the target and the end token.
    controls: Controls = {}  # A simplifier's. Their tokens end `before`.
    calibration: Calibration = []

    @property
    def name(self) -> str:
        return "-".join(filter(None, dict.fromkeys([self.source, self.target])))

    def controlled(self, controls: Controls, tokenizer: TextTokenizer) -> "Frame":
        kept = self.before[: len(self.before) - len(self.controls)]
        values = {name: calibrated(x, self.calibration) if name == "length" else x for name, x in controls.items()}
        ids = [tokenizer.token_id(spelling(*each)) for each in values.items()]
        return self.model_copy(update={"before": kept + ids, "controls": controls})

    def around(self, ids: list[int], length: int) -> list[int]:
        return [*self.before, *ids[: max(1, length - len(self.before) - len(self.after))], *self.after]


Pair = tuple[Frame, list[int], list[int]]  # With the ids of a source and its target.


class Framing(BaseModel):
    family: str = "lmkiln"  # Or mbart, mbart50 (NLLB too), marian, t5 or plain, by where each has its tags.
    decoder_start: int | None = None
    frames: list[Frame] = []  # Those that the model was last trained on.

    @classmethod
    def of(cls, folder: Path) -> "Framing":
        file = folder / FRAMING_FILE
        return cls(**read_json(file)) if file.exists() else cls()


def tags_of(tokenizer: TextTokenizer) -> dict[str, int]:
    return {token: number for token, number in tokenizer.vocabulary().items() if _TAG.fullmatch(token)}


class Framer:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self.framing, self._tags = tokenizer, Framing.of(tokenizer.folder), tags_of(tokenizer)

    def missing_tags(self, directions: list[Direction], prefix: str | None) -> list[str]:
        """Those to add to the tokenizer before these directions can be framed."""
        wanted = [code for direction in directions for code in self._tagged(direction, directions, prefix) if code]
        pattern = ">>{}<<" if self.framing.family == "marian" else "<2{}>"
        return [pattern.format(code) for code in dict.fromkeys(wanted) if not own_code(code, self._tags)]

    def _tagged(self, direction: Direction, directions: list[Direction], prefix: str | None) -> Direction:
        """The languages of a direction that need a tag."""
        family, (source, target) = self.framing.family, direction
        if family in ("mbart", "mbart50"):
            return source or target or "en", target or source or "en"
        is_alone = len({each for _, each in directions}) == 1
        if family == "lmkiln":
            return None, target
        if family == "marian":
            return None, None if is_alone and not self._tags else target
        has_words = prefix or self._t5_prefix(direction)
        return None, None if is_alone and (has_words or source == target) else None if self._t5_prefix(
            direction
        ) else target

    def _t5_prefix(self, direction: Direction) -> str | None:
        is_known = self.framing.family == "t5" and direction[0] == "en" and direction[1] in _T5_LANGUAGES
        return f"translate English to {_T5_LANGUAGES[direction[1] or '']}:" if is_known else None

    def frame(self, direction: Direction, directions: list[Direction], prefix: str | None) -> Frame:
        tokenizer, family, template = self._tokenizer, self.framing.family, self._tokenizer.single
        for frame in self.framing.frames if prefix is None else ():
            if (frame.source, frame.target) == direction and len(directions) <= len(self.framing.frames):
                return frame
        source, target = ([self._tag(code)] if code else [] for code in self._tagged(direction, directions, prefix))
        text = self._t5_prefix(direction) if prefix is None else prefix.rstrip()
        words, end = tokenizer.ids([text])[0] if text else [], [tokenizer.end_id]
        start = end if self.framing.decoder_start is None else [self.framing.decoder_start]
        before, after, prompt = {
            "lmkiln": (words, end, target or end),
            "mbart": (words, end + source, target),
            "mbart50": (source + words, end, start + target),
        }.get(family, (template.opening + target + words, template.closing or end, start + template.opening))
        return Frame(source=direction[0], target=direction[1], before=before, after=after, prompt=prompt)

    def _tag(self, language: str) -> int:
        if code := own_code(language, self._tags):
            return self._tags[code]
        raise _unknown(f"the language {language}", sorted(self._tags), language)

    def requested(self, source: str | None, target: str | None, prefix: str | None) -> Frame:
        """For using a finished model: one of the directions that it was trained on, or one of a published model's."""
        if not (frames := self.framing.frames):
            return self._published(source, target, prefix)
        found = [frame for frame in frames if target in (None, frame.target) and source in (None, frame.source)]
        # A model that is told only the target's language reads any source.
        if not found and self.framing.family == "lmkiln" and source in {frame.source for frame in frames}:
            found = [frame for frame in frames if target and frame.target == target]
        names = [frame.name for frame in frames if frame.name]
        if not found and names:
            raise _unknown(f"the direction {source or 'any'}-{target or 'any'}", names, target or "")
        if not found:
            raise InputError("This model was trained with no languages. Leave out the language options.")
        if any(frame.model_dump(exclude={"source"}) != found[0].model_dump(exclude={"source"}) for frame in found):
            raise InputError(f"This model has several directions: {', '.join(names)}. Choose with --target-language.")
        direction = found[0].source, found[0].target
        frame = found[0] if prefix is None else self.frame(direction, [(f.source, f.target) for f in frames], prefix)
        return frame.controlled(found[0].controls, self._tokenizer)

    def _published(self, source: str | None, target: str | None, prefix: str | None) -> Frame:
        family = self.framing.family
        if family in ("mbart", "mbart50") and not (source and target):
            raise InputError("This model needs both --source-language and --target-language.")
        if family == "marian" and self._tags and not target:
            raise InputError(f"This model needs a --target-language: {', '.join(sorted(self._tags))}.")
        direction = source or ("en" if family == "t5" and target else None), target
        if family == "t5" and target and not (prefix or self._t5_prefix(direction)):
            raise _unknown(f"the direction {direction[0]}-{target}", [f"en-{code}" for code in _T5_LANGUAGES], target)
        return self.frame(direction, [direction], prefix)


def _unknown(what: str, known: list[str], typed: str) -> InputError:
    listed = f"It has: {', '.join(known)}." if known else "It has no language tags: leave out the language options."
    return InputError(f"This model doesn't know {what}.{did_you_mean(typed, known)} {listed}")
