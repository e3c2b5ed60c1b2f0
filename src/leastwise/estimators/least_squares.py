"""Ordinary and weighted least squares, from the Cholesky factor of the normal equations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from leastwise.covariance import compute_inference
from leastwise.design.keys import ONE
from leastwise.errors import TooFewRows, require
from leastwise.estimators.base import Estimator, EstimatorResult, FitContext, declare_setting
from leastwise.estimators.constraints import Bound, ColumnBounds, format_bound_notes, solve_bounded, validate_bounds
from leastwise.formatting import format_count, format_list
from leastwise.numerics.double_double import Numbers, set_entries, to_float64
from leastwise.numerics.factor import RANK_TOLERANCE
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.normal_equations import NormalEquations


@dataclass(frozen=True)
class Unpenalised(Estimator):
    """An estimator that uses the Cholesky factor, and so drops collinear columns."""

    name: ClassVar[str] = "Least squares"

    def validate_equations(self, equations: NormalEquations) -> None:
        column_count = int(np.count_nonzero(equations.columns.sizes))
        if equations.rows < column_count:
            widest_term = max(equations.design.terms, key=lambda term: len(term.columns))
            detail = (
                f" ({len(widest_term.columns):,} of them for {widest_term.label})"
                if len(widest_term.columns) > 1
                else ""
            )
            raise TooFewRows(
                f"{self.name} cannot fit {column_count:,} coefficients{detail} to "
                f"{format_count(equations.rows, 'usable row')}. Use fewer terms, more rows, or ridge "
                "regression: --solver ridge (in Python, solver=lw.Ridge())."
            )

    def estimate_rounding_error(self, equations: NormalEquations) -> float:
        return estimate_least_squares_error(equations)


@dataclass(frozen=True)
class LeastSquares(Unpenalised):
    """Minimise the residual sum of squares.

    `bounds` maps terms to their limits, as in {"tv": (0, None)}. `positive` keeps the other slopes at 0 or more.
    """

    bounds: Mapping[str, Bound] | None = declare_setting(None, "TERM=LOW:HIGH, as in tv=0: or price=-2:0. Repeatable.")
    positive: bool = declare_setting(False, "Keep every slope at 0 or more.")

    def __post_init__(self) -> None:
        require(isinstance(self.positive, bool | np.bool_), "positive must be True or False.")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", validate_bounds(self.bounds) or None)

    @property
    def has_leverage(self) -> bool:
        return not self.bounds and not self.positive

    def fit(self, context: FitContext) -> EstimatorResult:
        equations = context.equations
        notes = format_redundancy_notes(context.equations)
        predictor = fit_least_squares(equations)
        title, solution = "least squares", None
        if self.bounds or self.positive:
            title = "least squares within bounds"
            solution = solve_bounded(
                predictor, ColumnBounds.from_design(equations.design, self.bounds or {}, self.positive, context.is_fold)
            )
        if solution is None:
            return EstimatorResult(
                title, predictor, compute_inference(predictor, context.covariance_spec, context.dataset), notes=notes
            )

        unconstrained = predictor
        predictor = replace(predictor, estimates=solution.estimates, active_bound_indices=solution.columns)
        inference = compute_inference(predictor, context.covariance_spec, context.dataset)
        covariance = inference.covariance
        if covariance.is_classical:
            covariance = replace(covariance, matrix=np.nan_to_num(inference.sigma) ** 2 * np.eye(inference.rank))
        inference = replace(inference, covariance=covariance.apply_bread(solution.free_projection))
        return EstimatorResult(
            title, predictor, inference, notes=(*notes, *format_bound_notes(predictor, unconstrained))
        )


@dataclass(frozen=True)
class MinimumNorm(Unpenalised):
    """Least squares that returns the minimum-norm slopes if the system is underdetermined."""

    def validate_equations(self, equations: NormalEquations) -> None:
        pass

    def fit(self, context: FitContext) -> EstimatorResult:
        equations, factor = context.equations, context.equations.factor
        is_ambiguous = not factor.rss and not factor.kept.all() and factor.rank > int(equations.intercept)
        if equations.rows >= len(factor.kept) and not is_ambiguous:
            return LeastSquares().fit(context)
        slopes = to_float64(factor.slopes)
        null_space = to_float64(factor.null_space).T
        slope_slice = equations.design.slopes
        steps, *_ = np.linalg.lstsq(null_space[slope_slice], slopes[slope_slice])
        predictor = Predictor(equations, equations.unshift_coefficients(slopes - null_space @ steps))
        note = "The rows are too few to determine every coefficient, so this is the minimum-norm fit. Consider ridge."
        return EstimatorResult("minimum-norm least squares", predictor, is_unconverged=True, notes=(note,))


def fit_least_squares(equations: NormalEquations) -> Predictor:
    return Predictor(equations, solve_least_squares(equations), equations.factor.kept)


def solve_least_squares(equations: NormalEquations) -> Numbers:
    estimates = equations.unshift_coefficients(equations.factor.slopes)
    if not equations.factor.rss:  # in an exact fit, zero the estimates below the target's rounding error
        contributions = np.abs(to_float64(estimates)) * equations.columns.sizes
        set_entries(estimates, contributions < 0.1 * RANK_TOLERANCE * equations.target.deviation, 0.0)
    return estimates


def estimate_least_squares_error(equations: NormalEquations) -> float:
    """Propagate rounding error, to first order, to the standardised coefficients, sigma and standard errors."""
    factor, columns, target = equations.factor, equations.columns, equations.target
    slopes = to_float64(factor.slopes)
    rss_error = slopes**2 @ columns.rounding_error + target.rounding_error
    if is_rank_uncertain(equations) or (rss_error and not factor.rss):
        # A pivot within its rounding error may be nonzero, unless that error is below the data's own rounding.
        sizes = np.append(columns.sizes, target.size)
        if np.any(equations.products.rounding_error > 1e-24 * equations.weight * sizes**2):
            return np.inf
    if not factor.rss:
        rss_error = 0.0

    inverse = to_float64(factor.inverse)
    unit_variances = np.einsum("ij,ij->j", inverse, inverse)
    variance_error = float(unit_variances @ columns.rounding_error)
    sigma_error = rss_error / factor.rss if factor.rss else 0.0
    scales = columns.deviations if equations.intercept else columns.sizes
    max_coefficient = np.max(np.abs(slopes) * scales, initial=0.0)
    coefficient_error = np.max(np.sqrt(unit_variances) * scales, initial=0.0) * np.sqrt(variance_error * rss_error)
    return float(max(variance_error, sigma_error, coefficient_error / max_coefficient if max_coefficient else 0.0))


def is_rank_uncertain(equations: NormalEquations) -> bool:
    return equations.verified_factor is None and bool(find_uncertain_dependencies(equations).any())


def find_uncertain_dependencies(equations: NormalEquations) -> np.ndarray:
    """Flag the dependencies that may be rounding artefacts. Among indicator columns alone, none can be."""
    is_numeric = np.array([key.part != ONE for key in equations.design.keys])
    involves_numbers = equations.dependencies[:, is_numeric].any(axis=1)
    return involves_numbers & (to_float64(equations.factor.null_space) ** 2 @ equations.columns.rounding_error > 0)


def format_redundancy_notes(equations: NormalEquations) -> tuple[str, ...]:
    design, columns = equations.design, equations.columns
    term_by_column = {column: term for term in design.terms for column in term.columns}
    names_by_cause: dict[str, list[str]] = {}
    for column, dependency in zip(np.flatnonzero(~equations.factor.kept).tolist(), equations.dependencies, strict=True):
        other_columns = [i for i in np.flatnonzero(dependency).tolist() if i != column]
        if not columns.sizes[column]:
            cause = "zero in every row used"
        elif design.spec.effects and equations.overall.columns.deviations[column] and not columns.deviations[column]:
            cause = "absorbed by the effects"
        elif not other_columns or (equations.intercept and not columns.deviations[column]):
            cause = "constant in the rows used, so determined by the " + (
                "effects" if design.spec.effects else "Intercept"
            )
        else:
            terms = (
                term_by_column[i].label if term_by_column[i] != term_by_column[column] else "its term's other levels"
                for i in other_columns
            )
            cause = f"determined by {format_list(dict.fromkeys(terms), most=4)}"
            cause += ", within the effects" if design.spec.effects else ""
        names_by_cause.setdefault(cause, []).append(design.names[column])
    return tuple(
        f"Left out {format_list(names, most=50)} as redundant: {cause}." for cause, names in names_by_cause.items()
    )
