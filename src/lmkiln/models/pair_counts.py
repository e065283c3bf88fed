"""Counts which tokens occur together, in tables that hold only the pairs that were seen."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SVD_ROUNDS = 2


@dataclass(frozen=True)
class SparseTable:
    """Holds the cells that are not zero, row by row. A method's `values` stand in those same cells."""

    rows: Tensor
    columns: Tensor
    counts: Tensor
    height: int
    width: int

    @cached_property
    def _row_starts(self) -> Tensor:
        return torch.searchsorted(self.rows, torch.arange(self.height + 1))

    @cached_property
    def _order_by_column(self) -> Tensor:
        smallest = self.columns.numpy().astype(np.min_scalar_type(self.width - 1))  # These sort far faster.
        return torch.from_numpy(np.argsort(smallest, kind="stable"))

    @cached_property
    def transposed(self) -> "SparseTable":
        columns, rows, counts = (
            x.index_select(0, self._order_by_column) for x in (self.rows, self.columns, self.counts)
        )
        return SparseTable(rows, columns, counts, self.width, self.height)

    def every_nth_row(self, first: int, step: int) -> "SparseTable":
        starts = self._row_starts[:-1][first::step]
        lengths = self._row_starts[1:][first::step] - starts
        rows = torch.repeat_interleave(lengths)
        cells = torch.arange(len(rows)) + (starts - lengths.cumsum(0) + lengths).index_select(0, rows)
        columns, counts = (x.index_select(0, cells) for x in (self.columns, self.counts))
        return SparseTable(rows, columns, counts, len(starts), self.width)

    def of_rows(self, each: Tensor) -> Tensor:
        """Returns, for each cell, the number that `each` has for its row."""
        return each.index_select(0, self.rows)

    def of_columns(self, each: Tensor) -> Tensor:
        return each.index_select(0, self.columns)

    def row_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.height).index_add_(0, self.rows, values)

    def column_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.width).index_add_(0, self.columns, values)

    def times(self, values: Tensor, matrix: Tensor) -> Tensor:
        """Returns `table @ matrix`."""
        starts = self._row_starts[:-1]
        return F.embedding_bag(self.columns, matrix.contiguous(), starts, mode="sum", per_sample_weights=values)

    def transposed_times(self, values: Tensor, matrix: Tensor) -> Tensor:
        """Returns `table.T @ matrix`."""
        return self.transposed.times(values.index_select(0, self._order_by_column), matrix)

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns the values that `left @ right.T` has in the table's cells."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That torch's sparse tensors are in beta.
            cells = torch.sparse_csr_tensor(
                self._row_starts, self.columns, self.counts, (self.height, self.width), check_invariants=False
            )
        products: Tensor = torch.sparse.sampled_addmm(cells, left, right.T, beta=0).values()
        return products

    def svd(self, values: Tensor, rank: int, less: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
        """Returns the largest singular values with their left and right vectors, as Halko et al. (2011) find them.

        `less` is a pair (a, b), and `a @ b.T` is taken from the table first, which would make it dense.
        """
        a, b = less or (torch.zeros(self.height, 0), torch.zeros(self.width, 0))
        right = torch.randn(self.width, min(rank, self.height, self.width))
        for _ in range(_SVD_ROUNDS):
            left = torch.linalg.qr(self.times(values, right) - a @ (b.T @ right)).Q
            right = self.transposed_times(values, left) - b @ (a.T @ left)
        squares, turn = torch.linalg.eigh((right.T @ right).double())
        singular = squares.flip(0).clamp_min(1e-12).sqrt().float()
        turn = turn.flip(1).float()
        return left @ turn, singular, right @ turn / singular


def count_bigrams(passages: Iterable[np.ndarray], size: int) -> SparseTable:
    """Returns how often each column's token follows each row's."""
    dtype = np.min_scalar_type(size * size - 1)
    cells = np.concatenate([ids[:-1].astype(dtype) * size + ids[1:].astype(dtype) for ids in passages])
    return _table(*np.unique(cells, return_counts=True), size)


def count_partners(pairs: Sequence[tuple[list[int], list[int]]], size: int) -> SparseTable:
    """Returns how often each row's token is in a source whose target has each column's.

    Each target token is shared out between its source's tokens, most to those at a like place in the sentence.
    """
    by_lengths: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for source, target in pairs:
        by_lengths[len(source), len(target)].append(source + target)
    # A cell's number and its share, in 16 bits, are sorted as one integer. That is far quicker than sorting by key.
    keys = []
    for (source_length, target_length), rows in by_lengths.items():
        ids = np.array(rows, np.int64)
        source_places = (np.arange(source_length) + 0.5) / source_length
        target_places = (np.arange(target_length) + 0.5) / target_length
        shares = np.exp(-4 * np.abs(source_places[:, None] - target_places))
        cells = ids[:, :source_length, None] * size + ids[:, None, source_length:]
        keys.append((cells << 16 | (0xFFFF * shares / shares.sum(0)).astype(np.int64)).ravel())
    ordered = np.concatenate(keys)
    ordered.sort()
    cells = ordered >> 16
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    return _table(cells[firsts], np.add.reduceat(ordered & 0xFFFF, firsts) / 0xFFFF, size)


def _table(cells: np.ndarray, counts: np.ndarray, size: int) -> SparseTable:
    rows, columns = (torch.from_numpy(x.astype(np.int64)) for x in np.divmod(cells, size))
    return SparseTable(rows, columns, torch.from_numpy(counts).float(), size, size)
