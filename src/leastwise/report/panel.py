"""Model data for the what-if panel's JavaScript, which must reproduce `predict`."""

from collections.abc import Mapping, Sequence

import numpy as np

from leastwise.design.keys import OFFSET, ColumnKey, NumericComponent, is_indicator
from leastwise.fitting.bounds import TargetBounds
from leastwise.fitting.fit import FitResult
from leastwise.fitting.smearing import build_target_mean_expr
from leastwise.fitting.statistics import compute_fit_statistics
from leastwise.fitting.tables import to_finite_or_none
from leastwise.formatting import escape_unprintable
from leastwise.formula.categories import format_bin_labels, get_breaks
from leastwise.formula.evaluate import TransformState, invert_response
from leastwise.formula.functions import FUNCTIONS, MAX_OPERAND
from leastwise.formula.splines import build_spline_basis
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.report.scenario import Row, get_level_weights, rank_columns
from leastwise.results.inference import Inference

type Json = "str | float | bool | Sequence[Json] | Mapping[str, Json] | None"
_MAX_INTERVAL_COLUMNS = 400  # the embedded matrices grow quadratically with the column count


def render_function_table() -> str:
    """Return the functions of formulas as JavaScript, for arithmetic.js."""
    rows = []
    for name, function in FUNCTIONS.items():
        limit = MAX_OPERAND if function.bounded else "Infinity"
        rows.append(f'  "{name}": {{ limit: {limit}, value: {function.javascript} }},\n')
    return f"const FUNCTIONS = {{\n{''.join(rows)}}};"


def serialize_expression(expr: Expr, transform_state: TransformState) -> Json:
    if expr.op == "column":
        return {"column": expr.value, "median": transform_state.get(expr.text, [None])[0]}
    if expr.op == "piece":
        (spline,) = expr.args
        return {
            "spline": spline.text,
            "piece": int(expr.number),
            "args": [serialize_expression(spline.args[0], transform_state)],
        }
    if expr.op == "number":
        return {"number": expr.number}
    args = [serialize_expression(arg, {} if is_indicator(expr) else transform_state) for arg in expr.args]
    return {
        "call": expr.op,
        "args": args,
        "learnt": transform_state[expr.text] if FUNCTIONS[expr.op].is_stateful else [],
    }


def _serialize_spline(knots: tuple[float, ...]) -> Json:
    basis = build_spline_basis(knots)
    cubics = basis.cubics.c.T.tolist()  # per basis function and knot interval, in descending powers
    return {"low": basis.low, "width": basis.width, "starts": basis.cubics.x[:-1].tolist(), "cubics": cubics}


def _serialize_category(factor: Expr, transform_state: TransformState) -> Json:
    if factor.op != "cut":
        return {"name": factor.columns[0], "lower": factor.ignores_case}
    return {
        "subject": serialize_expression(factor.args[0], transform_state),
        "breaks": get_breaks(factor),
        "bins": format_bin_labels(get_breaks(factor)),
    }


