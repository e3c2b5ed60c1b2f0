"""Looks up lagged and leading values without loading the table into memory.

Within a batch, rows form runs of consecutive keys. A row's lag is in the same run, or else near the edge of another
run. One pass stores the edge rows of all runs, which are few if the rows are sorted, and later passes look them up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leastwise.errors import DataError
from leastwise.numerics.lookup import ABSENT, KeyIndex

_MIN_MEAN_RUN_LENGTH = 8  # rows; a batch with a lower mean run length is sorted


class LagRange(NamedTuple):
    """The maximum lag (`back`) and lead (`ahead`), in periods."""

    back: int = 0
    ahead: int = 0

    @classmethod
    def from_lags(cls, lags: Sequence[int]) -> LagRange:
        return cls(max([0, *lags]), -min([0, *lags]))


class KeyRuns(NamedTuple):
    order: np.ndarray | slice  # the permutation that arranges a batch's rows into runs
    keys: np.ndarray  # in that order
    starts: np.ndarray
    lengths: np.ndarray
    stride: int = 1  # index step between consecutive rows of a run

    @classmethod
    def from_keys(cls, keys: np.ndarray, in_order: bool = False) -> KeyRuns:
        """Split `keys` into runs. They are sorted only if the runs are short, or if `in_order` requires it."""
        order: np.ndarray | slice = slice(None)
        if not in_order and (stride := _detect_stride(keys)):
            starts = np.arange(stride)
            return cls(order, keys, starts, (len(keys) - starts - 1) // stride + 1, stride)
        breaks = np.flatnonzero(np.diff(keys) != 1)
        if len(breaks) * _MIN_MEAN_RUN_LENGTH > len(keys) or (in_order and len(breaks)):
            order = keys.argsort(kind="stable" if in_order else None)
            keys = keys[order]
            breaks = np.flatnonzero(np.diff(keys) != 1)
        starts = np.append(0, breaks + 1)[: len(keys)]
        return cls(order, keys, starts, np.diff(starts, append=len(keys)))

    def get_head_indices(self, row_count: int) -> np.ndarray:
        """Return the indices of the first `row_count` rows of each run."""
        counts = np.minimum(self.lengths, row_count)
        return self._concatenate_ranges(self.starts, counts)

    def get_tail_indices(self, row_count: int) -> np.ndarray:
        counts = np.minimum(self.lengths, row_count)
        return self._concatenate_ranges(self.starts + (self.lengths - counts) * self.stride, counts)

    def _concatenate_ranges(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return (
            np.repeat(starts - (counts.cumsum() - counts) * self.stride, counts) + np.arange(counts.sum()) * self.stride
        )

    def get_edge_indices(self, lag_range: LagRange) -> np.ndarray:
        """Return the sorted indices of the rows that are within `lag_range` of other runs."""
        is_edge = np.zeros(len(self.keys), bool)
        is_edge[self.get_tail_indices(lag_range.back)] = is_edge[self.get_head_indices(lag_range.ahead)] = True
        return np.flatnonzero(is_edge)


class BatchEdges(NamedTuple):
    """The runs and edge rows of one batch, which other batches need for their lags."""

    firsts: np.ndarray  # the first key of each run
    lengths: np.ndarray
    keys: np.ndarray  # of the edge rows
    values: np.ndarray  # columns x edges

    @classmethod
    def from_keys(cls, keys: np.ndarray, columns: Sequence[np.ndarray], lag_range: LagRange) -> BatchEdges:
        runs = KeyRuns.from_keys(keys)
        edges = runs.get_edge_indices(lag_range)
        row_indices = edges if isinstance(runs.order, slice) else runs.order[edges]
        values = np.array([column[row_indices] for column in columns]).reshape(len(columns), len(row_indices))
        return cls(runs.keys[runs.starts], runs.lengths, runs.keys[edges], values)


@dataclass(frozen=True, eq=False)
class LagIndex:
    firsts: np.ndarray  # the first key of every run, sorted
    last_keys: np.ndarray
    lookup: KeyIndex  # from the key of an edge row to its index
    values: np.ndarray  # columns x (edges + 1); the last entry is NaN

    @classmethod
    def from_edges(cls, batch_edges: Sequence[BatchEdges]) -> LagIndex:
        first_keys, lengths, keys, values = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*batch_edges, strict=True)
        )
        order = first_keys.argsort()
        values = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
        return cls(first_keys[order], (first_keys + lengths - 1)[order], KeyIndex(keys), values)

    @cached_property
    def repeated_key(self) -> int | None:
        """A key that occurs in two rows, or None."""
        overlaps = np.flatnonzero(self.firsts[1:] <= self.last_keys[:-1])
        return int(self.firsts[overlaps[0] + 1]) if len(overlaps) else None

    def get_lagged_values(self, runs: KeyRuns, values: np.ndarray, column_index: int, lag: int) -> np.ndarray:
        """Return `values`, the column at `column_index`, lagged by `lag` periods; NaN where no such row exists."""
        ordered, result = values[runs.order], np.empty(len(values))
        row_offset = lag * runs.stride
        if lag > 0:
            result[row_offset:], outside = ordered[:-row_offset], runs.get_head_indices(lag)
        else:
            result[:row_offset], outside = ordered[-row_offset:], runs.get_tail_indices(-lag)
        result[outside] = self.values[column_index].take(self._find_edge_indices(runs.keys[outside] - lag))
        if isinstance(runs.order, slice):
            return result
        ordered[runs.order] = result
        return ordered

    def _find_edge_indices(self, keys: np.ndarray) -> np.ndarray:
        indices = self.lookup.find_indices(keys)
        absent = keys[indices == ABSENT]
        if len(absent) and len(self.firsts):
            runs = np.searchsorted(self.firsts, absent, "right") - 1
            if np.any((runs >= 0) & (absent <= self.last_keys[runs])):
                raise DataError("The rows came in another order on a second pass. Save or persist the data first.")
        return indices


def _detect_stride(keys: np.ndarray) -> int | None:
    """Return the number of series if every period lists the same series in the same order, else None."""
    if len(keys) < 3 or keys[1] == keys[0] + 1:
        return None
    stride = int(np.argmax(keys == keys[0] + 1))
    return stride if stride and np.array_equal(keys[stride:], keys[:-stride] + 1) else None
