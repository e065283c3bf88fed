"""A model's set of tags, and the entities that a sequence of tags marks in any of the usual schemes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

OUTSIDE = "O"
_UNTYPED = "ENTITY"  # The type of bare B and I tags.
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BIES])", re.DOTALL)
_SAME_PREFIX = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES are BIOES with other letters.


class Entity(NamedTuple):
    type: str
    start: int  # Its first word.
    stop: int  # The word after its last.


def has_prefix(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag))


@lru_cache(maxsize=4 * MAX_CLASSES)
def _parts(tag: str) -> tuple[str, str]:
    """Returns a tag's prefix, which is one of BIOES, and its type. A bare type, such as PER, is inside an entity."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := _PREFIXED.fullmatch(tag):
        prefix = found[1] or found[3]
        return _SAME_PREFIX.get(prefix, prefix), found[2] or _UNTYPED
    return "I", tag


def entities_of(tags: Sequence[str]) -> Iterator[Entity]:
    """Yields the entities that the tags mark, by the rules of CoNLL's scorer, which are seqeval's default.

    Those need not know the scheme: an I with no entity of its type to continue begins one, as IOB1 has it.
    """
    start = 0
    last_prefix = OUTSIDE
    last_type = ""
    for number, (prefix, kind) in enumerate(map(_parts, [*tags, OUTSIDE])):
        continues = prefix in "IE" and last_prefix in "BI" and kind == last_type
        if not continues:
            if last_prefix != OUTSIDE:
                yield Entity(last_type, start, number)
            start = number
        last_prefix = prefix
        last_type = kind


def in_bio(entities: Sequence[Entity], words: int) -> list[str]:
    """Returns a tag for each word, in the BIO scheme."""
    tags = [OUTSIDE] * words
    for kind, start, stop in entities:
        tags[start:stop] = [f"B-{kind}", *[f"I-{kind}"] * (stop - start - 1)]
    return tags


@dataclass(frozen=True)
class Tags:
    """Holds the names of a model's outputs. They mark entities, or else each is a word's class, such as NOUN."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, counts: Mapping[str, int], places: Mapping[str, str]) -> "Tags":
        """Returns the tags for training data, given how often it has each and where first. Entities get BIO."""
        inside = {tag: count for tag, count in counts.items() if tag != OUTSIDE}
        if len(counts) < 2:
            tag = next(iter(counts))
            raise InputError(f"Every word has the tag {tag!r}, as at {places[tag]}. --data.label chooses other tags.")
        bare = [tag for tag in inside if not has_prefix(tag)]
        mostly_prefixed = 2 * sum(inside[tag] for tag in bare) < sum(inside.values())
        if mostly_prefixed and bare:
            raise InputError(
                f"{places[bare[0]]}: the tag {bare[0]!r} is neither O nor has a prefix such as B- or I-, as the "
                "others do. Correct it."
            )
        # Some sets of word classes have an O too, but not for most words.
        if not mostly_prefixed and counts.get(OUTSIDE, 0) <= sum(inside.values()):
            return cls(tuple(sorted(counts)))
        kinds = sorted({_parts(tag)[1] for tag in inside})
        return cls((OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")))

    @cached_property
    def mark_entities(self) -> bool:
        return all(name == OUTSIDE or has_prefix(name) for name in self.names)

    @cached_property
    def _numbers(self) -> dict[tuple[str, str] | str, int]:
        return {_parts(name) if self.mark_entities else name: number for number, name in enumerate(self.names)}

    def knows(self, tag: str) -> bool:
        """Tells whether the model can give this tag, or an entity of its type."""
        return self._number(tag, "BIES") != NO_TARGET

    def targets(self, tags: Sequence[str]) -> tuple[list[int], list[int]]:
        """Returns the output that each word's first token should give, and the one for its other tokens.

        A published model may have another scheme than BIO. A tag that the model lacks gives NO_TARGET.
        """
        if not self.mark_entities:
            numbers = [self._number(tag, "") for tag in tags]
            return numbers, numbers
        firsts = [self._number(OUTSIDE, "")] * len(tags)
        others = list(firsts)
        for _, start, stop in entities_of(tags):
            for word in range(start, stop):
                prefixes = "BI" if word == start else "I"
                if word == stop - 1:
                    prefixes = ("S" if word == start else "E") + prefixes
                firsts[word] = self._number(tags[word], prefixes)
                others[word] = self._number(tags[word], "I")
        return firsts, others

    def _number(self, tag: str, prefixes: str) -> int:
        """Returns the output for a tag. For an entity's, it is the first of these prefixes that the model has."""
        if not self.mark_entities:
            return self._numbers.get(tag, NO_TARGET)
        kind = _parts(tag)[1]
        keys = [(prefix, kind) for prefix in (prefixes if kind else OUTSIDE)]
        return next((self._numbers[key] for key in keys if key in self._numbers), NO_TARGET)


def tags_of(config: "Config") -> Tags:
    """Returns a trained model's tags."""
    return Tags(tuple(config.id2label[number] for number in range(config.num_labels)))
