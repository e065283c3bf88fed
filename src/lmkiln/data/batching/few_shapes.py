"""Batches of examples padded to a few shapes. An accelerator keeps something for each shape that it meets."""

import math
from collections.abc import Sequence

import numpy as np

from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.fixed_shapes import padded_to

# These are estimates, which weigh the work on padding against the cost of another shape or another pass.
MOST_SHAPES = 16
_NEGLIGIBLE = 0.004  # Two shapes become one if that adds under this share to the sample's tokens.
_FEWEST_ROWS_FOR_A_SPARE = 8  # That a pass must have room for.
_PASS_COST = 512  # What another pass costs beside its tokens, in tokens.


class FewShapes:
    """Chooses shapes that fit a sample of the run's batches with little padding.

    A shape is rows, length and target length.
    """

    def __init__(self, sample: Sequence[Batch], longest: int, multiple: int, pad_id: int) -> None:
        """No side of a row is longer than `longest`. The other lengths will be multiples of `multiple`."""
        self._pad_id = pad_id
        met = np.array([_shape_of(batch) for batch in sample])
        met[:, 1:] = np.minimum(-(-met[:, 1:] // multiple) * multiple, np.maximum(longest, met[:, 1:]))
        met[:, 0] += met[:, 0] // 32  # Room for batches with a few more rows than the sample's.
        # The last shape takes whatever the sample didn't foresee.
        sides = longest * (met[:, 1:].max(0) > 0)
        widest = [max(1, int(np.median(_tokens(met)) // sides.sum())), *sides]
        self._shapes: list[list[int]] = np.array([*_merged(met, MOST_SHAPES - 1), widest]).tolist()

    def parts(self, batch: Batch, tokens: int) -> list[Batch]:
        """Splits and pads a batch into parts of one shape, which has at most this many tokens, or one row."""
        rows, *lengths = _shape_of(batch)
        # A spare row keeps padding in every part. Without any, stock attention takes another path, and compiles again.
        spare = int("attention_mask" in batch.extra and tokens >= _FEWEST_ROWS_FOR_A_SPARE * batch.row_size)
        choices = [_within(shape, tokens, spare) for shape in self._shapes if all(np.greater_equal(shape[1:], lengths))]
        if not choices:
            return batch.split(tokens)

        def cost(shape: list[int]) -> int:
            return math.ceil(rows / shape[0]) * (shape[0] * (shape[1] + shape[2]) + _PASS_COST)

        each, length, target_length = min(choices, key=cost)
        parts = batch.split(each * batch.row_size)
        return [padded_to(part, each + spare, length, target_length, self._pad_id) for part in parts]


def _shape_of(batch: Batch) -> list[int]:
    rows, length = batch.input_ids.shape
    return [rows, length, batch.row_size - length]


def _tokens(shapes: np.ndarray) -> np.ndarray:
    """Returns the number of positions in each shape."""
    return np.asarray(shapes[..., 0] * (shapes[..., 1] + shapes[..., 2]))


def _within(shape: list[int], tokens: int, spare: int) -> list[int]:
    """Returns the shape with its rows divided evenly among as few passes of `tokens` as will hold them."""
    rows, length, target_length = shape
    passes = math.ceil(rows / max(1, tokens // (length + target_length) - spare))
    return [math.ceil(rows / passes), length, target_length]


def _merged(met: np.ndarray, most: int) -> np.ndarray:
    """Replaces two shapes by the one that covers both, again and again, each time adding the least padding."""
    shapes, counts = np.unique(met, axis=0, return_counts=True)
    negligible = _NEGLIGIBLE * _tokens(met).sum()
    while len(shapes) > 1:
        covers = np.maximum(shapes[:, None], shapes)
        now = counts * _tokens(shapes)
        added = (_tokens(covers) * (counts[:, None] + counts) - now[:, None] - now).astype(float)
        np.fill_diagonal(added, np.inf)
        first, second = np.unravel_index(added.argmin(), added.shape)
        if len(shapes) <= most and added[first, second] > negligible:
            break
        shapes[first] = covers[first, second]
        counts[first] = counts[first] + counts[second]
        shapes = np.delete(shapes, second, axis=0)
        counts = np.delete(counts, second)
    return shapes
