"""Ridge regression with a separate penalty for each term, estimated by empirical Bayes.

Each term's coefficients have a normal prior of unknown variance. The variances maximise the restricted likelihood, by
MacKay's iteration. See Wood and Fasiolo (2017), "A generalized Fellner-Schall method for smoothing parameter
optimization". It needs only the sufficient statistics, and no folds.

A category's levels shrink towards their mean, a spline towards its linear part, and an interaction towards its margins.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import ClassVar, NamedTuple

import numpy as np

from leastwise.design.columns import CodedTerm, Design
from leastwise.errors import require
from leastwise.estimators.base import Estimator, EstimatorResult, FitContext, declare_setting
from leastwise.estimators.penalised import BIAS_NOTE
from leastwise.formula.splines import build_spline_basis
from leastwise.formula.terms import Term
from leastwise.numerics.double_double import to_double_double
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.margins import compute_interaction_orthogonalisation
from leastwise.sufficient_statistics.normal_equations import INTERCEPT, NormalEquations

MAX_SHRINKAGE_COLUMNS = 2_000
_MAX_STEPS = 25
_DF_TOLERANCE, _MIN_DF = 0.05, 0.02  # degrees of freedom
_PENALTY_MULTIPLIER = 1.2  # unadjusted REML shrinks slightly too little for prediction
_INITIAL_VARIANCE = 0.05  # a new component's initial variance, relative to the residual variance
_MAX_VARIANCE_RATIO = 1e12  # prior variance over sampling variance; larger ratios lose precision
_DIAGONAL_JITTER = 1e-12  # relative to a variance; keeps the system positive definite if columns are collinear
_STEPS_PER_KNOT = 4
_MAX_DIRECT_SIZE = 48


@dataclass(frozen=True)
class Shrinkage(Estimator):
    """Shrink each term by a penalty that is estimated from the data.

    `caution` divides the effective row count for curves and interactions: with 4, every 4 rows count as one.
    """

    supports_inference: ClassVar[bool] = False

    caution: float = declare_setting(1.0, "How many rows give one row's evidence of a curve (1).")

    def __post_init__(self) -> None:
        require(1 <= self.caution < math.inf, "caution must be a number, 1 or more.")

    def validate_equations(self, equations: NormalEquations) -> None:
        require(equations.intercept, "Shrinkage pulls terms towards the mean, so it needs an intercept.")
        column_count = len(equations.design.keys)
        require(
            column_count <= MAX_SHRINKAGE_COLUMNS,
            f"The model has {column_count:,} columns; shrinkage takes {MAX_SHRINKAGE_COLUMNS:,}. Use ridge.",
        )

    def estimate_rounding_error(self, equations: NormalEquations) -> float:
        return 0.0  # the penalties keep the problem well conditioned

    def fit(self, context: FitContext) -> EstimatorResult:
        return ShrinkageFit.fit_equations(context.equations, self.caution).build_result()


class VarianceComponent(NamedTuple):
    """A subspace of the coefficients that shares one penalty."""

    term: CodedTerm
    is_bend: bool  # whether it is a spline's nonlinear part; the linear part is another component
    root: np.ndarray  # the term's columns x the directions

    @property
    def name(self) -> tuple[Term, bool]:
        return self.term.factors, self.is_bend


class _VarianceIterate(NamedTuple):
    variances: np.ndarray  # each component's prior variance over the residual variance; 0 once pruned
    scales: np.ndarray  # their square roots, for each direction
    inverse: np.ndarray  # the inverse Cholesky factor of the penalised system, for the scaled active directions
    weights: np.ndarray  # the coefficients of the scaled active directions
    freedom: np.ndarray  # each component's effective degrees of freedom
    noise: float


@dataclass(frozen=True, eq=False)
class ShrinkageFit:
    equations: NormalEquations
    components: list[VarianceComponent]
    cautions: np.ndarray  # for each component
    directions: np.ndarray  # the design's columns x the directions
    component_indices: np.ndarray  # each direction's component
    iterate: _VarianceIterate

    @classmethod
    def fit_equations(
        cls, equations: NormalEquations, caution: float, warm_start: ShrinkageFit | None = None
    ) -> ShrinkageFit:
        """Estimate the penalties, starting from those of `warm_start` if it is given."""
        (covariances, column_target_covariances), mixing = (
            equations.covariances,
            compute_interaction_orthogonalisation(equations),
        )
        components = [component for term in equations.design.terms for component in _iter_components(equations, term)]
        widths = [component.root.shape[1] for component in components]
        component_indices = np.repeat(np.arange(len(components)), widths)
        directions = np.hstack(
            [mixing[:, :0], *(mixing[:, component.term.columns] @ component.root for component in components)]
        )
        gram = directions.T @ covariances @ directions
        # A component's variance net of its margins may be only rounding error.
        net_variances = np.bincount(component_indices, np.diag(gram), len(components))
        gross_variances = np.bincount(
            component_indices, (equations.columns.deviations @ np.abs(directions)) ** 2, len(components)
        )
        scales = np.where(
            net_variances > 1e-13 * gross_variances, 1 / np.sqrt(np.where(net_variances > 0, net_variances, 1.0)), 0.0
        )[component_indices]
        directions *= scales
        target_covariances = column_target_covariances @ directions / (equations.target.deviation or 1.0)
        cautions = _PENALTY_MULTIPLIER * np.array(
            [caution if component.is_bend or len(component.term.factors) > 1 else 1.0 for component in components]
        )
        previous_variances = {} if warm_start is None else warm_start.variances
        initial_variance = 1 / (len(components) or 1) if warm_start is None else _INITIAL_VARIANCE
        variances = np.array(
            [
                previous_variances.get(component.name, initial_variance / component_caution)
                for component, component_caution in zip(components, cautions, strict=True)
            ]
        )
        variances[np.bincount(component_indices, scales, len(components)) == 0] = 0.0
        iterate = _estimate_variances(
            gram * scales * scales[:, None], target_covariances, component_indices, cautions, variances, equations.rows
        )
        return cls(equations, components, cautions, directions, component_indices, iterate)

    @property
    def variances(self) -> dict[tuple[Term, bool], float]:
        return dict(
            zip((component.name for component in self.components), self.iterate.variances.tolist(), strict=True)
        )

    @cached_property
    def evidence(self) -> np.ndarray:
        """For each component, the log likelihood ratio of the model with it to the model without it."""
        iterate, component_indices = self.iterate, self.component_indices[self.iterate.scales > 0]
        log_ratios = np.zeros(len(self.components))
        for component in np.unique(component_indices):
            inverse_columns = iterate.inverse[:, component_indices == component]
            weights = iterate.weights[component_indices == component]
            posterior_covariance = inverse_columns.T @ inverse_columns
            log_ratios[component] = (
                weights @ np.linalg.solve(posterior_covariance, weights) / (iterate.noise * self.cautions[component])
                + np.linalg.slogdet(posterior_covariance)[1]
            ) / 2
        return log_ratios

    @property
    def likelihood(self) -> float:
        """The restricted log likelihood, up to a constant that does not depend on the terms."""
        iterate, row_count = self.iterate, self.equations.rows
        penalised_rss = (
            iterate.noise * max(row_count - 1 - iterate.freedom.sum(), 1e-3) + iterate.weights @ iterate.weights
        )
        return float(np.log(np.diag(iterate.inverse)).sum() - (row_count - 1) * math.log(penalised_rss) / 2)

    @cached_property
    def _active_directions(self) -> np.ndarray:
        scales = self.iterate.scales
        is_positive = scales > 0
        return self.directions[:, is_positive] * scales[is_positive]

    @cached_property
    def variance_fractions(self) -> np.ndarray:
        """For each component, the variance of its contribution to the predictions, over the target's variance."""
        active_components = self.component_indices[self.iterate.scales > 0]
        covariances = self.equations.covariances.columns
        coefficients = (self._active_directions * self.iterate.weights) @ (
            active_components[:, None] == np.arange(len(self.components))
        )
        return (coefficients * (covariances @ coefficients)).sum(axis=0)

    def compute_hat_factor(self) -> np.ndarray:
        return self.iterate.inverse @ self._active_directions.T / math.sqrt(self.equations.weight / self.equations.rows)

    def build_result(self) -> EstimatorResult:
        equations = self.equations
        estimates = self._active_directions @ self.iterate.weights * equations.target.deviation
        estimates[INTERCEPT] = equations.target.mean - estimates @ equations.columns.means
        df_by_term = dict.fromkeys(equations.design.terms, 0.0)
        for component, df in zip(self.components, self.iterate.freedom.tolist(), strict=True):
            df_by_term[component.term] += df
        return EstimatorResult(
            "shrinkage",
            Predictor(equations, to_double_double(estimates)),
            path={
                "term": [term.label for term in df_by_term],
                "columns": [len(term.columns) for term in df_by_term],
                "df": list(df_by_term.values()),
            },
            notes=(BIAS_NOTE,),
            hat=self.compute_hat_factor,
        )


