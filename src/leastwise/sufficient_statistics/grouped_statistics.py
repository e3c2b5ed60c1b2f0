"""The pass that accumulates sufficient statistics for each group, in one `BatchedGramMatrix`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import cast

import numpy as np
import polars as pl

from leastwise.design.effect_levels import argsort_labels, compute_effect_keys
from leastwise.design.keys import ONE, TARGET, ColumnKey, NumericComponent
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.formula.evaluate import Evaluator
from leastwise.numerics.accumulators import BufferedAccumulator, encode_keys
from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    compute_next_power_of_two,
    scale_by_powers_of_two,
    set_entries,
    to_float64,
    to_precision,
)
from leastwise.numerics.group_reductions import Grouping
from leastwise.numerics.lookup import KeyIndex
from leastwise.numerics.products import sum_by_group
from leastwise.sources.dataset import ValueRange
from leastwise.sources.parsing.label_keys import to_labels
from leastwise.sources.threads import get_cpu_count, map_in_threads, merge
from leastwise.sufficient_statistics.gram_matrix import GramMatrix
from leastwise.sufficient_statistics.moments import ColumnTotal, SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations
from leastwise.sufficient_statistics.stack import (
    BatchedGramMatrix,
    build_dense_columns,
    compute_cell_indicator,
    compute_shiftable_mask,
    get_diagonals,
)

MAX_GRAM_ELEMENTS = 50_000_000  # groups times the square of the columns
_CHUNK_ELEMENTS = {False: 1 << 22, True: 1 << 19}  # by whether the precision is extended


@dataclass(frozen=True, eq=False)
class GroupStatisticsLayout:
    """The layout of each group's statistics: the same columns, ranges and sums as the pooled statistics."""

    equations: NormalEquations

    @cached_property
    def keys(self) -> tuple[ColumnKey, ...]:
        return tuple(dict.fromkeys((*self.equations.statistics.keys, *self.equations.design.keys)))

    @cached_property
    def range_columns(self) -> list[ColumnKey | str]:
        """The design columns whose ranges are stored, then the input columns that are not among them."""
        statistics = self.equations.statistics
        keys = [key for key in statistics.keys if key in statistics.spans and key.part != ONE]
        return [*keys, *(name for name in sorted(statistics.ranges) if self.get_column_key(name) not in keys)]

    @cached_property
    def summed(self) -> list[tuple[str, ColumnKey | None]]:
        """The sums stored after the log weights: input column totals, then derivatives of design columns."""
        statistics = self.equations.statistics
        derivatives = [
            (name, key)
            for name in sorted(statistics.derivative_sums)
            for key in statistics.keys
            if key in statistics.derivative_sums[name]
        ]
        return [*((name, None) for name in sorted(statistics.totals)), *derivatives]

    def get_column_key(self, name: str) -> ColumnKey | None:
        spec = self.equations.statistics.spec
        if spec.column(name) == spec.response:
            return None if spec.offsets else ColumnKey(TARGET)
        return ColumnKey(NumericComponent.from_expr(spec.column(name)))


