"""A batch's sufficient statistics other than its Gram matrix: ranges, totals and derivative sums."""

from collections.abc import Mapping, Sequence

import numpy as np

from leastwise.design.keys import ONE, TARGET, ColumnKey, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.formula.evaluate import Evaluator
from leastwise.numerics.double_double import Numbers, to_float64
from leastwise.sources.dataset import ValueRange
from leastwise.sufficient_statistics.crossings import Crossing
from leastwise.sufficient_statistics.moments import ColumnTotal


def compute_component_ranges(
    spec: ModelSpec, rows: DesignBatch, crossings: Sequence[Crossing]
) -> dict[ColumnKey, ValueRange]:
    """Return the ranges that the dense blocks do not give: those that exclude imputed values, and those by cell."""
    value_ranges = {}
    for component in spec.missing_indicators:
        value_ranges[ColumnKey(component)] = ValueRange.from_values(
            _mask_imputed_rows(spec, rows, component, rows.parts[component], np.nan)
        )
    for crossing in crossings:
        for component in spec.parts.keys() & set(crossing.parts):
            low = np.full(len(crossing.cells), np.inf)
            high = np.full(len(crossing.cells), -np.inf)
            np.minimum.at(low, crossing.codes, _mask_imputed_rows(spec, rows, component, rows.parts[component], np.inf))
            np.maximum.at(
                high, crossing.codes, _mask_imputed_rows(spec, rows, component, rows.parts[component], -np.inf)
            )
            for cell, minimum, maximum in zip(crossing.cells, low.tolist(), high.tolist(), strict=True):
                value_ranges[ColumnKey(component, cell)] = ValueRange(minimum, maximum)
    return value_ranges


def compute_input_ranges(
    spec: ModelSpec, rows: DesignBatch, spans: Mapping[ColumnKey, ValueRange]
) -> dict[str, ValueRange]:
    """Return the range of each numeric input column, reusing `spans` for those that are components themselves."""
    components = spec.parts if spec.offsets else {**spec.parts, TARGET: spec.response}
    known = {
        expr.value: spans[ColumnKey(component)]
        for component, expr in components.items()
        if expr.op == "column" and ColumnKey(component) in spans
    }
    names = (*spec.numeric_inputs, *spec.response.columns)
    return {name: known[name] if name in known else ValueRange.from_values(rows.inputs[name]) for name in names}


def compute_input_totals(spec: ModelSpec, rows: DesignBatch) -> dict[str, ColumnTotal]:
    """Return totals for means and curves. Unweighted columns that are components are in the Gram matrix already."""
    if not spec.categories and not spec.splines:
        return {}
    identity_columns = {expr.value for expr in spec.parts.values() if expr.op == "column"}
    summed = set() if spec.weights else identity_columns
    totals = {}
    for name in spec.numeric_inputs:
        if name not in summed:
            values = rows.inputs[name]
            present = ~np.isnan(values) * (1.0 if rows.frequency_weights is None else rows.frequency_weights)
            totals[name] = ColumnTotal(rows.total, int(present.sum()), float(present @ np.nan_to_num(values)))
    return totals


def compute_derivative_sums(
    spec: ModelSpec, rows: DesignBatch, crossings: Sequence[Crossing]
) -> dict[str, dict[ColumnKey, float]]:
    """Sum each column's derivatives, so that average marginal effects can be computed without the rows.

    An untransformed column's derivative is always 1, so it is not summed. With imputation, the entry of the constant is
    the total weight of the non-missing rows.
    """
    evaluator = Evaluator(rows.inputs, spec.transform_state)
    derivative_sums: dict[str, dict[ColumnKey, float]] = {}
    if spec.imputes:
        for name in spec.numeric_inputs:
            present = ~np.isnan(rows.inputs[name])
            derivative_sums[name] = {
                ColumnKey(ONE): float(present.sum() if rows.weights is None else rows.weights @ present)
            }
    for component, expr in spec.parts.items():
        component_crossings = [crossing for crossing in crossings if component in crossing.parts]
        if expr.op == "column" and not component_crossings:
            continue
        weights = np.ones(rows.row_count) if rows.weights is None else rows.weights
        for name in expr.columns:
            derivatives = _mask_imputed_rows(
                spec, rows, component, evaluator.compute_derivative(expr, name) * weights, 0.0
            )
            column_sums = derivative_sums.setdefault(name, {})
            if component in spec.dense_components:
                column_sums[ColumnKey(component)] = float(derivatives.sum())
            for crossing in component_crossings:
                sums = np.bincount(crossing.codes, derivatives).tolist()
                column_sums |= {
                    ColumnKey(component, cell): total for cell, total in zip(crossing.cells, sums, strict=True)
                }
    return derivative_sums


def _mask_imputed_rows(
    spec: ModelSpec, rows: DesignBatch, component: NumericComponent, values: Numbers, fill_value: float
) -> np.ndarray:
    """Return `values`, with `fill_value` in the rows where `component` was imputed."""
    missing_indicator = spec.missing_indicators.get(component)
    if missing_indicator is None or missing_indicator not in rows.parts:
        return to_float64(values)
    return np.where(to_float64(rows.parts[missing_indicator]), fill_value, to_float64(values))
