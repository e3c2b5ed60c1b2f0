"""The pass that accumulates sufficient statistics, for all the rows or for each fold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leastwise.design.keys import TARGET
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import RowCounts, RowLabeller, build_training_rows
from leastwise.errors import DataError
from leastwise.sources.batch import Batch, RescanHint
from leastwise.sources.dataset import Dataset, ValueRange
from leastwise.sufficient_statistics.kernel import compute_batch_statistics
from leastwise.sufficient_statistics.moments import SufficientStatistics

MAX_MAGNITUDE = 1e120  # beyond it, and below its reciprocal, squares leave the range of float64
_MAX_TOTAL_WEIGHT = 1e50

StatisticsByLabel = dict[int, SufficientStatistics]


class AccumulationResult(NamedTuple):
    row_counts: RowCounts
    summaries: tuple[StatisticsByLabel, ...]  # for each labeller


def compute_sufficient_statistics(
    spec: ModelSpec,
    dataset: Dataset,
    extended: bool,
    labellers: Sequence[RowLabeller | None] = (None,),
    copies: int = 1,
    again: RescanHint = RescanHint.MAYBE,
) -> AccumulationResult:
    """Read `dataset` once. Each of `labellers` partitions the rows; None gives every row the label 0."""
    spec.check_width({}, copies)

    def compute_label_statistics(rows: DesignBatch, labeller: RowLabeller | None) -> StatisticsByLabel:
        groups = [(0, rows)] if labeller is None else rows.iterate_groups(labeller(rows))
        return {label: compute_batch_statistics(spec, label_rows, extended, copies) for label, label_rows in groups}

    def accumulate_batch(batch: Batch, assume_finite: bool) -> AccumulationResult:
        rows, row_counts = build_training_rows(spec, batch, extended, assume_finite=assume_finite)
        labelled_statistics = tuple(compute_label_statistics(rows, labeller) for labeller in labellers)
        for statistics in labelled_statistics[0].values():
            if not np.isfinite(statistics.products.rounding_error).all():
                raise _build_range_error(statistics)
        return AccumulationResult(row_counts, labelled_statistics)

    def map_batch(batch: Batch) -> AccumulationResult:
        try:
            return accumulate_batch(batch, assume_finite=True)
        except DataError:  # the cause may be a missing value, or a row that is dropped for having one
            return accumulate_batch(batch, assume_finite=False)

    return dataset.map_reduce(replace(spec.build_request(), rescan_hint=again), map_batch)


def check_magnitudes(statistics: SufficientStatistics) -> None:
    is_out_of_range = any(_is_out_of_range(value_range) for _, value_range in _list_named_ranges(statistics))
    if is_out_of_range or not 1 / _MAX_TOTAL_WEIGHT < statistics.weight < _MAX_TOTAL_WEIGHT:
        raise _build_range_error(statistics)


def _list_named_ranges(statistics: SufficientStatistics) -> list[tuple[str, ValueRange]]:
    spec = statistics.spec
    value_ranges = [
        (spec.response.label if key.part == TARGET else key.part.text, value_range)
        for key, value_range in statistics.spans.items()
    ]
    return value_ranges + [(name, statistics.ranges[name]) for name in spec.numeric_inputs]


def _is_out_of_range(value_range: ValueRange) -> bool:
    return value_range.size > MAX_MAGNITUDE or 0 < value_range.size < 1 / MAX_MAGNITUDE


def _build_range_error(statistics: SufficientStatistics) -> DataError:
    for name, value_range in _list_named_ranges(statistics):
        if math.isnan(value_range.low) or math.isnan(value_range.high) or value_range.size == math.inf:
            return DataError(f"Column {name!r} holds NaN or infinity. Remove those rows, or fill them in.")
        if _is_out_of_range(value_range):
            return DataError(
                f"{name} reaches {value_range.size:.3g}, outside the limits of 1e-120 and 1e+120. Change its units."
            )
    weights = statistics.spec.weights
    return DataError(f"The weights in {weights!r} add up to {statistics.weight:.3g}. Divide them by their mean.")
