"""Ridge, lasso and elastic net, with scikit-learn's objectives, on standardised columns z.

ridge:        |y - b - Zw|² + alpha |w|²
elastic net:  |y - b - Zw|² / 2n + alpha l1_ratio |w|₁ + alpha (1 - l1_ratio) |w|² / 2    (lasso: l1_ratio = 1)

Both need only Z'Z and Z'y. So the cost of a path of alphas, and of its cross-validation, is independent of the row
count: the error on a fold is a quadratic form in that fold's sufficient statistics.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from leastwise.errors import require, require_choice
from leastwise.estimators.active_set import solve_elastic_net
from leastwise.estimators.base import Estimator, EstimatorResult, FitContext, PathPlot, PathTable, declare_setting
from leastwise.estimators.least_squares import estimate_least_squares_error
from leastwise.formatting import format_compact_number
from leastwise.numerics.double_double import Numbers, to_double_double
from leastwise.results.predictor import Predictor
from leastwise.sources.threads import limit_blas_threads
from leastwise.sufficient_statistics.moments import SufficientStatistics, iter_complements
from leastwise.sufficient_statistics.normal_equations import INTERCEPT, NormalEquations

_ALPHA_COUNT = 100
_MAX_PLOT_LINES = 40
BIAS_NOTE = "A penalty biases the coefficients on purpose, so they have no standard errors or p-values."


class _StandardisedProblem:
    """Z'Z / n and Z'y / n. Without an intercept the columns are scaled but not centred."""

    def __init__(self, equations: NormalEquations) -> None:
        self.equations = equations
        columns, (covariances, target_covariances) = equations.columns, equations.covariances
        scale = columns.deviations
        if not equations.intercept:
            covariances = covariances + np.outer(columns.means, columns.means)
            target_covariances = target_covariances + columns.means * equations.target.mean
            scale = np.where(scale > 0, scale, columns.sizes)
        self.free_columns = np.flatnonzero(scale)
        self.scale = scale[self.free_columns]
        self.gram = covariances[np.ix_(self.free_columns, self.free_columns)] / np.outer(self.scale, self.scale)
        self.target_covariances = target_covariances[self.free_columns] / self.scale

    def unstandardise_weights(self, weights: np.ndarray) -> np.ndarray:
        """Convert each row of standardised `weights` to coefficients in the data's units."""
        means = self.equations.columns.means
        estimates = np.zeros((len(weights), len(means)))
        estimates[:, self.free_columns] = weights / self.scale
        if self.equations.intercept:
            estimates[:, INTERCEPT] = self.equations.target.mean - estimates @ means
        return estimates

    def hat(self, active: np.ndarray, l2_penalty: float) -> np.ndarray:
        from scipy.linalg import solve_triangular

        system = self.gram[np.ix_(active, active)] + max(l2_penalty, 1e-10) * np.eye(active.sum())
        factor = np.linalg.cholesky(system * self.equations.weight)
        hat = np.zeros((len(system), len(self.equations.design.keys)))
        hat[:, self.free_columns[active]] = solve_triangular(factor, np.diag(1 / self.scale[active]), lower=True)
        return hat


class _CrossValidationErrors(NamedTuple):
    """Cross-validation errors for each alpha."""

    errors: np.ndarray  # the pooled mean squared error
    standard_errors: np.ndarray  # its standard error over the folds


