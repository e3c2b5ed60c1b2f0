"""Sums and extremes by group, without sorting the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leastwise.numerics.accumulators import encode_keys

_MIN_RUN_LENGTH = 8  # mean run length above which reducing runs is faster than scattering rows


@dataclass(frozen=True, eq=False)
class Grouping:
    keys: np.ndarray  # unique and sorted
    codes: np.ndarray  # each row's index in `keys`
    starts: np.ndarray | None  # start indices of the runs of equal codes; None if the runs are short

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> Grouping:
        unique_keys, codes = encode_keys(keys)
        changes = codes[1:] != codes[:-1]
        has_runs = _MIN_RUN_LENGTH * np.count_nonzero(changes) < len(codes)
        return cls(unique_keys, codes, np.append(0, np.flatnonzero(changes) + 1) if has_runs else None)

    def find_representative_rows(self) -> np.ndarray:
        """Return the index of one row of each group."""
        rows = np.arange(len(self.codes)) if self.starts is None else self.starts
        representatives = np.empty(len(self.keys), np.intp)
        representatives[self._run_codes] = rows
        return representatives

    def reduce_by_group(self, operation: np.ufunc, values: np.ndarray, initial: float) -> np.ndarray:
        if self.starts is not None:
            values = operation.reduceat(values, self.starts)
        if operation is np.add:
            return np.bincount(self._run_codes, values, len(self.keys))
        results = np.full(len(self.keys), initial)
        operation.at(results, self._run_codes, values)
        return results

    def totals(self, values: np.ndarray) -> np.ndarray:
        return self.reduce_by_group(np.add, values, 0.0)

    def products(self, columns: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """Return each group's Gram matrix of `columns`, which has shape (columns, rows).

        A sparse product multiplies and sums in one pass over memory.
        """
        from scipy.sparse import csc_array, csr_array

        column_count = len(columns)
        row_count = len(self.codes)
        group_count = len(self.keys)
        gram = np.empty((column_count, column_count, group_count))
        row_indices = np.arange(row_count + 1, dtype=np.int32)
        if self.starts is None:
            aggregator = csc_array(
                (columns[0], self.codes.astype(np.int32), row_indices), shape=(group_count, row_count)
            )
        else:
            indptr = np.append(self.starts, row_count).astype(np.int32)
            aggregator = csr_array((columns[0], row_indices[:-1], indptr), shape=(len(self.starts), row_count))
        for i in range(column_count):
            aggregator.data = np.ascontiguousarray(columns[i]) if weights is None else columns[i] * weights
            for j in range(i, column_count):
                sums = aggregator @ columns[j]
                gram[i, j] = gram[j, i] = (
                    sums if self.starts is None else np.bincount(self._run_codes, sums, group_count)
                )
        return gram

    @cached_property
    def _run_codes(self) -> np.ndarray:
        return self.codes if self.starts is None else self.codes[self.starts]
