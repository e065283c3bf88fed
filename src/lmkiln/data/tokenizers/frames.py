"""The tokens that an encoder-decoder wants around a source and before a target, for each direction.

A tokenizer's folder keeps this in framing.json, so it travels with the model.
"""

import re
from pathlib import Path

from pydantic import BaseModel

from lmkiln.config.languages import base_language, own_code, spelt_as
from lmkiln.data.tokenizers.controls import Calibration, Controls, calibrated, spelling
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.files import read_json

FRAMING_FILE = "framing.json"
SPARE_TOKENS = 10
Direction = tuple[str | None, str | None]  # The source's language and the target's, where they are known.

_TAG = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|>>\w+<<|<2[\w-]+>")
_T5_LANGUAGES = {"de": "German", "fr": "French", "ro": "Romanian"}


class Frame(BaseModel):
    """Holds the tokens that go before and after a source, and before its target, in one direction."""

    source: str | None = None
    target: str | None = None
    before: list[int]
    after: list[int]
    prompt: list[int]  # What the decoder is given, before it predicts the target and the end token.
    controls: Controls = {}  # A simplifier's. Their tokens end `before`.
    calibration: Calibration = []
    beams: int | None = None  # The default width of the search, if the controls were tuned for one.
    spare_tokens: int = SPARE_TOKENS  # By default an output ends at three times its source's tokens, and so many more.

    @property
    def name(self) -> str:
        """The direction as it is shown, such as en-de."""
        return "-".join(filter(None, dict.fromkeys([self.source, self.target])))

    def controlled(self, controls: Controls, tokenizer: TextTokenizer) -> "Frame":
        """Returns the frame with these controls' tokens in place of any that it had."""
        kept = self.before[: len(self.before) - len(self.controls)]
        values = {name: calibrated(x, self.calibration) if name == "length" else x for name, x in controls.items()}
        ids = [tokenizer.token_id(spelling(*each)) for each in values.items()]
        return self.model_copy(update={"before": kept + ids, "controls": controls})

    def around(self, ids: list[int], length: int) -> list[int]:
        """Returns a source's ids inside the frame, cut to fit `length`."""
        return [*self.before, *ids[: max(1, length - len(self.before) - len(self.after))], *self.after]


Pair = tuple[Frame, list[int], list[int]]  # With the ids of a source and its target.


class Framing(BaseModel):
    """Holds what framing.json says."""

    family: str = "lmkiln"  # Or mbart, mbart50 (NLLB too), marian, t5 or plain, by where each has its tags.
    decoder_start: int | None = None
    frames: list[Frame] = []  # Those that the model was last trained on.

    @classmethod
    def of(cls, folder: Path) -> "Framing":
        """Reads a tokenizer folder's framing, or returns the default if it has none."""
        file = folder / FRAMING_FILE
        return cls(**read_json(file)) if file.exists() else cls()


def tags_of(tokenizer: TextTokenizer) -> dict[str, int]:
    """Returns the tokenizer's language tags, with their ids."""
    return {token: number for token, number in tokenizer.vocabulary().items() if _TAG.fullmatch(token)}


