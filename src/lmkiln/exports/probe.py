"""Some sequences, and how likely the source model finds each of their tokens."""

from dataclasses import dataclass

import numpy as np
import torch

from lmkiln.data.tokenizers.frames import Frame, Framing
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.kind import ModelKind

_TEXT = (
    "It was late when the two old friends came down to the river, and the last boat had gone. Naïve café, 東京 2024!"
)
_LONGEST = 96


@dataclass(frozen=True)
class Probe:
    """An encoder-decoder reads each row as its source, and writes it as its target."""

    rows: list[list[int]]
    frame: Frame | None
    end_id: int
    expected: np.ndarray

    @classmethod
    def of(cls, model: Model, tokenizer: TextTokenizer, model_kind: ModelKind) -> "Probe":
        length = max(2, min(_LONGEST, context_of(model.config) - 24))
        ordinary = np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
        rows = [tokenizer.ids([_TEXT])[0][:length], np.random.default_rng(0).choice(ordinary, length).tolist()]
        frame = None
        if model_kind.is_encoder_decoder:
            framing, end = Framing.of(tokenizer.folder), [tokenizer.end_id]
            start = end if framing.decoder_start is None else [framing.decoder_start]
            frame = next(iter(framing.frames), Frame(before=[], after=end, prompt=start))
        return cls(rows, frame, tokenizer.end_id, stock_log_probabilities(model, rows, frame, tokenizer.end_id))

    def error_of(self, found: np.ndarray) -> float:
        if found.shape != self.expected.shape:
            return float("inf")
        return float(np.abs(found - self.expected).mean() / max(self.expected.std(), 0.05))


@torch.no_grad()
def stock_log_probabilities(model: Model, rows: list[list[int]], frame: Frame | None, end_id: int) -> np.ndarray:
    found = []
    for row in rows:
        if frame:
            source, written = torch.tensor([frame.before + row + frame.after]), torch.tensor([frame.prompt + row])
            logits, wanted = model(input_ids=source, decoder_input_ids=written).logits[0], [*row, end_id]
        else:
            logits, wanted = model(input_ids=torch.tensor([row[:-1]])).logits[0], row[1:]
        found += logits[-len(wanted) :].float().log_softmax(1)[range(len(wanted)), wanted].tolist()
    return np.array(found)
