"""Amounts that carry a unit: budgets, intervals and counts such as 124M."""

import re
from dataclasses import dataclass
from typing import Literal

from lmkiln.config.limits import MAX_NUMBER
from lmkiln.util.errors import did_you_mean

Unit = Literal["seconds", "steps", "tokens", "epochs"]

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_COUNTED: dict[str, Unit] = {"step": "steps", "token": "tokens", "epoch": "epochs"}
_NUMBER = r"(\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?|\.\d+)"
_EXAMPLES = "90s, 10min, 24h, 2000steps, 500M-tokens or 3epochs"


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @property
    def is_time(self) -> bool:
        return self.unit == "seconds"


def parse_duration(text: str) -> Duration:
    """Parses a budget or an interval, such as 10min or 500M-tokens. Raises ValueError with advice."""
    match = re.fullmatch(_NUMBER + r"[ -]?(.*)", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a positive amount with a unit. Write it like {_EXAMPLES}.")
    number = float(match[1].replace("_", ""))
    suffix = match[2]
    if suffix in ("", "K", "k", "M", "B", "T"):
        raise ValueError(f"{text!r} has no unit. Write it like {_EXAMPLES}.")
    if counted := re.fullmatch(r"([kmbt]?)[ -]?(step|token|epoch)s?", suffix.lower()):
        duration = Duration(number * _MULTIPLIERS[counted[1]], _COUNTED[counted[2]])
    elif suffix.lower() in _SECONDS:
        duration = Duration(number * _SECONDS[suffix.lower()], "seconds")
    else:
        hint = did_you_mean(text, [match[1] + unit for unit in ("s", "min", "h", *_COUNTED.values())])
        raise ValueError(f"{text!r} has an unknown unit.{hint} Write it like {_EXAMPLES}.")
    if duration.amount <= 0:
        raise ValueError(f"{text!r} must be more than zero.")
    _refuse_if_huge(text, duration.amount)
    if duration.unit in ("steps", "tokens"):
        if abs(duration.amount - round(duration.amount)) > 1e-3:
            raise ValueError(f"{text!r} must be a whole number of {duration.unit}.")
        return Duration(round(duration.amount), duration.unit)
    return duration


def parse_count(text: str) -> int:
    """Parses a whole number, with an optional k, M, B or T."""
    match = re.fullmatch(_NUMBER + r"\s?([kmbt]?)", text.strip().lower())
    not_whole = ValueError(f"{text!r} is not a positive whole number. Write it like 2048, 32k or 124M.")
    if not match:
        raise not_whole
    count = float(match[1].replace("_", "")) * _MULTIPLIERS[match[2]]
    _refuse_if_huge(text, count)
    if abs(count - round(count)) > 1e-3:
        raise not_whole
    return round(count)


def _refuse_if_huge(text: str, amount: float) -> None:
    if amount > MAX_NUMBER:
        raise ValueError(f"{text!r} is over the limit of {MAX_NUMBER:,}.")


def format_count(count: float) -> str:
    """Returns a count to three figures, such as 124M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def format_bytes(count: float) -> str:
    for suffix, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {suffix}"
    return f"{count:.0f} bytes"


def format_seconds(seconds: float) -> str:
    """Returns a time as a clock shows it, such as 1:05 or 2:00:00."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