class Framer:
    """Makes the frames of a tokenizer's directions, as its family of models expects them."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.tokenizer = tokenizer
        self.framing = Framing.of(tokenizer.folder)
        self._tags = tags_of(tokenizer)

    def missing_tags(self, directions: list[Direction], prefix: str | None) -> list[str]:
        """Returns the tags to add to the tokenizer before these directions can be framed."""
        wanted = [code for direction in directions for code in self._tagged(direction, directions, prefix) if code]
        pattern = ">>{}<<" if self.framing.family == "marian" else "<2{}>"
        return [pattern.format(code) for code in dict.fromkeys(wanted) if not own_code(code, self._tags)]

    def _tagged(self, direction: Direction, directions: list[Direction], prefix: str | None) -> Direction:
        """Returns the languages of a direction that need a tag, with None for a side that needs none."""
        family = self.framing.family
        source, target = direction
        if family in ("mbart", "mbart50"):
            return source or target or "en", target or source or "en"
        is_alone = len({each for _, each in directions}) == 1
        if family == "lmkiln":
            return None, target
        if family == "marian":
            needs_tag = bool(self._tags) or not is_alone
        elif self._t5_prefix(direction):
            needs_tag = False
        else:
            needs_tag = not (is_alone and (prefix or source == target))
        return None, target if needs_tag else None

    def _t5_prefix(self, direction: Direction) -> str | None:
        """Returns the words that T5 was trained to translate this direction with, if it was."""
        source, target = (base_language(code or "") for code in direction)
        is_known = self.framing.family == "t5" and source == "en" and target in _T5_LANGUAGES
        return f"translate English to {_T5_LANGUAGES[target]}:" if is_known else None

    def frame(self, direction: Direction, directions: list[Direction], prefix: str | None) -> Frame:
        """Returns the frame of one of a run's directions. Without a new prefix, one that was trained with is kept."""
        tokenizer = self.tokenizer
        family = self.framing.family
        template = self.tokenizer.single
        if prefix is None and len(directions) <= len(self.framing.frames):
            for frame in self.framing.frames:
                if (frame.source, frame.target) == direction:
                    return frame
        source_code, target_code = self._tagged(direction, directions, prefix)
        source = [self._tag(source_code)] if source_code else []
        target = [self._tag(target_code)] if target_code else []
        text = self._t5_prefix(direction) if prefix is None else prefix.rstrip()
        words = tokenizer.ids([text])[0] if text else []
        end = [tokenizer.end_id]
        start = end if self.framing.decoder_start is None else [self.framing.decoder_start]
        if family == "lmkiln":
            before = words
            after = end
            prompt = target or end
        elif family == "mbart":
            before = words
            after = end + source
            prompt = target
        elif family == "mbart50":
            before = source + words
            after = end
            prompt = start + target
        else:
            before = template.opening + target + words
            after = template.closing or end
            prompt = start + template.opening
        return Frame(source=direction[0], target=direction[1], before=before, after=after, prompt=prompt)

    def _tag(self, language: str) -> int:
        if code := own_code(language, self._tags):
            return self._tags[code]
        raise _unknown(f"the language {language}", sorted(self._tags), language)

    def requested(self, source: str | None, target: str | None, prefix: str | None) -> Frame:
        """Returns a finished model's frame: for a direction that it was trained on, or a published model's."""
        if not (frames := self.framing.frames):
            return self._published(source, target, prefix)
        source = source and spelt_as(source, (frame.source for frame in frames))
        target = target and spelt_as(target, (frame.target for frame in frames))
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
        measured = {name: getattr(found[0], name) for name in ("spare_tokens", "calibration", "beams")}
        frame = frame.model_copy(update=measured)
        return frame.controlled(found[0].controls, self.tokenizer)

    def _published(self, source: str | None, target: str | None, prefix: str | None) -> Frame:
        """Returns the frame for a model that lmkiln has not trained, which needs the languages that its family does."""
        family = self.framing.family
        if family in ("mbart", "mbart50") and not (source and target):
            raise InputError("This model needs both --source-language and --target-language.")
        if family == "marian" and self._tags and not target:
            raise InputError(f"This model needs a --target-language: {', '.join(sorted(self._tags))}.")
        if family == "t5" and target and not source:
            source = "en"
        direction = source, target
        if family == "t5" and target and not (prefix or self._t5_prefix(direction)):
            raise _unknown(f"the direction {direction[0]}-{target}", [f"en-{code}" for code in _T5_LANGUAGES], target)
        return self.frame(direction, [direction], prefix)


def _unknown(what: str, known: list[str], typed: str) -> InputError:
    """Returns the error for a language or direction that the model doesn't have."""
    listed = f"It has: {', '.join(known)}." if known else "It has no language tags: leave out the language options."
    return InputError(f"This model doesn't know {what}.{did_you_mean(typed, known)} {listed}")
