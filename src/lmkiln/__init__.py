"""lmkiln turns raw text and a budget into a trained language model."""

import importlib
from typing import TYPE_CHECKING, Any

from lmkiln.errors import InputError, LmkilnError, Stopped

if TYPE_CHECKING:
    from lmkiln.api import (
        batches,
        cache,
        demo,
        doctor,
        evaluate,
        export,
        generate,
        mine,
        predict,
        prepare,
        records,
        report,
        resume,
        score,
        status,
        train,
    )
    from lmkiln.data.rows import NO_TARGET, Batch
    from lmkiln.tasks import Task

__version__ = "0.1.0"
__all__ = [
    "NO_TARGET",
    "Batch",
    "InputError",
    "LmkilnError",
    "Stopped",
    "Task",
    "batches",
    "cache",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "mine",
    "predict",
    "prepare",
    "records",
    "report",
    "resume",
    "score",
    "status",
    "train",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `--help` and a worker's start stay quick."""
    if name not in __all__:
        raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
    module = {"Task": "tasks", "Batch": "data.rows", "NO_TARGET": "data.rows"}.get(name, "api")
    return getattr(importlib.import_module(f"lmkiln.{module}"), name)


def __dir__() -> list[str]:
    return __all__
