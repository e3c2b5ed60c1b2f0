"""Tests for omitted interactions among the largest main effects, on a sample of the rows.

The residuals are regressed on each pair's products, controlling for the pair. Heteroskedasticity could also make the
F test significant, so a robust test must agree.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from leastwise.analysis.added_variables import Diagnostic
from leastwise.analysis.residuals import ResidualSample
from leastwise.design.columns import CodedTerm
from leastwise.design.keys import Role
from leastwise.fitting.fit import FitResult
from leastwise.numerics.double_double import to_float64

_MAX_MAIN_EFFECTS = 6
_MAX_PRODUCT_COLUMNS = 30  # columns for one pair
_MIN_ROWS = 5  # of a level, and for each column of a test
_ROBUST_SIGNIFICANCE_LEVEL = 0.01


class TermPair(NamedTuple):
    first: CodedTerm
    second: CodedTerm

    @property
    def columns(self) -> set[str]:
        return self.first.inputs | self.second.inputs


def run_interaction_tests(fit: FitResult, sampled: ResidualSample) -> dict[TermPair, Diagnostic]:
    """The size of each test is the share of RSS that the products would remove, less its expectation under the null."""
    term_inputs = [term.inputs for term in fit.design.terms]
    leading = dict(_select_main_effects(fit, sampled))
    sqrt_weights = np.sqrt(sampled.rows.get_precision_weights())
    parameter_count = np.count_nonzero(fit.predictor.coefficients) + fit.equations.absorbed
    df_resid = sampled.rows.row_count * (1 - parameter_count / fit.equations.rows)
    tests = {}
    for pair in map(TermPair._make, combinations(leading, 2)):
        is_new = not any(pair.columns <= names for names in term_inputs)
        if is_new and (
            test := _test_interaction(
                leading[pair.first], leading[pair.second], sqrt_weights, sampled.residuals, df_resid
            )
        ):
            tests[pair] = test
    return tests


def _select_main_effects(fit: FitResult, sampled: ResidualSample) -> Iterator[tuple[CodedTerm, np.ndarray]]:
    """Yield the main effects with the largest contributions to the predictions, each with its columns."""
    contribution_sizes = np.abs(to_float64(fit.predictor.estimates)) * fit.equations.columns.deviations
    terms = [
        term
        for term in fit.design.terms
        if len(term.factors) == 1
        and term.shape.parts[0].role is not Role.GAP
        and len(term.columns) <= _MAX_PRODUCT_COLUMNS
        and not fit.predictor.left_out[term.columns].all()
    ]
    leading = sorted(terms, key=lambda term: -np.linalg.norm(contribution_sizes[term.columns]))[:_MAX_MAIN_EFFECTS]
    for term in sorted(leading, key=terms.index):
        if term.shape.categories:
            codes = sampled.rows.categories[term.factors[0].text].codes
            counts = np.bincount(codes)
            counts[counts.argmax()] = 0  # the commonest level is the reference
            yield term, (codes[:, None] == np.flatnonzero(counts >= _MIN_ROWS)).astype(float)
        else:
            component_values = np.array([to_float64(sampled.rows.parts[component]) for component in term.shape.parts])
            values = (
                to_float64(fit.predictor.estimates)[term.columns] @ component_values
                if term.splines
                else component_values[0]
            )
            yield term, ((values - values.mean()) / (values.std() or 1.0))[:, None]


def _test_interaction(
    a: np.ndarray, b: np.ndarray, sqrt_weights: np.ndarray, residuals: np.ndarray, df_resid: float
) -> Diagnostic | None:
    from scipy.special import fdtrc

    width = a.shape[1] * b.shape[1]
    if not 0 < width <= min(_MAX_PRODUCT_COLUMNS, df_resid / _MIN_ROWS):
        return None
    main_effect_basis = _orthonormalize_columns(
        np.column_stack([np.ones(len(a)), a, b]) * sqrt_weights[:, None], least=1e-9 * sqrt_weights @ sqrt_weights
    )
    products = (a[:, :, None] * b[:, None, :]).reshape(len(a), width) * sqrt_weights[:, None]
    product_basis = _orthonormalize_columns(
        products - main_effect_basis @ (main_effect_basis.T @ products), least=1e-9 * sqrt_weights @ sqrt_weights
    )
    residuals = residuals * sqrt_weights
    rotated_residuals, df = residuals @ product_basis, product_basis.shape[1]
    explained, rss = rotated_residuals @ rotated_residuals, residuals @ residuals
    if not df or not rss > 0:
        return None
    statistic = explained / df / (max(rss - explained, 1e-15 * rss) / (df_resid - df))
    p = fdtrc(df, df_resid - df, statistic)
    if p < _ROBUST_SIGNIFICANCE_LEVEL:
        one_minus_leverage = np.maximum(1 - (main_effect_basis**2).sum(axis=1) - (product_basis**2).sum(axis=1), 1e-6)
        scores = product_basis * ((residuals - product_basis @ rotated_residuals) / one_minus_leverage)[:, None]
        wald = rotated_residuals @ np.linalg.lstsq(scores.T @ scores, rotated_residuals)[0]
        if fdtrc(df, df_resid - df, wald / df) > _ROBUST_SIGNIFICANCE_LEVEL:
            p = 1.0
    return Diagnostic(statistic, p, max(explained / rss - df / df_resid, 0.0), df)


def _orthonormalize_columns(matrix: np.ndarray, least: float) -> np.ndarray:
    """Return an orthonormal basis of the columns, without directions whose sum of squares is below `least`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    is_retained = eigenvalues > least
    return matrix @ (eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained]))
