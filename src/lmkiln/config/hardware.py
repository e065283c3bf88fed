"""Kinds of device, as coarsely as a vocabulary needs them, and cards to plan for. Nothing here is measured."""

import math
import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["cpu", "mps", "tpu", "small", "large"]

_NOUNS: dict[Kind, str] = {"cpu": "CPU", "mps": "Apple GPU", "tpu": "TPU", "small": "small GPU", "large": "large GPU"}
# Round guesses of what one device sustains in training. A vocabulary doubles only with 27 times the arithmetic.
_FLOPS: dict[Kind, float] = {"cpu": 0, "mps": 1e12, "tpu": 2e14, "small": 1.5e13, "large": 2e14}
_BUSY_BATCH: dict[Kind, int] = {"cpu": 0, "mps": 8192, "tpu": 65536, "small": 65536, "large": 65536}
_CPU_TOKENS_A_SECOND = 30_000
_TIME_IN_PASSES = 0.8  # The share of a time budget that goes to forward and backward passes.
_TOKENS_A_WEIGHT = 10
# A card's number must end where the pattern does: an RTX A1000 is no A100.
_LARGE_CARD = re.compile(r"(?<![a-z])(g?[bh][1-9]00|h20|a[18]00|l40|mi[2-9]\d\d|pro.?6000)(?!\d)", re.IGNORECASE)
_SMALL_CARD = re.compile(
    r"(?<![a-z])((t4|l4|[vp]100|p40|k80|a10|a30|a40|a\d{4})(?!\d)|[rg]tx|titan|quadro|radeon)", re.IGNORECASE
)


# For each card: its memory in GB as it is sold, its half precision, and its maker's TFLOP/s in that without sparsity.
_CARDS: dict[str, tuple[int, Literal["bf16", "fp16"], float]] = {
    "t4": (16, "fp16", 65),
    "v100": (16, "fp16", 125),
    "l4": (24, "bf16", 121),
    "a10": (24, "bf16", 125),
    "rtx3090": (24, "bf16", 71),
    "rtx4090": (24, "bf16", 165),
    "a100": (40, "bf16", 312),
    "l40s": (48, "bf16", 362),
    "h100": (80, "bf16", 989),
    "h200": (141, "bf16", 989),
}
_UNNAMED_CARD = "l4"  # What a card is taken to be when only its memory is given.


@dataclass(frozen=True)
class Cards:
    """GPUs that are not here, to plan for."""

    name: str
    count: int
    gigabytes: int
    precision: Literal["bf16", "fp16"]
    flops: float

    @property
    def hardware(self) -> "Hardware":
        return Hardware("large" if self.flops > _FLOPS["large"] else "small", self.count)


def parse_cards(text: str) -> Cards:
    """Parses a card's name, its memory or both, perhaps after a count: T4, 24GB or 8xA100-80GB."""
    squeezed = re.sub(r"[\s_-]", "", text.lower())
    found = re.fullmatch(rf"(?:([1-9]\d{{0,3}})x)?({'|'.join(_CARDS)})?(?:([1-9]\d{{0,3}})gb)?", squeezed)
    if not found or not (found[2] or found[3]):
        raise ValueError(
            f"{text!r} is not a card that lmkiln knows. Give its memory, such as 24GB, or one of "
            f"{', '.join(_CARDS).upper()}. For several, or another size: 8xA100-80GB."
        )
    usual_size, precision, teraflops = _CARDS[found[2] or _UNNAMED_CARD]
    size = int(found[3] or usual_size)
    name = f"{size} GB {found[2].upper() if found[2] else 'card'}"
    return Cards(name, int(found[1] or 1), size, precision, teraflops * 1e12)


@dataclass(frozen=True)
class Hardware:
    kind: Kind
    count: int = 1

    @property
    def busy_batch(self) -> int:
        """The tokens in a step that leaves no device idle."""
        return self.count * _BUSY_BATCH[self.kind]

    def tokens_in(self, seconds: float) -> float:
        """Estimates how many tokens it trains on in this time.

        A faster device gets a larger model too, and each weight costs 6 FLOPs a token: hence the root.
        """
        flops = self.count * _FLOPS[self.kind] * _TIME_IN_PASSES * seconds
        return max(_CPU_TOKENS_A_SECOND * seconds, math.sqrt(_TOKENS_A_WEIGHT * flops / 6))

    def describe(self) -> str:
        plural = "s" if self.count > 1 else ""
        return f"{self.count} {_NOUNS[self.kind]}{plural}"


def kind_of_card(text: str) -> Kind | None:
    """Returns the kind of card that the text names, such as `NVIDIA H100 80GB HBM3` or the Slurm partition `gpu-t4`."""
    if _LARGE_CARD.search(text):
        return "large"
    return "small" if _SMALL_CARD.search(text) else None


def parse_hardware(text: str) -> Hardware:
    """Parses a name such as T4, 8xH100 or tpu."""
    count = 1
    name = text.strip().lower()
    if counted := re.fullmatch(r"([1-9]\d{0,5}) ?x ?(.+)", name):
        count = int(counted[1])
        name = counted[2]
    kind = next((kind for kind in _NOUNS if kind == name), None) or kind_of_card(name)
    if not kind:
        raise ValueError(
            f"{text!r} is not a device that lmkiln knows. Give a card such as T4 or 8xH100, "
            "or a kind: cpu, mps, tpu, small (a GPU below an A100) or large."
        )
    return Hardware(kind, count)
