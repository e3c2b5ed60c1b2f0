"""Weighted cross-products of shifted columns, with an estimate of their rounding error.

A shift near its mean is subtracted from each column, which limits cancellation when it is centred later. The first
column is the constant 1. Changing a shift, or imputing, adds a multiple of one column to another, which is a row
operation and a column operation on the Gram matrix. The rounding error (`noise`) is propagated through each such
operation, and later determines how many digits are accurate.
"""

from dataclasses import dataclass, replace

import numpy as np

from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    compute_two_sum,
    is_extended,
    set_entries,
    set_read_only,
    to_float64,
    to_precision,
)
from leastwise.numerics.products import sum_by_membership

# Relative rounding errors, by whether the precision is extended: of one operation, and of a batch's sums.
OPERATION_ROUNDING_ERROR = {False: 1.2e-16, True: 2.5e-32}
BATCH_ROUNDING_ERROR = {False: 2e-15, True: 1e-31}
ACCEPTABLE_ERROR = 1e-10  # relative error of a result; above it, sums are recomputed in double-double
CONSTANT = 0  # index of the constant column
ABSENT = -1  # sentinel index for a column of zeros
_TRANSPOSE_BLOCK_ROWS = 128  # rows transposed at a time, which keeps the work in the cache


@dataclass(frozen=True, eq=False)
class GramMatrix:
    gram: Numbers
    shift: np.ndarray
    rounding_error: np.ndarray  # rounding error: that of entry (i, j) is about sqrt(noise[i] * noise[j])

    def __post_init__(self) -> None:
        for values in (self.gram, self.shift, self.rounding_error):
            set_read_only(values)

    def __len__(self) -> int:
        return len(self.shift)

    @property
    def extended(self) -> bool:
        return is_extended(self.gram)

    @property
    def weight(self) -> float:
        return float(to_float64(self.gram)[CONSTANT, CONSTANT])

    @property
    def means(self) -> np.ndarray:
        return self.shift + to_float64(self.gram)[CONSTANT] / self.weight

    def take_columns(self, indices: np.ndarray) -> GramMatrix:
        """Return the submatrix for the columns at `indices`. ABSENT gives a column of zeros."""
        if np.array_equal(indices, np.arange(len(self))):
            return self
        is_absent = indices == ABSENT
        gram = self.gram[np.ix_(indices, indices)]
        set_entries(gram, is_absent, 0.0)
        set_entries(gram, (slice(None), is_absent), 0.0)
        return GramMatrix(
            gram, np.where(is_absent, 0.0, self.shift[indices]), np.where(is_absent, 0.0, self.rounding_error[indices])
        )

    def append_sum_columns(self, indices: np.ndarray, membership_mask: np.ndarray) -> GramMatrix:
        """Append a column for each row of `membership_mask`: the sum of the columns at `indices` that it selects."""
        size, added_count = len(self), len(membership_mask)
        old, new = slice(size), slice(size, None)
        cross_block = sum_by_membership(self.gram[:, indices], membership_mask)
        gram = allocate_zeros((size + added_count, size + added_count), self.extended)
        set_entries(gram, (old, old), self.gram)
        set_entries(gram, (old, new), cross_block)
        set_entries(gram, (new, old), cross_block.T)
        set_entries(gram, (new, new), sum_by_membership(cross_block[indices].T, membership_mask))
        return GramMatrix(
            gram,
            np.pad(self.shift, (0, added_count)),
            np.append(self.rounding_error, membership_mask @ self.rounding_error[indices]),
        )

    def apply_shift(self, shift: np.ndarray) -> GramMatrix:
        shift_deltas = to_precision(compute_two_sum(self.shift, -shift), self.extended)
        changed_columns = np.flatnonzero(to_float64(shift_deltas))
        if not len(changed_columns):
            return replace(self, shift=shift)
        return replace(
            self._apply_column_operations(
                shift_deltas, slice(changed_columns[0], changed_columns[-1] + 1), np.array([CONSTANT])
            ),
            shift=shift,
        )

    def add_column_multiples(self, multipliers: Numbers, sources: np.ndarray) -> GramMatrix:
        """Add to each column j `multipliers[j]` times the column `sources[j]`, which must not itself change."""
        changed_columns = np.flatnonzero(to_float64(multipliers))
        return self._apply_column_operations(multipliers, changed_columns, sources[changed_columns])

    def _apply_column_operations(
        self, multipliers: Numbers, changed_columns: np.ndarray | slice, source_columns: np.ndarray
    ) -> GramMatrix:
        """`source_columns` has the source of each of `changed_columns`, or one source for all of them."""
        gram = self.gram.copy()
        factors = multipliers[changed_columns]
        rounding_error = self.rounding_error.copy()
        add_to_entries(gram, changed_columns, gram[source_columns] * factors[:, None])
        add_to_entries(gram, (slice(None), changed_columns), gram[:, source_columns] * factors)
        rounding_error[changed_columns] = (
            np.sqrt(rounding_error[changed_columns])
            + np.abs(to_float64(factors)) * np.sqrt(rounding_error[source_columns])
        ) ** 2
        return GramMatrix(gram, self.shift, rounding_error)

    def to_float64(self) -> GramMatrix:
        if not self.extended:
            return self
        gram = to_float64(self.gram)
        return GramMatrix(gram, self.shift, self.rounding_error + BATCH_ROUNDING_ERROR[False] * np.abs(np.diag(gram)))

    def mirror_upper_triangle(self) -> GramMatrix:
        """Make the matrix exactly symmetric, so that only its upper triangle needs to be saved."""
        gram = self.gram.copy()
        for start in range(0, len(self), _TRANSPOSE_BLOCK_ROWS):
            row_slice = slice(start, min(start + _TRANSPOSE_BLOCK_ROWS, len(self)))
            set_entries(gram, (row_slice, slice(start)), gram[:start, row_slice].T)
            rows, columns = np.tril_indices(row_slice.stop - start, -1)
            set_entries(gram, (start + rows, start + columns), gram[start + columns, start + rows])
        return replace(self, gram=gram)

    def __add__(self, other: GramMatrix) -> GramMatrix:
        extended = self.extended and other.extended
        other = other.apply_shift(self.shift)
        gram = to_precision(self.gram, extended) + to_precision(other.gram, extended)
        addition_error = OPERATION_ROUNDING_ERROR[extended] * np.abs(np.diag(to_float64(gram)))
        return GramMatrix(gram, self.shift, np.hypot(self.rounding_error + other.rounding_error, addition_error))
