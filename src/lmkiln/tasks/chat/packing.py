"""Packs conversations into rows, in which they don't see each other."""

import heapq
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, starts_of

Conversation = tuple[list[int], list[int]]  # Its ids, and the start and end of each reply among them.
Row = tuple[int, list[int]]  # How many tokens it holds, and the numbers of its conversations.


def rows_for(lengths: np.ndarray, row_length: int) -> list[Row]:
    """Returns as few rows as will hold conversations of these numbers of ids, filled evenly."""
    sizes = np.minimum(lengths - 1, row_length).tolist()  # The last id is only a target.
    count = math.ceil(sum(sizes) / row_length)
    rows = _spread(sizes, count)
    while max(rows)[0] > row_length:
        count += 1 + count // 16
        rows = _spread(sizes, count)
    return sorted((row for row in rows if row[1]), key=lambda row: row[1])


def _spread(sizes: list[int], count: int) -> list[Row]:
    """Puts each conversation, longest first, into the emptiest row."""
    rows: list[Row] = [(0, [])] * count
    for member in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        heapq.heapreplace(rows, (rows[0][0] + sizes[member], [*rows[0][1], member]))
    return rows


def members_of(rows: list[Row]) -> np.ndarray:
    """Returns the numbers of the rows' conversations, in order."""
    return np.array([member for _, members in rows for member in members], np.int64)


def filled(rows: list[Row], conversations: Iterator[Conversation], width: int) -> Batch:
    """Returns the batch for these rows. The conversations come in the order in which the rows name them."""
    shape = (len(rows), width)
    inputs = np.zeros(shape, np.int64)
    labels = np.full(shape, NO_TARGET)
    opens = np.zeros(shape, bool)
    for row, (tokens, members) in enumerate(rows):
        column = 0
        for ids, spans in islice(conversations, len(members)):
            size = min(len(ids) - 1, width)
            inputs[row, column : column + size] = ids[:size]
            opens[row, column] = True
            for start, end in zip(spans[::2], spans[1::2], strict=True):
                wanted = ids[max(1, start) : min(end, size + 1)]
                labels[row, column + max(1, start) - 1 :][: len(wanted)] = wanted
            column += size
        opens[row, tokens : tokens + 1] = True  # The padding is a document of its own.
    return Batch(inputs, labels, starts_of(opens), text_tokens=sum(tokens for tokens, _ in rows))