@dataclass(frozen=True)
class Penalised(Estimator):
    supports_inference: ClassVar[bool] = False

    alpha: float | None = declare_setting(None, "The penalty; by default, cross-validated.")
    _: KW_ONLY
    rule: Literal["min", "1se"] = declare_setting("min", "How alpha is chosen (min).")

    def __post_init__(self) -> None:
        require(self.alpha is None or 0 <= self.alpha < math.inf, "alpha must be a number that is not negative.")
        require_choice("rule", self.rule, ("min", "1se"))
        require(self.alpha is None or self.rule == "min", "rule chooses alpha, so give only one of the two.")

    @property
    def requires_tuning(self) -> bool:
        return self.alpha is None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def _build_alpha_grid(self, problem: _StandardisedProblem) -> np.ndarray:
        """Return the candidate alphas in descending order."""

    @abstractmethod
    def _solve_path(self, problem: _StandardisedProblem, alphas: np.ndarray) -> np.ndarray:
        """Return the standardised weights, in a row for each alpha."""

    def _compute_path_weights(self, problem: _StandardisedProblem, alphas: np.ndarray) -> np.ndarray:
        with limit_blas_threads(1):  # BLAS threads slow down such small systems
            return self._solve_path(problem, alphas)

    @abstractmethod
    def _compute_l2_penalty(self, problem: _StandardisedProblem, alpha: float) -> float:
        """Return what the penalty adds to the diagonal of Z'Z / n."""

    def estimate_rounding_error(self, equations: NormalEquations) -> float:
        # In an underdetermined problem, the penalty alone determines the conditioning.
        return 0.0 if equations.rows <= len(equations.design.keys) else estimate_least_squares_error(equations)

    def fit(self, context: FitContext) -> EstimatorResult:
        problem = _StandardisedProblem(context.equations)
        if self.alpha is None:
            return self._fit_cross_validated(problem, context)
        return self._fit_alpha(problem, float(self.alpha))

    def freeze_hyperparameters(self, result: EstimatorResult) -> Self:
        return replace(self, alpha=result.alpha, rule="min")

    def build_path_plot(self, result: EstimatorResult) -> PathPlot:
        equations = result.predictor.equations
        problem = _StandardisedProblem(equations)
        alphas = self._build_alpha_grid(problem)
        scaled = (
            problem.unstandardise_weights(self._compute_path_weights(problem, alphas)) * equations.columns.deviations
        )
        lines = scaled[:, equations.design.slopes] / (equations.target.deviation or 1)
        top_indices = np.argsort(-np.abs(lines).max(axis=0))[:_MAX_PLOT_LINES]
        chosen_alpha = result.alpha or alphas.min()
        return PathPlot(
            "Penalty path", "alpha", "standardised coefficient", alphas, lines[:, top_indices], chosen_alpha, True
        )

    def _fit_alpha(self, problem: _StandardisedProblem, alpha: float) -> EstimatorResult:
        warm_start_alphas = self._build_alpha_grid(problem)[::5]  # each solution initialises the next
        *_, weights = self._compute_path_weights(
            problem, np.append(warm_start_alphas[warm_start_alphas > alpha], alpha)
        )
        return self._build_result(problem, np.array([alpha]), weights[None], 0, {}, [])

    def _fit_cross_validated(self, problem: _StandardisedProblem, context: FitContext) -> EstimatorResult:
        alphas, folds = self._build_alpha_grid(problem), context.folds
        errors, standard_errors = self._cross_validate(alphas, folds)
        chosen_index = best_index = int(errors.argmin())
        rule_description = "the least error"
        if self.rule == "1se":
            chosen_index = int((errors <= errors[best_index] + standard_errors[best_index]).argmax())
            rule_description = "the one-standard-error rule"
        if context.is_fold:  # a fold's path is never reported
            return self._fit_alpha(problem, float(alphas[chosen_index]))
        notes = []
        if best_index == len(alphas) - 1:
            notes.append("The smallest alpha tried did best, so the penalty is not helping.")
        notes.append(
            f"alpha = {format_compact_number(alphas[chosen_index])} was chosen by {len(folds)}-fold "
            f"cross-validation ({rule_description})."
        )
        scores: PathTable = {"cv_mse": errors.tolist(), "cv_se": standard_errors.tolist()}
        return self._build_result(
            problem, alphas, self._compute_path_weights(problem, alphas), chosen_index, scores, notes
        )

    def _build_result(
        self,
        problem: _StandardisedProblem,
        alphas: np.ndarray,
        weights: np.ndarray,
        chosen_index: int,
        scores: PathTable,
        notes: list[str],
    ) -> EstimatorResult:
        alpha = float(alphas[chosen_index])
        nonzero_counts = np.count_nonzero(weights, axis=1).tolist()
        return EstimatorResult(
            f"{self.name} (alpha = {format_compact_number(alpha)})",
            Predictor(problem.equations, self._refine_estimates(problem, alpha, weights[chosen_index])),
            alpha=alpha,
            path={"alpha": alphas.tolist(), "nonzero": nonzero_counts, **scores, "chosen": (alphas == alpha).tolist()},
            notes=(BIAS_NOTE, *notes),
            hat=partial(problem.hat, weights[chosen_index] != 0, self._compute_l2_penalty(problem, alpha)),
        )

    def _refine_estimates(self, problem: _StandardisedProblem, alpha: float, weights: np.ndarray) -> Numbers:
        (estimates,) = problem.unstandardise_weights(weights[None])
        return to_double_double(estimates)

    def _cross_validate(self, alphas: np.ndarray, folds: Sequence[SufficientStatistics]) -> _CrossValidationErrors:
        require(len(folds) > 1, "There are too few rows or clusters to choose alpha. Give alpha a value.")
        # The paths are in float64, and merging folds in double-double would take as long as solving them.
        folds = [replace(fold, products=fold.products.to_float64()) for fold in folds]
        errors = []
        with limit_blas_threads(1):
            for fold, complement in zip(folds, iter_complements(folds), strict=True):
                problem = _StandardisedProblem(NormalEquations.from_statistics(complement))
                estimates = problem.unstandardise_weights(self._compute_path_weights(problem, alphas))
                errors.append(_compute_mean_squared_errors(NormalEquations(fold, problem.equations.design), estimates))
        pooled = np.average(errors, axis=0, weights=[fold.weight for fold in folds])
        return _CrossValidationErrors(np.maximum(pooled, 0), np.std(errors, axis=0, ddof=1) / math.sqrt(len(errors)))