def build_panel_data(fit: FitResult, typical_values: Row, level: float) -> Json:
    predictor, design, spec = fit.predictor, fit.design, fit.design.spec
    components = list(spec.parts)
    bounds = TargetBounds.from_equations(fit.equations)
    component_indices = {component: i for i, component in enumerate(components)}
    shifts = fit.equations.columns.shift.tolist()
    shifted_coefficients = to_float64(predictor.shifted_coefficients).tolist()
    redundant = [design.names[i] for i in np.flatnonzero(predictor.left_out)]
    calibrated_margins = _compute_calibrated_margins(fit, level)
    inference = None if spec.effects or calibrated_margins else fit.inference
    return {
        "inputs": [_serialize_input(fit, name, typical_values[name]) for name in rank_columns(fit)],
        "parts": [
            {
                "tree": serialize_expression(spec.parts[component], spec.transform_state),
                "fill": design.fills.get(component),
            }
            for component in components
        ],
        "splines": {spline.text: _serialize_spline(spec.transform_state[spline.text]) for spline in spec.splines},
        "categories": {
            text: _serialize_category(factor, spec.transform_state) for text, factor in spec.categories.items()
        },
        "levels": design.levels,
        "standIn": spec.fill_statistic,
        "columns": [
            {"part": component_indices.get(key.part), "cell": key.cell, "shift": shift}
            for key, shift in zip(design.keys, shifts, strict=True)
        ],
        "slopes": shifted_coefficients,
        "shift": fit.equations.target.shift,
        "offset": component_indices.get(OFFSET),
        "limits": predictor.limits,
        "lift": predictor.log_bias_correction or 0.0,
        "relations": [
            {"name": escape_unprintable(name), "multiples": multiples, "tolerance": float(tolerance)}
            for name, multiples, tolerance in zip(
                redundant, _serialize_matrix(to_float64(predictor.null_space)), predictor.tolerances, strict=True
            )
        ],
        "undo": serialize_expression(invert_response(spec.response).inverse_expr, spec.transform_state),
        "mean": serialize_expression(build_target_mean_expr(fit), {})
        if fit.smearing and fit.smearing.is_reliable
        else None,
        "miss": compute_fit_statistics(fit).rmse,
        "bounds": [to_finite_or_none(bounds.low), to_finite_or_none(bounds.high)],
        "interval": _serialize_inference(inference, level) if inference else None,
        "calibrated": calibrated_margins,
        "level": f"{100 * level:g}%",
    }


def _serialize_input(fit: FitResult, name: str, value: float | str) -> Json:
    levels = list(get_level_weights(fit, name))
    return {
        "name": name,
        "label": escape_unprintable(name),
        "kind": fit.design.spec.column_types[name],
        "value": value,
        "levels": levels,
        "range": None if levels else [to_finite_or_none(end) for end in fit.equations.statistics.ranges[name]],
        "relation": _find_relation_index(fit, name),
    }


def _find_relation_index(fit: FitResult, name: str) -> int | None:
    """If column `name` is redundant, return the index of the null-space vector that the panel derives it from."""
    if name in fit.equations.statistics.spec.bare_predictors and not fit.design.spec.effects:
        key = ColumnKey(NumericComponent.from_expr(fit.design.spec.column(name)))
        for relation_index, column_index in enumerate(np.flatnonzero(fit.predictor.left_out)):
            if fit.design.keys[column_index] == key and fit.equations.columns.deviations[column_index]:
                return relation_index
    return None


def _compute_calibrated_margins(fit: FitResult, level: float) -> Json:
    if fit.gaussian_inference or fit.predictor.quantile or fit.calibration is None or fit.design.spec.weights:
        return None
    return [margins.tolist() for margins in fit.calibration.compute_interval_offsets(level)]


def _serialize_inference(inference: Inference, level: float) -> Json:
    predictor, covariance = inference.predictor, inference.covariance
    if not inference.df_resid or len(predictor.design.names) > _MAX_INTERVAL_COLUMNS:
        return None
    return {
        "inverse": _serialize_matrix(to_float64(predictor.equations.factor.inverse), 17 if predictor.extended else 11),
        "matrix": None if covariance.matrix is None else _serialize_matrix(np.tril(covariance.matrix), 11),
        "heavy": [] if covariance.high_leverage_scores is None else _serialize_matrix(covariance.high_leverage_scores),
        "blind": []
        if covariance.inestimable_directions is None
        else _serialize_matrix(covariance.inestimable_directions),
        "variance": inference.sigma**2,
        "critical": inference.compute_critical_value(level),
        "weighted": bool(predictor.design.spec.weights or predictor.loss),
        "of": "mean" if predictor.quantile is None else "quantile",
    }


def _serialize_matrix(matrix: np.ndarray, digits: int = 17) -> list[list[float]]:
    return [[float(f"{value:.{digits}g}") for value in np.trim_zeros(row, "b")] for row in matrix]
