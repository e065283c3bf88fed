"""lmkiln turns raw text and a budget into a trained language model."""

import importlib
from typing import TYPE_CHECKING, Any

from lmkiln.util.errors import InputError, LmkilnError, Stopped

if TYPE_CHECKING:
    from lmkiln.api import (
        LoadedModel,
        backtranslate,
        batches,
        cache,
        demo,
        doctor,
        embed,
        evaluate,
        export,
        generate,
        load,
        mine,
        predict,
        prepare,
        records,
        report,
        resume,
        score,
        serve,
        status,
        sweep,
        train,
    )
    from lmkiln.data.batching.batch import NO_TARGET, Batch
    from lmkiln.tasks import ExampleTask, Task

__version__ = "0.1.0"
__all__ = [
    "NO_TARGET",
    "Batch",
    "ExampleTask",
    "InputError",
    "LmkilnError",
    "LoadedModel",
    "Stopped",
    "Task",
    "backtranslate",
    "batches",
    "cache",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "generate",
    "load",
    "mine",
    "predict",
    "prepare",
    "records",
    "report",
    "resume",
    "score",
    "serve",
    "status",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `--help` and a worker's start stay quick."""
    if name not in __all__:
        raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
    places = {
        "Task": "tasks",
        "ExampleTask": "tasks",
        "Batch": "data.batching.batch",
        "NO_TARGET": "data.batching.batch",
    }
    module = places.get(name, "api")
    return getattr(importlib.import_module(f"lmkiln.{module}"), name)


def __dir__() -> list[str]:
    return __all__