@dataclass(frozen=True, eq=False)
class GroupedStatistics:
    """The last axis of each array indexes the groups."""

    labels: pl.DataFrame  # the grouping columns, as integers or strings
    stack: BatchedGramMatrix
    lows: np.ndarray
    highs: np.ndarray
    sums: np.ndarray

    @cached_property
    def keys(self) -> np.ndarray:
        return compute_effect_keys(tuple(self.labels.columns), self.labels.to_dict())

    def __getitem__(self, groups: np.ndarray) -> GroupedStatistics:
        arrays = (array[:, groups] for array in (self.lows, self.highs, self.sums))
        return GroupedStatistics(self.labels[groups], self.stack[groups], *arrays)

    def recentre(self, layout: GroupStatisticsLayout) -> GroupedStatistics:
        """Replace each group's shifts, which are initially the values of one of its rows, by its rounded means."""
        return replace(self, stack=self.stack.recentre(compute_shiftable_mask(layout.keys, layout.equations.intercept)))

    def get_input_range(self, layout: GroupStatisticsLayout, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's minimum and maximum of the input column `name`."""
        key = layout.get_column_key(name)
        index = layout.range_columns.index(key if key is not None and key in layout.range_columns else name)
        return self.lows[index], self.highs[index]

    def summary(self, layout: GroupStatisticsLayout, group: int, extended: bool) -> SufficientStatistics:
        """Return the statistics of `group`, equal to those of a fit on its rows alone."""
        pooled, grams = layout.equations.statistics, self.stack
        gram = to_precision(grams.gram[:, :, group], extended).copy()
        products = GramMatrix(gram, grams.shift[:, group].copy(), grams.rounding_error[:, group].copy())
        bounds = zip(layout.range_columns, self.lows[:, group].tolist(), self.highs[:, group].tolist(), strict=True)
        value_ranges = {name: ValueRange(low, high) for name, low, high in bounds if low <= high}
        is_nonzero = np.diag(to_float64(gram)) > 0
        indices = [i for i, key in enumerate(pooled.keys) if not key.cell or is_nonzero[i] or key in value_ranges]
        keys = tuple(pooled.keys[i] for i in indices)
        row_count = int(grams.rows[group])
        log_weights, *values = self.sums[:, group].tolist()
        sums = dict(zip(layout.summed, values, strict=True))
        return SufficientStatistics(
            replace(pooled.spec, groups=()),
            keys,
            products.take_columns(np.array(indices)).mirror_upper_triangle(),
            rows=row_count,
            log_weights=log_weights,
            spans={ColumnKey(ONE): ValueRange(1.0, 1.0)}
            | {key: value_ranges[key] for key in keys if key in value_ranges},
            ranges={
                name: ValueRange(*(float(extremes[group]) for extremes in self.get_input_range(layout, name)))
                for name in pooled.ranges
            },
            totals={name: ColumnTotal(row_count, row_count, sums[name, None]) for name in pooled.totals},
            derivative_sums={
                name: {key: sums[name, key] for key in derivative_sums if key in keys}
                for name, derivative_sums in pooled.derivative_sums.items()
            },
        )


def compute_grouped_statistics(
    layout: GroupStatisticsLayout, training: TrainingDataset, extended: bool, only: KeyIndex | None = None
) -> GroupedStatistics:
    """Return the statistics of all groups, or of those with keys in `only`, sorted with numbers before strings."""
    sums = training.map_reduce(partial(_accumulate_batch, layout, extended, only), extended, {})
    total = cast(BufferedAccumulator[GroupedStatistics], sums).compute_total()  # some batch has rows
    return total[argsort_labels(total.labels)]


def compute_group_keys(names: Sequence[str], rows: DesignBatch) -> np.ndarray:
    keys = compute_effect_keys(tuple(names), rows.batch.columns)
    return keys if rows.row_indices is None else keys[rows.row_indices]


def iter_chunks(rows: DesignBatch, width: int, extended: bool) -> Iterator[DesignBatch]:
    chunk_count = math.ceil(rows.row_count * width / _CHUNK_ELEMENTS[extended])
    if chunk_count <= 1:
        yield rows
        return
    step = math.ceil(rows.row_count / chunk_count)
    yield from (rows.take(slice(start, start + step)) for start in range(0, rows.row_count, step))


def _accumulate_batch(
    layout: GroupStatisticsLayout, extended: bool, only: KeyIndex | None, rows: DesignBatch
) -> BufferedAccumulator[GroupedStatistics] | None:
    if only is not None:
        keys = compute_group_keys(layout.equations.design.spec.groups, rows)
        rows = rows.take(np.flatnonzero(only.find_indices(keys) >= 0))
    if not rows.row_count:
        return None
    partials = (
        _compute_chunk_statistics(layout, chunk, extended) for chunk in iter_chunks(rows, len(layout.keys), extended)
    )
    accumulator: BufferedAccumulator[GroupedStatistics] = reduce(
        merge, (BufferedAccumulator([chunk], _count_gram_elements, _merge_grouped_statistics) for chunk in partials)
    )
    return accumulator


def _compute_chunk_statistics(layout: GroupStatisticsLayout, rows: DesignBatch, extended: bool) -> GroupedStatistics:
    spec = layout.equations.design.spec
    grouping = Grouping.from_keys(compute_group_keys(spec.groups, rows))
    _check_size(spec.groups, len(grouping.keys), len(layout.keys))
    columns = build_dense_columns(layout.keys, rows, extended)
    representatives = grouping.find_representative_rows()
    labels = {name: to_labels(rows.batch.columns[name].gather(rows.index[representatives])) for name in spec.groups}

    lows, highs = np.empty((2, len(layout.range_columns), len(representatives)))
    for i, name in enumerate(layout.range_columns):
        low_values = high_values = (
            rows.inputs[name] if isinstance(name, str) else to_float64(columns)[layout.keys.index(name)]
        )
        if isinstance(name, ColumnKey) and name.cell:
            low_values, high_values = (
                np.where(compute_cell_indicator(name, rows), low_values, outside) for outside in (np.inf, -np.inf)
            )
        lows[i] = grouping.reduce_by_group(np.minimum, low_values, np.inf)
        highs[i] = grouping.reduce_by_group(np.maximum, high_values, -np.inf)
    sums = [
        np.zeros(len(representatives)) if summands is None else grouping.totals(summands)
        for summands in _iter_summands(layout, rows)
    ]

    is_shifted = compute_shiftable_mask(layout.keys, spec.intercept)
    shift = np.where(is_shifted[:, None], to_float64(columns).take(representatives, axis=1), 0.0)
    for i in np.flatnonzero(is_shifted).tolist():
        add_to_entries(columns, i, (-shift[i]).take(grouping.codes, mode="clip"))
    gram: Numbers = grouping.products(to_float64(columns), rows.weights)
    if extended:
        gram = _compute_extended_grams(
            grouping.codes, columns, rows.weights, compute_next_power_of_two(np.sqrt(get_diagonals(gram)))
        )
    grams = BatchedGramMatrix.from_sums(gram, shift, np.bincount(grouping.codes))
    if rows.frequency_weights is not None:
        grams = replace(grams, rows=grouping.totals(rows.frequency_weights).astype(np.int64))
    return GroupedStatistics(pl.DataFrame(labels), grams, lows, highs, np.array(sums))


def _iter_summands(layout: GroupStatisticsLayout, rows: DesignBatch) -> Iterator[np.ndarray | None]:
    spec = layout.equations.design.spec
    evaluator = Evaluator(rows.inputs, spec.transform_state)
    yield rows.counts * np.log(rows.get_precision_weights()) if spec.weights else None
    for name, key in layout.summed:
        if key is None:
            yield rows.counts * rows.inputs[name]
        else:
            with np.errstate(all="ignore"):
                derivatives = evaluator.compute_derivative(spec.parts[key.part], name) * compute_cell_indicator(
                    key, rows
                )
            yield derivatives if rows.weights is None else derivatives * rows.weights


def _compute_extended_grams(
    codes: np.ndarray, columns: Numbers, weights: np.ndarray | None, norms: np.ndarray
) -> Numbers:
    """Double-double sums are accurate relative to the largest term, so each group is first scaled by `norms`."""
    column_count, group_count = norms.shape
    columns = scale_by_powers_of_two(columns, 1 / norms[:, codes])
    gram = allocate_zeros((column_count, column_count, group_count), extended=True)
    for i in range(column_count):
        terms = columns[i:] * (columns[i] if weights is None else columns[i] * weights)
        sums = scale_by_powers_of_two(sum_by_group(terms, codes, group_count), norms[i] * norms[i:])
        set_entries(gram, (i, slice(i, None)), sums)
        set_entries(gram, (slice(i, None), i), sums)
    return gram


def _count_gram_elements(sums: GroupedStatistics) -> int:
    return math.prod(sums.stack.gram.shape)


def _merge_grouped_statistics(partials: Sequence[GroupedStatistics]) -> GroupedStatistics:
    if len(partials) == 1:
        return partials[0]
    keys, codes = encode_keys(np.concatenate([partial_sums.keys for partial_sums in partials]))
    first = partials[0]
    group_count = len(keys)
    column_count = len(partials[0].stack.shift)
    _check_size(first.labels.columns, group_count, column_count)
    first_indices = np.empty(group_count, np.intp)
    first_indices[codes[::-1]] = np.arange(len(codes))[::-1]
    shift = np.hstack([partial_sums.stack.shift for partial_sums in partials])[:, first_indices]
    gram = allocate_zeros((column_count, column_count, group_count), first.stack.extended)
    rounding_error = np.zeros((column_count, group_count))
    row_counts = np.zeros(group_count, int)
    lows = np.full((len(first.lows), group_count), np.inf)
    highs = np.full((len(first.lows), group_count), -np.inf)
    sums = np.zeros((len(first.sums), group_count))
    bounds = np.cumsum([len(partial_sums.keys) for partial_sums in partials])
    # Each partial is sorted by key.
    group_indices = [
        slice(None) if len(indices) == group_count else indices for indices in np.split(codes, bounds[:-1])
    ]
    shifted_grams = map_in_threads(
        lambda i: partials[i].stack.apply_shift(shift[:, group_indices[i]]), range(len(partials)), get_cpu_count()
    )
    for part, groups, grams in zip(partials, group_indices, shifted_grams, strict=True):
        add_to_entries(gram, (..., groups), grams.gram)
        rounding_error[:, groups] += grams.rounding_error
        row_counts[groups] += grams.rows
        sums[:, groups] += part.sums
        lows[:, groups] = np.minimum(lows[:, groups], part.lows)
        highs[:, groups] = np.maximum(highs[:, groups], part.highs)
    labels = pl.concat([partial_sums.labels for partial_sums in partials], how="vertical_relaxed")[first_indices]
    return GroupedStatistics(labels, BatchedGramMatrix(gram, shift, rounding_error, row_counts), lows, highs, sums)


def _check_size(names: Sequence[str], group_count: int, column_count: int) -> None:
    if group_count * column_count**2 > MAX_GRAM_ELEMENTS:
        raise DataError(
            f"There are {group_count:,} groups or more in {format_list(map(quote_text, names))}; "
            f"with {column_count - 1:,} columns, the limit is {MAX_GRAM_ELEMENTS // column_count**2:,}. "
            "Use fewer terms, or fit the groups in several parts."
        )
