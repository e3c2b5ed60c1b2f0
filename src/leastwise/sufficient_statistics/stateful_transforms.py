"""The passes that fit the state of stateful transforms, before the sufficient statistics are accumulated.

center() and scale() need a mean and a divisor, spline() its knots, and pool() the most frequent levels. With
missing="typical", each numeric column needs its median.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from leastwise.design.components import evaluate_components
from leastwise.design.keys import NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import RowLabeller, select_usable_rows
from leastwise.formula.categories import get_pool_size
from leastwise.formula.functions import FUNCTIONS, get_function
from leastwise.formula.splines import SplineCall
from leastwise.formula.tree import Expr
from leastwise.numerics.accumulators import BufferedAccumulator
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.quantiles import SKETCH_BIN_COUNT, QuantileSketch
from leastwise.numerics.weighted_moments import WeightedMoments
from leastwise.sources.batch import Batch, RescanHint
from leastwise.sources.dataset import Dataset

MAX_EXACT_VALUES = 4_000_000  # distinct values, over all the sketches of a pass
_MIN_KNOT_SPACING = 1e-12  # as a fraction of the range of the knots

type _TransformStatistics = WeightedMoments | QuantileSketch | BufferedAccumulator[pl.DataFrame]


def fit_stateful_transforms(spec: ModelSpec, dataset: Dataset, row_filter: RowLabeller | None = None) -> ModelSpec:
    """Return `spec` with its transform state fitted. Takes one pass for each level of nesting of the calls."""
    while ready := _find_ready_transforms(spec):
        # For in-memory data, the capacity is large enough for exact quantiles.
        capacity = 2 * (dataset.row_count or 0) if dataset.is_in_memory else 0
        capacity = max(capacity, MAX_EXACT_VALUES // len(ready), 4 * SKETCH_BIN_COUNT)
        statistics_by_call = dataset.map_reduce(
            replace(spec.build_request(), rescan_hint=RescanHint.SURELY),
            partial(_compute_transform_statistics, spec, ready, row_filter, capacity),
        )
        transform_state = dict(spec.transform_state)
        pools = dict(spec.pools)
        sketched = set(spec.approximate_splines)
        for text, statistics in statistics_by_call.items():
            if isinstance(statistics, BufferedAccumulator):
                pools[text] = _select_most_frequent(statistics.compute_total(), get_pool_size(ready[text]))
            elif isinstance(statistics, WeightedMoments):
                transform_state[text] = _compute_centre_and_scale(ready[text], statistics)
            elif ready[text].op == "column":
                transform_state[text] = (
                    float(statistics.quantiles(np.array(0.5))) if len(statistics.get_unique_values()) else 0.0,
                )
            else:
                transform_state[text] = _compute_knots(SplineCall.from_expr(ready[text]), statistics)
                if not statistics.is_exact:
                    sketched.add(text)
        spec = replace(spec, transform_state=transform_state, pools=pools, approximate_splines=tuple(sorted(sketched)))
        spec.check_width({})
    return spec


def _find_ready_transforms(spec: ModelSpec) -> dict[str, Expr]:
    """Return the unfitted stateful calls that contain no other unfitted call."""
    unfitted = {}
    for expr in spec.expressions:
        for node in expr.walk():
            function = get_function(node)
            is_stateful = function.is_stateful if function else node.op in ("spline", "pool")
            if is_stateful and node.text not in spec.transform_state and node.text not in spec.pools:
                unfitted[node.text] = node
    ready = {
        text: call
        for text, call in unfitted.items()
        if not any(expression.text in unfitted for expression in call.args[0].walk())
    }
    if spec.missing == "typical":
        columns = (spec.column(name) for name in spec.numeric_inputs if spec.is_imputed(name))
        ready |= {expression.text: expression for expression in columns if expression.text not in spec.transform_state}
    return ready


def _compute_transform_statistics(
    spec: ModelSpec, calls: Mapping[str, Expr], row_filter: RowLabeller | None, capacity: int, batch: Batch
) -> dict[str, _TransformStatistics]:
    rows = select_usable_rows(spec, batch).rows
    if row_filter is not None:
        rows = rows.take(np.flatnonzero(row_filter(rows)))
    statistics: dict[str, _TransformStatistics] = {}
    for text, call in calls.items():
        if call.op == "pool":
            statistics[text] = _count_levels(rows, text)
            continue
        argument = call if call.op == "column" else call.args[0]
        call_rows = replace(rows, inputs={name: rows.inputs[name] for name in call.columns}, categories={})
        if (missing_mask := np.isnan(np.array(list(call_rows.inputs.values()))).any(axis=0)).any():
            call_rows = call_rows.take(np.flatnonzero(~missing_mask))
        values = to_float64(
            evaluate_components(call_rows, spec, {NumericComponent.from_expr(argument): argument}).parts[
                NumericComponent.from_expr(argument)
            ]
        )
        statistics[text] = (
            WeightedMoments.from_values(values, call_rows.frequency_weights)
            if get_function(call)
            else QuantileSketch.from_values(values, call_rows.frequency_weights, capacity)
        )
    return statistics


def _compute_centre_and_scale(call: Expr, moments: WeightedMoments) -> tuple[float, float]:
    if not FUNCTIONS[call.op].scales or not moments.squares:
        return moments.mean, 1.0
    return moments.mean, math.sqrt(moments.squares / (moments.weight - 1))


def _compute_knots(call: SplineCall, sketch: QuantileSketch) -> tuple[float, ...]:
    distinct = sketch.get_unique_values()
    if len(distinct) < 2:  # its only column is constant, and is dropped like any constant column
        low = float(distinct[0]) if len(distinct) else 0.0
        return low, low + max(abs(low), 1.0)
    low = distinct[0]
    high = distinct[-1]
    probabilities = np.linspace(0, 1, call.pieces + 1)
    if call.inner_knots is not None:
        knots = np.array([low, *(knot for knot in call.inner_knots if low < knot < high), high])
    elif len(distinct) <= len(probabilities):
        knots = distinct
    else:
        knots = sketch.quantiles(probabilities)
        if not np.all(np.diff(knots) > 0):  # ties, such as many zeros
            knots = np.quantile(distinct, probabilities)
    is_separated = np.diff(knots, prepend=-np.inf) > _MIN_KNOT_SPACING * (high - low)
    return tuple(knots[is_separated].tolist())


def _count_levels(rows: DesignBatch, text: str) -> BufferedAccumulator[pl.DataFrame]:
    coded = rows.categories[text]
    counts = np.bincount(coded.codes, rows.frequency_weights, len(coded.levels) + 1)[:-1].astype(float)
    return BufferedAccumulator(
        [pl.DataFrame({"level": coded.levels, "rows": counts}).filter(counts > 0)], len, _merge_level_counts
    )


def _merge_level_counts(partials: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(partials).group_by("level").sum()


def _select_most_frequent(counts: pl.DataFrame, size: int) -> tuple[str, ...]:
    return tuple(counts.sort("rows", "level", descending=[True, False])["level"].head(size))