def _compute_mean_squared_errors(equations: NormalEquations, estimates: np.ndarray) -> np.ndarray:
    """Return the mean squared error of each row of `estimates` on the data of `equations`."""
    covariances, target_covariances = equations.covariances
    variances = (
        equations.target.deviation**2
        - 2 * estimates @ target_covariances
        + ((estimates @ covariances) * estimates).sum(axis=1)
    )
    biases = equations.target.mean - estimates @ equations.columns.means
    return variances + biases**2


@dataclass(frozen=True)
class Ridge(Penalised):
    """Shrink every coefficient. Without `alpha`, cross-validation chooses it by `rule`: "min" or "1se"."""

    @property
    def name(self) -> str:
        return "ridge"

    def _build_alpha_grid(self, problem: _StandardisedProblem) -> np.ndarray:
        return problem.equations.weight * np.geomspace(1e3, 1e-7, _ALPHA_COUNT)

    def _compute_l2_penalty(self, problem: _StandardisedProblem, alpha: float) -> float:
        return alpha / problem.equations.weight

    def _solve_path(self, problem: _StandardisedProblem, alphas: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(problem.gram)
        l2_penalty = np.maximum(values, 1e-15) + alphas[:, None] / problem.equations.weight
        return (problem.target_covariances @ vectors / l2_penalty) @ vectors.T

    def _refine_estimates(self, problem: _StandardisedProblem, alpha: float, weights: np.ndarray) -> Numbers:
        """Solve again in the precision of the statistics, which a small `alpha` on collinear columns needs."""
        penalty = np.zeros(len(problem.equations.design.keys))
        penalty[problem.free_columns] = alpha * problem.scale**2
        return problem.equations.unshift_coefficients(problem.equations.factorise_with_penalty(penalty).slopes)


@dataclass(frozen=True)
class _L1Penalised(Penalised):
    @property
    @abstractmethod
    def _l1_ratio(self) -> float: ...

    def _compute_l2_penalty(self, problem: _StandardisedProblem, alpha: float) -> float:
        return alpha * (1 - self._l1_ratio)

    def _build_alpha_grid(self, problem: _StandardisedProblem) -> np.ndarray:
        max_alpha = np.max(np.abs(problem.target_covariances), initial=0.0) / max(self._l1_ratio, 1e-3) or 1.0
        equations, l1_ratio = problem.equations, self._l1_ratio
        if equations.rows <= len(problem.target_covariances) + 1:
            min_alpha, l2_floor = 1e-2 * max_alpha, 1e-2
        else:  # extend the grid until the penalty is well below a coefficient's standard error
            coefficient_error = math.sqrt(equations.factor.rss / equations.weight / equations.rows)
            min_alpha = max(min(1e-4 * max_alpha, 0.1 * coefficient_error), 1e-10 * max_alpha)
            l2_floor = 1e-4
        # The ridge part does not scale with the target, so it has a floor of its own.
        return np.geomspace(
            max_alpha, min_alpha if l1_ratio == 1 else min(min_alpha, l2_floor / (1 - l1_ratio)), _ALPHA_COUNT
        )

    def _solve_path(self, problem: _StandardisedProblem, alphas: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(problem.target_covariances))
        derivative = np.zeros(len(problem.target_covariances))  # by alpha; constant until the active set changes
        path = []
        for previous_alpha, alpha in pairwise([alphas[0], *alphas]):
            warm_start = weights + derivative * (alpha - previous_alpha)
            warm_start[warm_start * weights <= 0] = 0
            solution = solve_elastic_net(
                problem.gram,
                problem.target_covariances,
                alpha * self._l1_ratio,
                alpha * (1 - self._l1_ratio),
                warm_start,
            )
            derivative = (solution - weights) / (alpha - previous_alpha or np.inf)
            weights = solution
            path.append(weights)
        return np.array(path)


@dataclass(frozen=True)
class Lasso(_L1Penalised):
    """Shrink coefficients, some to exactly 0. Without `alpha`, cross-validation chooses it by `rule`."""

    @property
    def name(self) -> str:
        return "lasso"

    @property
    def _l1_ratio(self) -> float:
        return 1.0


@dataclass(frozen=True)
class ElasticNet(_L1Penalised):
    """Mix the lasso's penalty, with the share `l1_ratio`, and ridge's."""

    l1_ratio: float = declare_setting(0.5, "The elastic net's share of lasso (0.5).")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.l1_ratio <= 1, "l1_ratio must be between 0 and 1.")

    @property
    def name(self) -> str:
        return "elastic net"

    @property
    def _l1_ratio(self) -> float:
        return self.l1_ratio
