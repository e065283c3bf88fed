"""Batches padded to a few shapes, for a device that compiles each shape that it meets."""

import math
from dataclasses import dataclass

import numpy as np

from lmkiln.data.rows import NO_TARGET, Batch


@dataclass(frozen=True)
class FixedShapes:
    lengths: list[int]  # Rising. The last is the longest that a row can be.
    tokens: int
    row_multiple: int
    pad_id: int

    def parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        """Each with the number of its rows that are real."""
        sides = [batch.input_ids, *batch.extra.values()]
        longest = max(side.shape[1] for side in sides)
        length = next((each for each in self.lengths if each >= longest), 2 ** math.ceil(math.log2(longest)))
        rows = self.tokens // length // (2 if "decoder_input_ids" in batch.extra else 1)
        rows = max(1, math.ceil(rows / self.row_multiple)) * self.row_multiple
        return [(self._padded(part, rows, length), len(part.labels)) for part in batch.split(rows * batch.row_size)]

    def _padded(self, batch: Batch, rows: int, length: int) -> Batch:
        """The added rows repeat the last, so that each has something to attend to, but have no targets."""

        def grown(array: np.ndarray, filler: int) -> np.ndarray:
            wider = np.pad(array, ((0, 0), (0, length - array.shape[1])), constant_values=filler)
            return np.pad(wider, ((0, rows - len(array)), (0, 0)), "edge")

        labels = grown(batch.labels, NO_TARGET) if batch.labels.ndim == 2 else np.resize(batch.labels, rows)
        labels[len(batch.labels) :] = np.nan if labels.dtype.kind == "f" else NO_TARGET
        extra = {name: grown(x, self.pad_id if name.endswith("input_ids") else 0) for name, x in batch.extra.items()}
        starts = grown(batch.starts, batch.starts.shape[1])
        return Batch(grown(batch.input_ids, self.pad_id), labels, starts, extra, is_fixed=True)