def _estimate_variances(
    gram: np.ndarray,
    target_covariances: np.ndarray,
    component_indices: np.ndarray,
    cautions: np.ndarray,
    variances: np.ndarray,
    row_count: int,
) -> _VarianceIterate:
    """Run MacKay's iteration. `gram` and `target_covariances` are row means, for a target of variance 1."""
    gram, target_covariances, component_count = gram * row_count, target_covariances * row_count, len(cautions)
    widths = np.bincount(component_indices, minlength=component_count)
    iterate = _compute_iterate(gram, target_covariances, component_indices, variances, row_count)
    for _ in range(_MAX_STEPS):
        is_active = iterate.scales > 0
        squares = np.bincount(component_indices[is_active], iterate.weights**2, component_count)
        update_ratios = squares / (iterate.noise * cautions * np.maximum(iterate.freedom, 1e-300))
        variances = np.minimum(iterate.variances * update_ratios, _MAX_VARIANCE_RATIO / row_count)
        variances[(iterate.freedom < _MIN_DF) & (update_ratios < 1)] = 0.0
        previous = iterate
        iterate = _compute_iterate(gram, target_covariances, component_indices, variances, row_count)
        changes = np.abs(iterate.freedom - previous.freedom) / np.sqrt(widths)
        if changes.max(initial=0.0) < _DF_TOLERANCE and iterate.noise > 0.99 * previous.noise:
            break
    return iterate


