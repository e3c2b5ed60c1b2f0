"""Batch gradient descent on J = RSS / 2n.

J is quadratic, so its gradient comes from the sufficient statistics, and a step's cost is independent of the row count.
Steps are computed for scaled columns, and are added to coefficients that are kept in the data's units.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from leastwise.covariance import compute_inference
from leastwise.errors import LeastwiseError, require, require_choice
from leastwise.estimators.base import Estimator, EstimatorResult, FitContext, declare_setting
from leastwise.estimators.least_squares import estimate_least_squares_error, solve_least_squares
from leastwise.formatting import (
    format_compact_number,
    format_count,
    format_number,
    format_percent,
    quote_text,
    suggest_names,
)
from leastwise.numerics.double_double import Numbers, to_double_double, to_float64
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.normal_equations import INTERCEPT, NormalEquations

MAX_ITERATIONS = 1_000_000
_CONVERGENCE_DISTANCE = 1e-6  # the relative distance from the optimum that counts as converged
_MAX_RESTARTS = 8


@dataclass(frozen=True)
class GradientDescent(Estimator):
    """Descend from zero, or from `initial` ({term: value}, in the data's units).

    With a `learning_rate`, each step is the textbook's: w -= rate * gradient, on the scaled columns.
    Without one, each step takes the best rate and momentum (conjugate gradients). `scaling` is "standard",
    "mean", "minmax" or "none". Descent stops once the gradient is below `tolerance`, in standardised units.
    """

    aliases = ("gd",)

    learning_rate: float | None = declare_setting(None, "Of gradient descent; by default, chosen.")
    scaling: str = declare_setting("standard", "standard (default), mean, minmax or none.")
    iterations: int = declare_setting(10_000, "Steps of descent, at most (10,000).")
    tolerance: float = declare_setting(1e-12, "The gradient at which descent stops (1e-12).")
    initial: Mapping[str, float] | None = declare_setting(None, "TERM=VALUE to descend from. Repeatable.")

    def __post_init__(self) -> None:
        require(self.learning_rate is None or 0 < self.learning_rate < math.inf, "The learning rate must be positive.")
        require_choice("scaling", self.scaling, ("standard", "mean", "minmax", "none"))
        is_valid_count = isinstance(self.iterations, int | np.integer) and 0 <= self.iterations <= MAX_ITERATIONS
        require(is_valid_count, f"iterations must be a whole number from 0 to {MAX_ITERATIONS:,}.")
        require(self.tolerance >= 0, "tolerance cannot be negative.")
        require(all(map(math.isfinite, (self.initial or {}).values())), "The initial values must be finite numbers.")

    def estimate_rounding_error(self, equations: NormalEquations) -> float:
        return estimate_least_squares_error(equations)

    def validate_equations(self, equations: NormalEquations) -> None:
        for name in sorted((self.initial or {}).keys() - set(equations.design.names)):
            hint = suggest_names(name, equations.design.names, "terms")
            raise LeastwiseError(f"initial names {quote_text(name)}, which is not a term of the model. {hint}")

    def fit(self, context: FitContext) -> EstimatorResult:
        equations, initial = context.equations, self.initial or {}
        objective = _ScaledObjective(equations, self.scaling)
        estimates: Numbers = to_double_double(
            np.array([float(initial.get(name, 0)) for name in equations.design.names])
        )
        costs = [objective.compute_cost(estimates)]
        if self.learning_rate is None:
            for _ in range(_MAX_RESTARTS):  # each restart recomputes the gradient in full precision
                if len(costs) <= self.iterations and objective.compute_distance_to_optimum(estimates) > max(
                    self.tolerance, 1e-10
                ):
                    estimates = self._run_conjugate_gradients(objective, estimates, costs)
        elif self.iterations:
            estimates = self._run_fixed_rate_descent(objective, estimates, costs, self.learning_rate)

        title = f"gradient descent ({format_count(len(costs) - 1, 'iteration')})"
        has_converged = objective.compute_distance_to_optimum(estimates) <= _CONVERGENCE_DISTANCE
        if has_converged and equations.factor.kept.all():
            predictor = Predictor(equations, estimates, equations.factor.kept)
            return EstimatorResult(
                title, predictor, compute_inference(predictor, context.covariance_spec, context.dataset), costs=costs
            )
        note = self._format_convergence_note(objective, estimates, costs, has_converged)
        return EstimatorResult(title, Predictor(equations, estimates), is_unconverged=True, costs=costs, notes=(note,))

    def _run_fixed_rate_descent(
        self, objective: _ScaledObjective, start: Numbers, costs: list[float], rate: float
    ) -> Numbers:
        if rate * objective.max_eigenvalue >= 2:
            remedy = ', or scale the columns (scaling "standard")' if self.scaling == "none" else ""
            raise LeastwiseError(
                f"A learning rate of {rate:g} would diverge: the largest stable rate here is "
                f"{_format_rounded_down(2 / objective.max_eigenvalue)}. Use a smaller one, or leave it out to have one "
                f"chosen{remedy}."
            )
        gradient = objective.compute_gradient(start)
        total_step = np.zeros(start.shape)
        threshold = self.tolerance * np.sqrt(np.diag(objective.hessian)) * objective.target_scale
        for _ in range(self.iterations):
            if self.tolerance and np.all(np.abs(gradient) <= threshold):
                break
            # J is quadratic, so its gradient and value after a step follow from those before it.
            gradient_change = objective.hessian @ gradient
            costs.append(
                max(costs[-1] - rate * float(gradient @ (gradient - 0.5 * rate * gradient_change)), objective.min_cost)
            )
            total_step -= rate * gradient
            gradient = gradient - rate * gradient_change
        return objective.apply_steps(start, total_step)

    def _run_conjugate_gradients(self, objective: _ScaledObjective, start: Numbers, costs: list[float]) -> Numbers:
        gradient = objective.compute_gradient(start)
        total_step = np.zeros(start.shape)
        direction = -gradient
        squared_norm = float(gradient @ gradient)
        diagonal = np.diag(objective.hessian)
        threshold = squared_norm * max(self.tolerance, 1e-15) ** 2
        costs[-1] = min(objective.compute_cost(start), costs[-2] if len(costs) > 1 else math.inf)
        while len(costs) <= self.iterations and squared_norm > threshold:
            gradient_change = objective.hessian @ direction
            curvature = float(direction @ gradient_change)
            if curvature <= 1e-15 * (direction**2 @ diagonal):
                break  # the curvature is within rounding error of 0
            rate = squared_norm / curvature
            total_step, gradient = total_step + rate * direction, gradient + rate * gradient_change
            costs.append(max(costs[-1] - 0.5 * rate * squared_norm, objective.min_cost))
            squared_norm, previous_squared_norm = float(gradient @ gradient), squared_norm
            direction = squared_norm / previous_squared_norm * direction - gradient
        return objective.apply_steps(start, total_step)

    def _format_convergence_note(
        self, objective: _ScaledObjective, estimates: Numbers, costs: list[float], has_converged: bool
    ) -> str:
        if has_converged:
            return (
                "The rows do not determine every coefficient, so this is one of many equally good fits, "
                "and it has no standard errors or p-values."
            )
        cost_comparison = (
            f"the cost is {format_number(costs[-1], 6)}, against {format_number(objective.min_cost, 6)} at the optimum"
        )
        if not self.iterations:
            return f"The coefficients are as given, so they have no standard errors or p-values; {cost_comparison}."
        remedies = {
            'scaling "standard"': self.scaling != "standard",
            "more iterations": len(costs) > self.iterations,
            f"a rate near {format_compact_number(1 / objective.max_eigenvalue, 2)}": 0
            < (self.learning_rate or 0) * objective.max_eigenvalue
            < 0.5,
            "leaving out the learning rate": self.learning_rate is not None,
        }
        applicable_remedies = [remedy for remedy, applies in remedies.items() if applies]
        return (
            f"Gradient descent stopped short after {format_count(len(costs) - 1, 'iteration')}: "
            f"{cost_comparison}, and its distance from the optimum is "
            f"{format_percent(objective.compute_distance_to_optimum(estimates))}, so there are no standard errors or "
            f"p-values. Try {', or '.join(applicable_remedies or ['a smaller tolerance, or least squares'])}."
        )


class _ScaledObjective:
    """The cost as a function of the weights of the scaled columns, (x - offset) / scale."""

    def __init__(self, equations: NormalEquations, scaling: str) -> None:
        self.equations = equations
        means, deviations = equations.columns.means, equations.columns.deviations
        low, high = equations.spans
        zeros = np.zeros(len(means))
        offset, scale = {
            "standard": (means, deviations),
            "mean": (means, high - low),
            "minmax": (low, high - low),
            "none": (zeros, zeros),
        }[scaling]
        self.offset = np.append(0.0, offset[equations.design.slopes]) if equations.intercept else zeros
        self.scale = np.where((scale > 0) & (deviations > 0), scale, 1.0)
        centre = means - self.offset
        self.hessian = (equations.covariances.columns + np.outer(centre, centre)) / np.outer(self.scale, self.scale)
        self.target_scale = equations.target.deviation or equations.target.size or 1.0
        self.optimal_estimates = solve_least_squares(equations)
        self.min_cost = equations.factor.rss / (2 * equations.weight)

    @property
    def max_eigenvalue(self) -> float:
        return float(np.linalg.eigvalsh(self.hessian)[-1])

    def compute_cost(self, estimates: Numbers) -> float:
        return max(self.equations.rss(estimates) / (2 * self.equations.weight), self.min_cost)

    def compute_gradient(self, estimates: Numbers) -> np.ndarray:
        equations = self.equations
        products = equations.compute_residual_products(estimates)
        if equations.intercept:
            products = products + products[INTERCEPT] * (equations.columns.shift - self.offset)
        return -to_float64(products) / (equations.weight * self.scale)

    def apply_steps(self, start: Numbers, steps: np.ndarray) -> Numbers:
        changes = steps / self.scale
        if self.equations.intercept:
            changes[INTERCEPT] -= changes @ self.offset
        return start + changes

    def compute_distance_to_optimum(self, estimates: Numbers) -> float:
        """Return the relative distance of the fitted values from the optimum, and of the slopes at full rank."""
        equations, factor = self.equations, self.equations.factor
        change = to_float64(
            equations.shift_coefficients(estimates) - equations.shift_coefficients(self.optimal_estimates)
        )
        fitted_distance = float(np.linalg.norm(factor.upper @ change)) / math.sqrt(equations.weight) / self.target_scale
        if not factor.kept.all():
            return fitted_distance
        deviations = equations.columns.deviations
        coefficient_scale = max(np.max(np.abs(to_float64(self.optimal_estimates)) * deviations), self.target_scale)
        return max(fitted_distance, float(np.max(np.abs(change) * deviations) / coefficient_scale))


def _format_rounded_down(value: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return f"{(math.ceil(value / unit) - 1) * unit:.3g}"
