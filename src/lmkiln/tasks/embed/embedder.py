"""A finished model that turns any number of texts into vectors."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lmkiln.config.plan import Setup
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.hub.snapshots import local_folder
from lmkiln.models.builder import diverged_error
from lmkiln.models.configs import context_of
from lmkiln.tasks.embed.encoder import TextEncoder
from lmkiln.tasks.embed.modules import Modules
from lmkiln.tasks.embed.rows import TextReader
from lmkiln.tasks.kinds import EMBEDDER
from lmkiln.tasks.trained_model import load
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_TEXTS_AT_ONCE = 1024  # They are sorted by length.
_CPU_BATCH_TOKENS = 2048  # These two are estimates of what keeps a device busy.
_BATCH_TOKENS = 16384


class Embedder:
    """Gives the vectors that sentence-transformers gives. `length` overrides how many tokens of a text are read."""

    def __init__(self, place: str, device: str, reporter: Reporter, length: int | None = None) -> None:
        self._place = place
        self.reporter = reporter
        self.modules = Modules.read(Path(local_folder(place, reporter, weights=False)))
        model, self._tokenizer = load(place, EMBEDDER, device, reporter)
        context = context_of(model.config)
        if length and length > context:
            raise InputError(f"--data.length {length} is longer than the model's context of {context}. Lower it.")
        self.length = length or min(context, self.modules.length or context)
        self._encoder = TextEncoder(model, self.modules, Setup(device=model.device.type))
        self._batch_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _BATCH_TOKENS
        self._width = self._encoder.vectors([[self._tokenizer.end_id]], 0, 0).shape[1]
        self._cut = 0

    @property
    def reader(self) -> TextReader:
        return TextReader(self._tokenizer, self.modules, self.length)

    def stream(self, texts: Iterable[str], prompt: str) -> Iterator[np.ndarray]:
        """Yields the texts' vectors in order, some rows at a time. The first array is empty, and shows their width."""
        yield np.zeros((0, self._width), np.float32)
        for portion in portions(texts, _TEXTS_AT_ONCE, len):
            yield self._vectors(portion, prompt)

    def vectors(self, texts: Iterable[str], prompt: str) -> np.ndarray:
        return np.concatenate(list(self.stream(texts, prompt)))

    def report_cuts(self) -> None:
        if self._cut:
            self.reporter.notice(f"Texts longer than {self.length} tokens: {self._cut:,}. Their ends were not read.")
        self._cut = 0

    def _vectors(self, texts: Sequence[str], prompt: str) -> np.ndarray:
        reader = self.reader
        read = reader.read(texts, prompt)
        self._cut += sum(text.is_cut for text in read)
        vectors = np.zeros((len(texts), self._width), np.float32)  # A text with no tokens at all keeps these.
        order = sorted((row for row, text in enumerate(read) if text.ids), key=lambda row: -len(read[row].ids))
        while order:
            count = max(1, self._batch_tokens // len(read[order[0]].ids))
            rows, order = order[:count], order[count:]
            ids = [read[row].ids for row in rows]
            vectors[rows] = self._encoder.vectors(ids, reader.unpooled(prompt), self._tokenizer.pad_id)
            self.reporter.progress()
        if not np.isfinite(vectors).all():
            raise diverged_error(self._place, "gives NaN or infinite outputs")
        return vectors
