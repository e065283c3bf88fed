"""Batches padded to a few shapes, for a device that compiles each shape that it meets."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch


@dataclass(frozen=True)
class FixedShapes:
    """Pads every batch to one of a few lengths, each with a fixed number of rows."""

    lengths: list[int]  # Rising. The last is the longest that a row can be.
    tokens: int
    row_multiple: int
    pad_id: int

    def parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        """Splits and pads a batch. Returns each part with the number of its rows that are real."""
        sides = [batch.input_ids, *batch.extra.values()]
        longest = max(side.shape[1] for side in sides if side.ndim > 1)
        length = next((each for each in self.lengths if each >= longest), 2 ** math.ceil(math.log2(longest)))
        rows = self.tokens // length
        if "decoder_input_ids" in batch.extra:
            rows //= 2
        rows = max(1, math.ceil(rows / self.row_multiple)) * self.row_multiple
        return [
            (replace(padded_to(part, rows, length, length, self.pad_id), is_fixed=True), len(part.labels))
            for part in batch.split(rows * batch.row_size)
        ]


def padded_to(batch: Batch, rows: int, length: int, target_length: int, pad_id: int) -> Batch:
    """Pads a batch without changing its loss. `target_length` is for a decoder that has an input of its own."""
    real_rows, real_length = batch.input_ids.shape
    label_length = target_length if "decoder_input_ids" in batch.extra else length

    def grown(array: np.ndarray, columns: int, filler: int) -> np.ndarray:
        if array.ndim == 1:  # It has an entry for each row.
            return np.pad(array, (0, rows - real_rows))
        larger = np.full((rows, columns, *array.shape[2:]), filler, array.dtype)
        larger[:real_rows, : array.shape[1]] = array
        return larger

    if batch.has_row_labels:
        labels = np.resize(batch.labels, (rows, *batch.labels.shape[1:]))
        labels[real_rows:] = np.nan if labels.dtype.kind == "f" else NO_TARGET
    else:
        labels = grown(batch.labels, label_length, NO_TARGET)
    extra = {
        name: grown(array, label_length, pad_id) if name == "decoder_input_ids" else grown(array, length, 0)
        for name, array in batch.extra.items()
    }
    if "attention_mask" in extra:
        extra["attention_mask"][real_rows:, 0] = 1  # Every row needs something to attend to.
    starts = grown(batch.starts, length, real_length)  # A row's padding is a document of its own.
    starts[real_rows:] = 0
    return Batch(grown(batch.input_ids, length, pad_id), labels, starts, extra, is_multi_label=batch.is_multi_label)
