"""The Gram matrices of many groups or windows of rows. The last axis indexes the groups.

Each group is shifted by one of its own rows, so its distance from the other groups costs no precision. A batch that is
kept after the fit is then recentred, so that it does not disclose that row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from leastwise.design.keys import ONE, TARGET, ColumnKey
from leastwise.design.rows import DesignBatch
from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    compute_next_power_of_two,
    compute_two_sum,
    is_extended,
    set_entries,
    to_float64,
    to_precision,
)
from leastwise.sufficient_statistics.gram_matrix import BATCH_ROUNDING_ERROR, CONSTANT, OPERATION_ROUNDING_ERROR

_NEARLY_HALF = 0.499_999_7  # round data would often tie at 0.5, and rounding error would then decide the shift


@dataclass(frozen=True, eq=False)
class BatchedGramMatrix:
    gram: Numbers  # the first column is the constant
    shift: np.ndarray
    rounding_error: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_sums(cls, gram: Numbers, shift: np.ndarray, rows: np.ndarray) -> BatchedGramMatrix:
        """Wrap `gram`, estimating its rounding error for sequential summation of `rows` rows."""
        extended = is_extended(gram)
        relative_error = np.maximum(BATCH_ROUNDING_ERROR[extended], OPERATION_ROUNDING_ERROR[extended] * np.sqrt(rows))
        return cls(gram, shift, relative_error * get_diagonals(gram), rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, groups: np.ndarray | slice) -> BatchedGramMatrix:
        return BatchedGramMatrix(
            self.gram[:, :, groups], self.shift[:, groups], self.rounding_error[:, groups], self.rows[groups]
        )

    @property
    def extended(self) -> bool:
        return is_extended(self.gram)

    @property
    def weights(self) -> np.ndarray:
        return to_float64(self.gram)[CONSTANT, CONSTANT]

    def take_columns(self, indices: np.ndarray) -> BatchedGramMatrix:
        return BatchedGramMatrix(
            self.gram[np.ix_(indices, indices)], self.shift[indices], self.rounding_error[indices], self.rows
        )

    def apply_shift(self, shift: np.ndarray) -> BatchedGramMatrix:
        shift_deltas = to_precision(compute_two_sum(self.shift, -shift), self.extended)
        halfway = self.gram[CONSTANT] + shift_deltas * (0.5 * self.gram[CONSTANT, CONSTANT])
        gram = self.gram.copy()
        for i in range(len(shift)):
            add_to_entries(gram, (i, slice(i, None)), halfway[i:] * shift_deltas[i] + shift_deltas[i:] * halfway[i])
            set_entries(gram, (slice(i + 1, None), i), gram[i, i + 1 :])
        rounding_error = (
            np.sqrt(self.rounding_error) + np.abs(to_float64(shift_deltas)) * np.sqrt(self.rounding_error[CONSTANT])
        ) ** 2
        return BatchedGramMatrix(gram, shift, rounding_error, self.rows)

    def recentre(self, is_shifted: np.ndarray) -> BatchedGramMatrix:
        """Shift the columns in the mask `is_shifted` to their rounded means. Return `self` if nothing changes."""
        shift = np.where(is_shifted[:, None], self._compute_rounded_means(), self.shift)
        if np.array_equal(shift, self.shift):
            return self
        recentred = self.apply_shift(shift)
        # The rounding error grows with the change of shift, so it would disclose the old shift. A group's columns
        # therefore share one relative error: the largest, rounded up to a power of two.
        squares = get_diagonals(recentred.gram)
        rounding_error = self.rounding_error + (shift - self.shift) ** 2 * self.rounding_error[CONSTANT]
        is_scaled = is_shifted[:, None] & (squares > 0)
        relative_error = np.divide(rounding_error, squares, out=np.zeros(rounding_error.shape), where=is_scaled).max(
            axis=0
        )
        return replace(
            recentred,
            rounding_error=np.where(is_scaled, _round_up_to_power_of_two(relative_error) * squares, rounding_error),
        )

    def _compute_rounded_means(self) -> np.ndarray:
        """Round each mean to a power of two below the deviation, so integer sums stay exact and constants stay 0."""
        offsets = to_float64(self.gram)[CONSTANT] / self.weights
        deviations = np.sqrt(np.maximum(get_diagonals(self.gram) / self.weights - offsets**2, 0.0))
        steps = compute_next_power_of_two(_NEARLY_HALF * deviations)
        means = self.shift + offsets
        return np.where(deviations > 0, np.floor(means / steps + _NEARLY_HALF) * steps, means)


def _round_up_to_power_of_two(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, compute_next_power_of_two(values), 0.0)


def get_diagonals(gram: Numbers) -> np.ndarray:
    return np.einsum("iig->ig", to_float64(gram))


def compute_shiftable_mask(keys: Sequence[ColumnKey], intercept: bool) -> np.ndarray:
    """Return the mask of the `keys` that may be shifted. Cell columns never are, as in `SufficientStatistics`."""
    return np.array([intercept and key.part != ONE and not key.cell for key in keys])


def build_dense_columns(keys: Sequence[ColumnKey], rows: DesignBatch, extended: bool) -> Numbers:
    """Return a row for each key, and a column for each data row."""
    shape = (len(keys), rows.row_count)
    columns = allocate_zeros(shape, extended=True) if extended else np.empty(shape)
    for i, key in enumerate(keys):
        values = (
            1.0
            if key.part == ONE
            else rows.compute_net_target(extended)
            if key.part == TARGET
            else rows.parts[key.part]
        )
        set_entries(columns, i, values * compute_cell_indicator(key, rows) if key.cell else values)
    return columns


def compute_cell_indicator(key: ColumnKey, rows: DesignBatch) -> np.ndarray:
    """Return 1 for each row that is in the key's cell, and else 0."""
    indicator = np.ones(rows.row_count)
    for text, level in key.cell:
        coded = rows.categories[text]
        indicator *= coded.codes == (coded.names.index(level) if level in coded.names else -1)
    return indicator
