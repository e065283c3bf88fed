"""Compares an export with its source model, on the log probabilities of a few rows of tokens."""

from dataclasses import dataclass

import numpy as np
import torch

from lmkiln.data.tokenizers.frames import Frame, Framing
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.kind import ModelKind

PROBE_TEXT = (
    "It was late when the two old friends came down to the river, and the last boat had gone. Naïve café, 東京 2024!"
)
_LONGEST_ROW = 96  # Long enough to show a mistake in positions, and quick on any model.
_ROOM_FOR_SPECIAL_TOKENS = 24
_LEAST_SPREAD = (
    0.05  # An untrained model finds all tokens equally likely, and dividing by that would inflate the error.
)


@dataclass(frozen=True)
class Probe:
    """Holds the rows, and the source model's log probability for each of their tokens.

    An encoder-decoder reads each row as its source, and writes it as its target.
    """

    rows: list[list[int]]
    frame: Frame | None
    end_id: int
    expected: np.ndarray

    @classmethod
    def of(cls, model: Model, tokenizer: TextTokenizer, model_kind: ModelKind) -> "Probe":
        """Scores one row of text and one of random tokens with the source model."""
        length = max(2, min(_LONGEST_ROW, context_of(model.config) - _ROOM_FOR_SPECIAL_TOKENS))
        ordinary = np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
        rows = [tokenizer.ids([PROBE_TEXT])[0][:length], np.random.default_rng(0).choice(ordinary, length).tolist()]
        frame = None
        if model_kind.is_encoder_decoder:
            framing = Framing.of(tokenizer.folder)
            end = [tokenizer.end_id]
            start = end if framing.decoder_start is None else [framing.decoder_start]
            frame = next(iter(framing.frames), Frame(before=[], after=end, prompt=start))
        return cls(rows, frame, tokenizer.end_id, stock_log_probabilities(model, rows, frame, tokenizer.end_id))

    def error_of(self, found: np.ndarray) -> float:
        """Returns the mean difference from the expected log probabilities, as a share of their spread."""
        return relative_error(found, self.expected)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return float("inf")
    return float(np.abs(found - expected).mean() / max(expected.std(), _LEAST_SPREAD))


@torch.no_grad()
def stock_log_probabilities(model: Model, rows: list[list[int]], frame: Frame | None, end_id: int) -> np.ndarray:
    """Returns a transformers model's log probability for each predicted token of the rows."""
    found = []
    for row in rows:
        if frame:
            source = torch.tensor([frame.before + row + frame.after])
            logits = model(input_ids=source, decoder_input_ids=torch.tensor([frame.prompt + row])).logits[0]
            targets = [*row, end_id]
        else:
            logits = model(input_ids=torch.tensor([row[:-1]])).logits[0]
            targets = row[1:]
        found += logits[-len(targets) :].float().log_softmax(1)[range(len(targets)), targets].tolist()
    return np.array(found)
