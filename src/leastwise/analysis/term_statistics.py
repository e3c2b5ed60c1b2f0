"""Tables with a row for each term: analysis of variance, variance inflation, importance.

In the factor's orthonormal basis, what a term adds to a model is a subspace, and its sum of squares is the squared
length of the target's projection on that. So no smaller model is ever fitted.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from leastwise.analysis.averages import build_averaged_contrasts, is_crossed
from leastwise.analysis.shares import compute_r2_shares, require_shares
from leastwise.design.columns import CodedTerm
from leastwise.errors import require_choice
from leastwise.fitting.fit import FitResult
from leastwise.fitting.tables import build_nullable_table
from leastwise.numerics.double_double import to_float64
from leastwise.results.inference import FTest, Inference
from leastwise.sufficient_statistics.normal_equations import NormalEquations


def compute_anova(fit: FitResult, anova_type: int) -> pl.DataFrame:
    """Type 1 adds the terms in order, as R's anova. Type 2 tests each after all that do not contain it, and type 3
    after all the others in sum-to-zero coding, as car's Anova."""
    require_choice("type", anova_type, (1, 2, 3))
    inference = fit.require_least_squares("An analysis of variance")
    equations = fit.equations
    require_shares(fit)
    null_space = equations.dependencies
    df, squares, tests = [], [], []
    for term in fit.design.terms:
        if anova_type == 1:
            basis = _build_sequential_basis(equations, term)
        elif anova_type == 3 and is_crossed(fit.design, term):
            basis = np.linalg.qr(
                inference.compute_contrast_directions(build_averaged_contrasts(fit.predictor, term)).T
            ).Q.T
        else:
            basis = (
                _build_type2_basis(inference, term, null_space)
                if anova_type == 2
                else _build_dropped_basis(inference, list(term.columns), null_space)
            )
        values = basis @ equations.factor.rotated_target
        df.append(len(values))
        squares.append(float(values @ values) if len(values) else np.nan)
        tests.append(inference.compute_wald_test(basis, values))
    tests.append(FTest())
    return build_nullable_table(
        term=[*_get_term_labels(fit), "Residuals"],
        df=np.array([*df, inference.df_resid]),
        ss=np.array([*squares, fit.predictor.rss]),
        f=np.array([test.f for test in tests]),
        p=np.array([test.p for test in tests]),
    )


def _build_sequential_basis(equations: NormalEquations, term: CodedTerm) -> np.ndarray:
    """The basis was built in the order of the columns, so each kept column has its own basis vector."""
    kept = equations.factor.kept
    return np.eye(kept[term.columns].sum(), equations.factor.rank, k=kept[: term.columns.start].sum())


def _build_type2_basis(inference: Inference, term: CodedTerm, null_space: np.ndarray) -> np.ndarray:
    containing = [
        other
        for other in inference.predictor.design.terms
        if len(other.factors) > 1 and set(term.factors) < set(other.factors)
    ]
    containing_columns = [column for other in containing for column in other.columns]
    containing_basis = _build_dropped_basis(inference, containing_columns, null_space)
    joint_basis = _build_dropped_basis(inference, [*containing_columns, *term.columns], null_space)
    if not len(containing_basis):
        return joint_basis
    complement = joint_basis - joint_basis @ containing_basis.T @ containing_basis
    return np.linalg.svd(complement, full_matrices=False).Vh[: len(joint_basis) - len(containing_basis)]


def _build_dropped_basis(inference: Inference, columns: list[int], null_space: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the subspace that the model loses without `columns`."""
    equations, directions = inference.predictor.equations, inference.directions[columns]
    if null_space[:, columns].any():
        # Aliased columns can replace some of them: only the estimable combinations are lost.
        _, singular_values, combinations = np.linalg.svd(null_space[:, columns])
        estimable = combinations[np.count_nonzero(singular_values > 1e-7) :]
        directions = estimable @ (directions * equations.standard_scales[columns, None])
    else:
        directions = directions[equations.factor.kept[columns]]
    return np.linalg.qr(directions.T).Q.T


def compute_vif(fit: FitResult) -> pl.DataFrame:
    """Fox and Monette's generalised inflation, det(X'X) det((X'X)⁻¹) over a term's centred columns, as car's vif."""
    equations = _add_intercept(fit.equations)
    kept = equations.factor.kept
    slope_columns = np.flatnonzero(kept)[equations.design.slopes]
    log_inflations = np.full(len(fit.design.terms), np.nan)
    df = np.zeros(len(fit.design.terms), int)
    for i, term in enumerate(equations.design.terms):
        if columns := [column for column in term.columns if kept[column]]:
            df[i] = len(columns)
            if 2 * len(columns) > len(slope_columns):  # the complement has the same GVIF and is smaller
                columns = np.setdiff1d(slope_columns, columns).tolist()
            log_inflations[i] = _compute_log_inflation(equations, columns)
    with np.errstate(over="ignore"):
        return build_nullable_table(
            term=_get_term_labels(fit),
            vif=np.exp(log_inflations),
            df=df,
            se_inflation=np.exp(log_inflations / (2 * np.maximum(df, 1))),
        )


def _add_intercept(equations: NormalEquations) -> NormalEquations:
    """Columns that share only a mean far from 0 are not collinear, so they are centred whatever the model."""
    if equations.intercept:
        return equations
    statistics = replace(equations.statistics, spec=replace(equations.statistics.spec, intercept=True))
    chosen = {term.factors for term in equations.design.terms}
    return NormalEquations.from_statistics(
        statistics,
        [
            i
            for i, term in enumerate(NormalEquations.from_statistics(statistics).design.terms)
            if term.factors in chosen
        ],
    )


def _compute_log_inflation(equations: NormalEquations, columns: Sequence[int]) -> float:
    centred = equations.factor.upper[equations.design.slopes, columns]
    dual = to_float64(equations.factor.inverse)[:, columns]
    triangles = (np.linalg.qr(matrix, mode="r") for matrix in (centred, dual))
    return 2 * sum(float(np.log(np.abs(np.diag(triangle))).sum()) for triangle in triangles)


def standardize_coefficients(fit: FitResult) -> pl.DataFrame:
    """Each coefficient in standard deviations of the target for one standard deviation of its column."""
    equations, slopes = fit.equations, fit.design.slopes
    scaled = fit.predictor.coefficients * equations.columns.deviations / (equations.target.deviation or np.nan)
    return build_nullable_table(term=pl.Series(fit.design.names[slopes], dtype=pl.String), standardized=scaled[slopes])


def compute_importance(fit: FitResult) -> pl.DataFrame:
    """Each term's `share` of R² and the R² that is `unique` to it: its type 2 sum of squares over the total."""
    unique = np.full(len(fit.design.terms), np.nan)
    if fit.least_squares:
        squares = compute_anova(fit, 2)["ss"].head(len(unique)).to_numpy()
        unique = squares / (fit.equations.weight * fit.equations.baseline**2 or np.nan)
    return build_nullable_table(term=_get_term_labels(fit), share=compute_r2_shares(fit), unique=unique)


def _get_term_labels(fit: FitResult) -> pl.Series:
    return pl.Series([term.label for term in fit.design.terms], dtype=pl.String)
