"""Kinds of device, as coarsely as a vocabulary needs them. Nothing here is measured."""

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
