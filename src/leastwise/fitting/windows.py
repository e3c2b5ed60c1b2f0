"""Sliding-window least squares, at a cost independent of the window width.

No sum is ever subtracted, so rounding error does not accumulate and an outlier affects only the windows that contain
it. The rows are split into blocks as wide as the window (van Herk, 1992). A window is then a suffix of one block and a
prefix of the next, and cumulative sums give both. Both are shifted by the first row of the later block (the pivot),
which lies inside the window.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    combine_high_low,
    compute_cumsum,
    compute_sqrt,
    get_low_part,
    is_extended,
    to_double_double,
    to_float64,
    to_precision,
)
from leastwise.numerics.products import compute_gram
from leastwise.results.stack_fits import BatchedLeastSquares, compute_total_sum_of_squares
from leastwise.sources.threads import get_cpu_count, map_in_threads
from leastwise.sufficient_statistics.stack import BatchedGramMatrix

_CHUNK_ELEMENTS = 1 << 19  # windows times the square of the columns
_LEAF_ROWS = 4_096  # rows that are summed at a time


class WindowBounds(NamedTuple):
    """Window i covers the rows [starts[i], ends[i]). Those from middles[i] on are the prefix of a block."""

    starts: np.ndarray
    middles: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_periods(cls, series: np.ndarray, periods: np.ndarray, width: int | None) -> WindowBounds:
        """Return the window ending at each period's last row, if a full `width` precedes it. Rows must be sorted."""
        is_first = np.append(True, series[1:] != series[:-1])
        series_starts = np.flatnonzero(is_first)[is_first.cumsum() - 1]
        periods = periods - periods[series_starts]
        is_last = np.append(is_first[1:] | (periods[1:] != periods[:-1]), True)
        last_indices = np.flatnonzero(is_last & (periods >= (width or 1) - 1))
        if width is None:
            return cls(series_starts[last_indices], series_starts[last_indices], last_indices + 1)
        # A single time axis for all series, with consecutive series separated by `width`.
        keys = np.cumsum(np.where(is_first, width, np.minimum(np.diff(periods, prepend=0), width)))
        is_run_start = is_first | np.append(True, np.diff(periods // width) != 0)
        middles = np.flatnonzero(is_run_start)[is_run_start.cumsum()[last_indices] - 1]
        return cls(np.searchsorted(keys, keys[last_indices] - width, "right"), middles, last_indices + 1)

    def select_windows(self, index: np.ndarray | slice) -> WindowBounds:
        return WindowBounds(*(indices[index] for indices in self))


class WindowResults(NamedTuple):
    """The last axis indexes the windows, and the coefficients are in elimination order."""

    estimates: np.ndarray
    errors: np.ndarray
    r2: np.ndarray
    sigma: np.ndarray
    has_fit: np.ndarray


@dataclass(frozen=True, eq=False)
class RollingRegression:
    """The sorted rows of a rolling regression, and the fits of windows over them."""

    columns: Numbers  # the constant, the predictors in elimination order, and the target
    weights: np.ndarray | None
    is_shifted: np.ndarray
    is_categorical: np.ndarray  # a mask over the model's columns
    intercept: bool
    product_cache: dict[tuple[int, int, int, bool], Numbers] = field(default_factory=dict)

    def fit_windows(self, windows: WindowBounds) -> Iterator[tuple[slice, WindowResults]]:
        chunk_size = max(_CHUNK_ELEMENTS // len(self.is_shifted) ** 2, 256)
        slices = [slice(start, start + chunk_size) for start in range(0, len(windows.ends), chunk_size)]
        return zip(
            slices, map_in_threads(self._fit_chunk, map(windows.select_windows, slices), get_cpu_count()), strict=True
        )

    def _fit_chunk(self, windows: WindowBounds, extended: bool = False) -> WindowResults:
        gram = self._compute_gram_matrices(windows, extended)
        squares = compute_total_sum_of_squares(gram, self.intercept)
        fits = BatchedLeastSquares.fit_groups(gram, self.intercept)
        r2 = np.maximum(1 - fits.rss / squares, 0)
        results = WindowResults(
            fits.estimates(self.intercept), fits.errors(self.intercept), r2, fits.sigma, fits.has_fit
        )
        is_unidentified = fits.find_aliased_estimates(
            self.is_categorical, self.intercept
        )  # by the lack of a reference level
        results.estimates[is_unidentified] = results.errors[is_unidentified] = np.nan
        if not extended and len(imprecise_indices := np.flatnonzero(fits.needs_extended)):
            for float64_values, extended_values in zip(
                results, self._fit_chunk(windows.select_windows(imprecise_indices), extended=True), strict=True
            ):
                float64_values[..., imprecise_indices] = extended_values
        return results

    def _compute_gram_matrices(self, windows: WindowBounds, extended: bool) -> BatchedGramMatrix:
        starts, middles, ends = windows
        column_count = len(self.is_shifted)
        gram = allocate_zeros((column_count, column_count, len(ends)), extended)
        self._add_running_sums(gram, np.arange(len(ends)), middles, ends - middles, 1)
        suffix_windows = np.flatnonzero(starts < middles)[::-1]
        self._add_running_sums(gram, suffix_windows, middles[suffix_windows], (middles - starts)[suffix_windows], -1)
        return BatchedGramMatrix.from_sums(gram, self._get_shifts(middles), ends - starts)

    def _add_running_sums(
        self, gram: Numbers, window_indices: np.ndarray, middles: np.ndarray, lengths: np.ndarray, direction: int
    ) -> None:
        """Add to `gram` the cross-products of `lengths` rows from `middles` on (`direction` 1), or before them (-1).

        Windows with the same middle must be adjacent in `window_indices`, the shortest first.
        """
        if not len(window_indices):
            return
        is_run_start = np.append(True, middles[1:] != middles[:-1])
        run_starts, run_indices = np.flatnonzero(is_run_start), is_run_start.cumsum() - 1
        max_lengths = lengths[np.append(run_starts[1:], len(window_indices)) - 1]
        shared_lengths = (lengths[run_starts] - 1) // _LEAF_ROWS * _LEAF_ROWS  # rows common to all windows of a run
        size_classes = np.frexp(max_lengths - shared_lengths)[1]  # runs of similar length are padded to the same length
        for size_class in np.unique(size_classes):
            class_runs = np.flatnonzero(size_classes == size_class)
            class_windows = np.flatnonzero(size_classes[run_indices] == size_class)
            offsets = np.minimum(
                shared_lengths[class_runs, None] + np.arange((max_lengths - shared_lengths)[class_runs].max()),
                max_lengths[class_runs, None] - 1,
            )
            pivots = middles[run_starts[class_runs], None]
            values = self._shift_rows(
                pivots + offsets if direction > 0 else pivots - 1 - offsets, pivots, is_extended(gram)
            )
            flat_indices = (
                np.searchsorted(class_runs, run_indices[class_windows]) * offsets.shape[1]
                + (lengths - 1 - shared_lengths[run_indices])[class_windows]
            )
            target_windows = window_indices[class_windows]
            for i in range(values.shape[0]):
                sums = compute_cumsum(values[i:] * values[i])
                _scatter_add(gram[i, i:], target_windows, sums, flat_indices)
        for run in np.flatnonzero(shared_lengths):
            pivot = int(middles[run_starts[run]])
            low, high = sorted((pivot, pivot + direction * int(shared_lengths[run])))
            add_to_entries(
                gram,
                (..., window_indices[run_indices == run]),
                self._compute_leaf_products(low, high, pivot, is_extended(gram))[:, :, None],
            )

    def _compute_leaf_products(self, low: int, high: int, pivot: int, extended: bool) -> Numbers:
        """Return the cross-products of rows [low, high), split into leaves aligned at `pivot` to reuse the cache."""
        key = (low, high, pivot, extended)
        if key not in self.product_cache:
            if high - low <= _LEAF_ROWS:
                self.product_cache[key] = compute_gram(
                    self._shift_rows(np.arange(low, high), np.array([pivot]), extended)
                )
            else:
                near_length = _LEAF_ROWS << ((high - low - 1) // _LEAF_ROWS).bit_length() - 1
                split_index = low + near_length if low >= pivot else high - near_length
                self.product_cache[key] = self._compute_leaf_products(
                    low, split_index, pivot, extended
                ) + self._compute_leaf_products(split_index, high, pivot, extended)
        return self.product_cache[key]

    def _get_shifts(self, pivots: np.ndarray) -> np.ndarray:
        shifts = to_float64(self.columns).take(pivots, axis=1)
        shifts[~self.is_shifted] = 0
        return shifts

    def _shift_rows(self, row_indices: np.ndarray, pivots: np.ndarray, extended: bool) -> Numbers:
        """Return the rows at `row_indices` minus their pivots, times the square roots of their weights."""
        values = (
            to_double_double(self.columns[:, row_indices])
            if extended
            else to_float64(self.columns).take(row_indices, axis=1)
        )
        values -= self._get_shifts(pivots)
        return (
            values if self.weights is None else values * compute_sqrt(to_precision(self.weights[row_indices], extended))
        )


def _scatter_add(gram: Numbers, window_indices: np.ndarray, sums: Numbers, flat_indices: np.ndarray) -> None:
    """Add the entries at `flat_indices` of each flattened row of `sums` to `gram` at the monotonic `window_indices`."""
    if window_indices[0] > window_indices[-1]:
        window_indices, flat_indices = window_indices[::-1], flat_indices[::-1]
    high, low = to_float64(sums), get_low_part(sums)
    high = high.reshape(len(high), -1).take(flat_indices, axis=1)
    low = None if low is None else low.reshape(len(low), -1).take(flat_indices, axis=1)
    is_contiguous = window_indices[-1] - window_indices[0] == len(window_indices) - 1
    add_to_entries(
        gram,
        (..., slice(window_indices[0], window_indices[-1] + 1) if is_contiguous else window_indices),
        combine_high_low(high, low),
    )