def _compute_iterate(
    gram: np.ndarray,
    target_covariances: np.ndarray,
    component_indices: np.ndarray,
    variances: np.ndarray,
    row_count: int,
) -> _VarianceIterate:
    scales = np.sqrt(variances)[component_indices]
    active_indices = np.flatnonzero(scales)
    system = gram.take(active_indices, 0).take(active_indices, 1)
    system[np.diag_indices(len(active_indices))] += 1 / scales[active_indices] ** 2 + _DIAGONAL_JITTER * row_count
    inverse = _invert_cholesky(system)
    rotated_target = inverse @ target_covariances[active_indices]
    inverse /= scales[active_indices]
    weights = rotated_target @ inverse
    effective_df = np.bincount(
        component_indices[active_indices], 1 - np.einsum("ij,ij->j", inverse, inverse), len(variances)
    )
    rss = max(row_count - rotated_target @ rotated_target - weights @ weights, 1e-14 * row_count)
    return _VarianceIterate(
        variances, scales, inverse, weights, effective_df, rss / max(row_count - 1 - effective_df.sum(), 1e-3)
    )


def _invert_cholesky(system: np.ndarray) -> np.ndarray:
    """Invert the lower Cholesky factor of `system` by block recursion, in a third of LAPACK's time."""
    if len(system) <= _MAX_DIRECT_SIZE:
        return np.tril(np.linalg.inv(np.linalg.cholesky(system)))
    first = slice(len(system) // 2)
    second = slice(len(system) // 2, None)
    inverse = np.zeros_like(system)
    inverse[first, first] = top = _invert_cholesky(system[first, first])
    below = system[second, first] @ top.T
    inverse[second, second] = bottom = _invert_cholesky(system[second, second] - below @ below.T)
    inverse[second, first] = -bottom @ below @ top
    return inverse


def _iter_components(equations: NormalEquations, term: CodedTerm) -> Iterator[VarianceComponent]:
    design = equations.design
    if not term.columns:
        return
    knots = [design.spec.transform_state[spline.text] for spline in term.splines]
    if len(term.factors) > 1 or not knots:
        roots = [*map(_build_spline_prior_root, knots), *_iter_level_prior_roots(design, term)]
        yield VarianceComponent(term, False, reduce(np.kron, roots, np.ones((1, 1))))
        return
    line = _build_linear_direction(knots[0])
    yield VarianceComponent(term, False, line)
    if len(line) > 1:
        curvature = _build_spline_prior_root(knots[0])
        covariances = equations.covariances.columns[np.ix_(term.columns, term.columns)]
        line_covariances = line.T @ covariances
        yield VarianceComponent(
            term, True, curvature - line * (line_covariances @ curvature) / ((line_covariances @ line).item() or 1.0)
        )


def _build_linear_direction(knots: tuple[float, ...]) -> np.ndarray:
    return (np.array(knots)[1:, None] - knots[0]) / (knots[-1] - knots[0])


@lru_cache(maxsize=1024)
def _build_spline_prior_root(knots: tuple[float, ...]) -> np.ndarray:
    """Return a square root of the covariance of a random-walk prior, whose steps grow with the knot spacing.

    There are `_STEPS_PER_KNOT` steps in each interval, so that oscillation between knots is penalised too.
    """
    spacings = np.diff(knots) / (knots[-1] - knots[0])
    grid = np.arange(len(spacings) * _STEPS_PER_KNOT + 1) / _STEPS_PER_KNOT
    steps = np.diff(build_spline_basis(knots).values(np.interp(grid, np.arange(len(knots)), knots)))
    step_scales = np.sqrt(np.repeat(spacings + spacings.mean(), _STEPS_PER_KNOT))
    return np.linalg.inv(np.linalg.qr((steps / step_scales).T, mode="r"))


def _iter_level_prior_roots(design: Design, term: CodedTerm) -> Iterator[np.ndarray]:
    """The prior is exchangeable, so the reference level has no effect. The last category varies slowest."""
    for factor, contrast in zip(term.shape.categories[::-1], term.shape.contrasts[::-1], strict=True):
        size = len(design.levels[factor.text]) - int(contrast)
        yield np.eye(size) + (math.sqrt(size + 1) - 1) / size if contrast else np.eye(size)
