"""A fast test of whether splines and interactions would clearly improve a linear model."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from leastwise.analysis.row_sample import RowSample
from leastwise.design.selection import build_training_rows
from leastwise.fitting.fit import FitResult
from leastwise.formatting import format_percent
from leastwise.formula.splines import build_spline_basis
from leastwise.numerics.double_double import to_float64

_SPLINE_TERM_COUNT, _INTERACTION_TERM_COUNT = 8, 5  # of the leading terms
_SPLINE_DF = 4
_MIN_ROWS = 100
_MIN_GAIN, _MIN_T_STATISTIC = 0.1, 3.0


def suggest_auto_model(fit: FitResult, sample: RowSample | None) -> list[str]:
    """Regress the sample's residuals on a few splines and products, and suggest `auto` if leave-one-out error falls."""
    spec, predictor = fit.equations.statistics.spec, fit.predictor
    is_plain = not (spec.clusters or spec.timeline or spec.weights or spec.frequencies)
    if sample is None or not is_plain or not predictor.rss:
        return []
    batch = sample.batch()
    column_types = {
        name: "number" if column_type == "code" and batch.columns[name].dtype.is_float() else column_type
        for name, column_type in spec.column_types.items()
    }
    batch = replace(batch, columns={name: batch.columns[name] for name in column_types})
    rows = build_training_rows(
        replace(spec, column_types=column_types), batch, predictor.extended, fit.design.fills
    ).rows
    if rows.row_count < _MIN_ROWS:
        return []

    residuals = np.zeros(rows.row_count)
    estimates = to_float64(predictor.estimates)
    contributions = np.zeros((len(fit.design.terms), rows.row_count))
    term_coefficients = np.zeros((len(fit.design.terms), len(estimates)))
    for coefficient_row, term in zip(term_coefficients, fit.design.terms, strict=True):
        coefficient_row[term.columns] = estimates[term.columns]
    for residual_block in predictor.iter_residual_blocks(rows):
        residuals[residual_block.span] = residual_block.residuals
        contributions[:, residual_block.span] = to_float64(
            predictor.multiply_rows(predictor.layout.reorder_columns(term_coefficients), residual_block.block)
        )
    leading = [
        (contributions[i] - contributions[i].mean()) / contributions[i].std()
        for i in np.argsort(-contributions.std(axis=1))[:_SPLINE_TERM_COUNT]
        if contributions[i].std()
    ]
    products = [a * b for a, b in combinations(leading[:_INTERACTION_TERM_COUNT], 2)]
    columns = np.vstack([np.ones(rows.row_count), *map(_compute_spline_basis, leading), *products]).T

    squared_residuals = residuals**2
    squared_loo_errors = _compute_loo_errors(columns, residuals) ** 2
    gain = 1 - np.sqrt(squared_loo_errors.sum() / squared_residuals.sum())
    gains = squared_residuals - squared_loo_errors
    if not (gain >= _MIN_GAIN and gains.mean() * np.sqrt(len(gains)) > _MIN_T_STATISTIC * gains.std()):
        return []
    return [
        f"Curves and interactions would cut the error by about {format_percent(gain, 1)} or more. To have them "
        "chosen, add --auto (in Python, auto=True)."
    ]


def _compute_spline_basis(values: np.ndarray) -> np.ndarray:
    knots = np.unique(np.quantile(values, np.linspace(0, 1, _SPLINE_DF + 1)).round(6))
    return build_spline_basis(tuple(knots.tolist())).values(values)


def _compute_loo_errors(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return leave-one-out errors. A small ridge penalty bounds them for rows with leverage near 1."""
    gram = columns.T @ columns + np.eye(columns.shape[1])
    pseudoinverse = np.linalg.solve(gram, columns.T)
    return (target - columns @ (pseudoinverse @ target)) / (1 - np.einsum("ij,ji->i", columns, pseudoinverse))
