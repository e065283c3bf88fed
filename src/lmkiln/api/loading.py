"""Loads a model once, for a program that calls it many times."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lmkiln.api.arguments import Location, held
from lmkiln.api.display import display
from lmkiln.api.embedding import embed
from lmkiln.api.generation import generate
from lmkiln.api.prediction import predict
from lmkiln.config.commands import LoadOptions, ServeOptions
from lmkiln.config.loader import build
from lmkiln.inference.held_model import HeldModel
from lmkiln.supervisor.failures import explaining
from lmkiln.util.errors import require_extra
from lmkiln.util.events import Reporter


class LoadedModel:
    """Has the functions of the same names as methods, with the same options and results. Threads take turns."""

    def __init__(self, model: HeldModel, device: str) -> None:
        self._model = model
        self._device = device
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"lmkiln.load({self._model.place!r})"

    def predict(self, texts: Any = None, **options: Any) -> list[Any]:
        with self._in_use(options):
            return predict(self._model, texts, **options)

    def generate(self, prompt: Any = None, **options: Any) -> Any:
        with self._in_use(options):
            return generate(self._model, prompt, **options)

    def embed(self, texts: Any = None, **options: Any) -> np.ndarray | None:
        with self._in_use(options):
            return embed(self._model, texts, **options)

    @contextmanager
    def _in_use(self, options: dict[str, Any]) -> Iterator[None]:
        options.setdefault("device", self._device)
        with self._lock, explaining():
            yield


def load(model: Location, **options: Any) -> LoadedModel:
    """Returns the model, loaded on its `device`, with the methods `predict`, `generate` and `embed`."""
    settings = build(LoadOptions, options)
    found = held(model, settings.code)
    from lmkiln.inference.finders import predictor_for

    with display(live=False) as sink:
        found.commands(predictor_for, Reporter(sink)).open(settings.device)
    return LoadedModel(found, settings.device)


def serve(model: Location, **options: Any) -> None:
    """Answers HTTP requests with the model, until it is interrupted."""
    settings = build(ServeOptions, options)
    for module in ("fastapi", "uvicorn"):
        require_extra(module, "serve", "lmkiln serve")
    found = held(model, settings.code)
    from lmkiln.serving import server

    with display(live=False) as sink:
        server.serve(found, settings.name or server.name_of(model), settings, Reporter(sink))
