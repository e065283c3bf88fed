"""lmkiln turns raw text and a budget into a trained language model."""

from typing import TYPE_CHECKING, Any

from lmkiln.errors import InputError, LmkilnError, Stopped

if TYPE_CHECKING:
    from lmkiln.api import (
        batches,
        cache,
        demo,
        doctor,
        evaluate,
        generate,
        mine,
        predict,
        prepare,
        records,
        resume,
        score,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "LmkilnError",
    "Stopped",
    "batches",
    "cache",
    "demo",
    "doctor",
    "evaluate",
    "generate",
    "mine",
    "predict",
    "prepare",
    "records",
    "resume",
    "score",
    "train",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `--help` and a worker's start stay quick."""
    if name not in __all__:
        raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
    from lmkiln import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
