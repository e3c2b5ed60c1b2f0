"""Computes the sufficient statistics of one batch.

The dense components are copied in cache-sized blocks, shifted by a typical value, scaled by the square roots of the
weights, and multiplied by BLAS. A categorical variable's products with the dense components are sums by level, and its
products with another categorical variable are a cross-tabulation, so the cost per row does not grow with the number of
levels. Categorical variables are one-hot encoded only when there are many, each with few levels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from leastwise.design.blocks import iter_component_blocks
from leastwise.design.keys import ONE, TARGET, ColumnKey, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.numerics.devices import copy_to_device, get_array_namespace, is_on_host, to_host
from leastwise.numerics.double_double import (
    Array,
    Numbers,
    add_to_entries,
    allocate_zeros,
    compute_next_power_of_two,
    compute_sqrt,
    set_entries,
    to_float64,
    to_precision,
)
from leastwise.numerics.products import compute_gram, sum_by_group
from leastwise.sources.dataset import ValueRange
from leastwise.sufficient_statistics.crossings import Crossing, append_missing_indicators, find_crossings
from leastwise.sufficient_statistics.extents import (
    compute_component_ranges,
    compute_derivative_sums,
    compute_input_ranges,
    compute_input_totals,
)
from leastwise.sufficient_statistics.gram_matrix import BATCH_ROUNDING_ERROR, GramMatrix
from leastwise.sufficient_statistics.moments import SufficientStatistics

_SHIFT_SAMPLE_ROWS = 63
_UFUNC_BUFFER_SIZE = 1024  # values; with one longer than a block, NumPy would copy the block in order to shift it


class _DenseStatistics(NamedTuple):
    shift: np.ndarray
    spans: dict[ColumnKey, ValueRange]


def compute_batch_statistics(
    spec: ModelSpec, rows: DesignBatch, extended: bool, copies: int = 1
) -> SufficientStatistics:
    if not rows.row_count:
        return SufficientStatistics.empty(spec)
    if spec.offsets:
        rows = replace(rows, parts={**rows.parts, TARGET: rows.compute_net_target(extended)})
    dense = [ONE, *append_missing_indicators(spec, rows, spec.dense_components), TARGET]
    crossings = find_crossings(spec, rows, len(dense), copies) if rows.categories else []
    keys = (*map(ColumnKey, dense), *(key for crossing in crossings for key in crossing.keys))
    gram = allocate_zeros((len(keys), len(keys)), extended)
    with np.errstate(all="ignore"):  # the caller checks for non-finite values
        np.setbufsize(_UFUNC_BUFFER_SIZE)  # which errstate restores
        if _is_one_hot_faster(crossings, len(keys), rows.row_count):
            dense_statistics = _add_dense_products(gram, rows, dense, extended, one_hot=crossings)
        else:
            dense_statistics = _add_dense_products(gram, rows, dense, extended, coded=crossings)
            _add_cell_products(gram, rows, crossings, extended)
        rounding_error = BATCH_ROUNDING_ERROR[extended] * np.diag(to_float64(gram))
        value_ranges = dense_statistics.spans | compute_component_ranges(spec, rows, crossings)
        totals = compute_input_totals(spec, rows)
        derivative_sums = compute_derivative_sums(spec, rows, crossings)
    return SufficientStatistics(
        spec,
        keys,
        GramMatrix(gram, np.pad(dense_statistics.shift, (0, len(keys) - len(dense))), rounding_error),
        rows=rows.total,
        log_weights=_sum_log_weights(rows),
        spans=value_ranges,
        ranges=compute_input_ranges(spec, rows, value_ranges),
        totals=totals,
        derivative_sums=derivative_sums,
        copies=copies,
    )


def _is_one_hot_faster(crossings: Sequence[Crossing], column_count: int, row_count: int) -> bool:
    """Whether BLAS on one-hot columns is faster than cross-tabulating each pair. Costs are in nanoseconds per row."""
    block_count = sum(len(crossing.parts) for crossing in crossings)
    dense_count = crossings[0].start if crossings else column_count
    blas_cost = column_count**2 / 25
    tabulation_cost = 1.5 * block_count * (block_count + dense_count)
    call_overhead = 12_000 * block_count**2 / row_count
    return block_count > 2 and blas_cost < tabulation_cost + call_overhead


def _sum_log_weights(rows: DesignBatch) -> float:
    if rows.weights is None:
        return 0.0
    if rows.frequency_weights is not None:
        return float(rows.frequency_weights @ np.log(rows.get_precision_weights()))
    xp = get_array_namespace(rows.weights)
    return float(xp.sum(xp.log(rows.weights)))


def _choose_block_size(rows: DesignBatch, width: int, extended: bool) -> int:
    if not is_on_host(to_float64(rows.parts[TARGET])):
        return 1 << 14 if extended else (1 << 26) // width
    if not extended:
        return min(max((1 << 19) // width, 4096), 16384)
    if width > 500:
        return 8192  # longer blocks would leave the slices too few bits
    return min(max((1 << 16) // width, 2048), 8192)


def _add_dense_products(
    gram: Numbers,
    rows: DesignBatch,
    dense: Sequence[NumericComponent],
    extended: bool,
    one_hot: Sequence[Crossing] = (),
    coded: Sequence[Crossing] = (),
) -> _DenseStatistics:
    """Fill `gram` with the products of the `dense` components and the `one_hot` crossings with every column."""
    parts = [*dense, *(None for crossing in one_hot for _ in crossing.keys)]
    dense_slice, cells = slice(len(parts)), slice(len(parts), None)
    for row_slice, block in iter_component_blocks(
        rows, parts, _choose_block_size(rows, len(parts), extended), extended
    ):
        values = to_float64(block)[: len(dense), :]
        for crossing in one_hot:
            for part in crossing.parts:
                indices = (
                    crossing.get_column_slice(part).start + crossing.codes[row_slice],
                    np.arange(row_slice.stop - row_slice.start),
                )
                set_entries(block, indices, 1.0 if part == ONE else rows.parts[part][row_slice])
        xp = get_array_namespace(values)
        block_minimum = xp.min(values, axis=1)
        block_maximum = xp.max(values, axis=1)
        is_first = row_slice.start == 0
        if is_first:
            low, high, shift = block_minimum, block_maximum, _estimate_shift(values)
        low = xp.minimum(low, block_minimum)
        high = xp.maximum(high, block_maximum)
        if one_hot:
            add_to_entries(block, slice(len(dense)), -shift[:, None])
        else:
            block -= shift[:, None]
        sqrt_weights = None
        if rows.weights is not None:
            sqrt_weights = compute_sqrt(to_precision(rows.weights[row_slice], extended))
            block *= sqrt_weights
        (set_entries if is_first else add_to_entries)(gram, (dense_slice, dense_slice), compute_gram(block))
        for crossing in coded:
            for part in crossing.parts:
                factor = _multiply_factors(
                    [sqrt_weights, None if part == ONE else rows.parts[part][row_slice]], extended
                )
                terms = block if factor is None else block * factor
                sums = sum_by_group(terms, crossing.codes[row_slice], len(crossing.cells))
                add_to_entries(gram, (dense_slice, crossing.get_column_slice(part)), sums)
    set_entries(gram, (cells, dense_slice), gram[dense_slice, cells].T)
    value_ranges = map(ValueRange, to_host(low).tolist(), to_host(high).tolist(), strict=True)
    return _DenseStatistics(to_host(shift), dict(zip(map(ColumnKey, dense), value_ranges, strict=True)))


def _estimate_shift(values: Array) -> Array:
    """Return the median of a few rows: it is near the mean, keeps integers exact and shifts constants to exactly 0.

    It is rounded to a power of two below the interquartile range. Model files and reports hold the shifts, and the
    exact medians of correlated columns can be one row of the data.
    """
    step = math.ceil(values.shape[1] / _SHIFT_SAMPLE_ROWS)
    sample = get_array_namespace(values).sort(values[:, ::step], axis=1)
    lower, median, upper = (to_host(sample[:, quartile * sample.shape[1] // 4]) for quartile in (1, 2, 3))
    resolution = compute_next_power_of_two((upper - lower) / 2)
    shift = np.where(upper > lower, np.round(median / resolution) * resolution, median)
    shift[0] = 0  # the constant stays 1
    return copy_to_device(shift, values)


def _add_cell_products(gram: Numbers, rows: DesignBatch, crossings: Sequence[Crossing], extended: bool) -> None:
    def sum_by_code(codes: np.ndarray, size: int, first: NumericComponent, second: NumericComponent) -> Numbers:
        values = _multiply_factors([rows.weights, rows.parts.get(first), rows.parts.get(second)], extended)
        if values is None:
            return np.bincount(codes, minlength=size).astype(float)
        return sum_by_group(values[None], codes, size)[0]

    def set_symmetric(i: np.ndarray, j: np.ndarray, sums: Numbers) -> None:
        set_entries(gram, (i, j), sums)
        set_entries(gram, (j, i), sums)

    indices = np.arange(gram.shape[0])
    for crossing in crossings:  # a row is in one cell of a crossing, so these blocks are diagonal
        for first, second in combinations_with_replacement(crossing.parts, 2):
            sums = sum_by_code(crossing.codes, len(crossing.cells), first, second)
            set_symmetric(indices[crossing.get_column_slice(first)], indices[crossing.get_column_slice(second)], sums)
    for a, b in combinations(crossings, 2):
        pairs = a.codes * len(b.cells) + b.codes
        for first, second in product(a.parts, b.parts):
            i, j = indices[a.get_column_slice(first)], indices[b.get_column_slice(second)]
            set_symmetric(np.repeat(i, len(j)), np.tile(j, len(i)), sum_by_code(pairs, len(i) * len(j), first, second))


def _multiply_factors(factors: Sequence[Numbers | None], extended: bool) -> Numbers | None:
    """Return the product of the `factors` that are not None, or None if all are."""
    result = None
    for factor in factors:
        if factor is not None:
            result = to_precision(factor, extended) if result is None else result * to_precision(factor, extended)
    return result
