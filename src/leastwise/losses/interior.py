"""The linear programme of quantile regression, solved by an interior-point method.

A logarithmic barrier smooths each row's loss at 0, so that Newton's method applies. The barrier parameter is then
reduced until the smoothing width is at rounding level. The central path converges to the centre of the optimal set.
See Portnoy and Koenker (1997), "The Gaussian hare and the Laplacian tortoise". Their primal-dual steps converge slowly
when many rows tie, since any one row can limit the step size; a line search lets residuals change sign freely.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leastwise.losses.points import Points, compute_median_magnitude
from leastwise.results.basis import OrthonormalBasis

_MAX_STEPS = 1_000
_MAX_LINE_SEARCH_STEPS = 60  # per Newton step
_BARRIER_DIVISOR = 10  # applied at each reduction of the barrier parameter
_MIN_RELATIVE_WIDTH = 1e-14  # the final smoothing width, relative to a typical residual
_INTERPOLATION_WIDTHS = 1e4  # smoothing widths, within which a row counts as interpolated


class PinballSolution(NamedTuple):
    displacement: np.ndarray  # of the coordinates
    is_interpolated: np.ndarray  # whether every optimum fits the row exactly


@dataclass(frozen=True, eq=False)
class _SmoothedLoss:
    weights: np.ndarray
    widths: np.ndarray

    def compute_smoothed_signs(self, residuals: np.ndarray) -> np.ndarray:
        """Return each row's weight times its smoothed sign."""
        return self.weights * residuals / (self.widths + np.sqrt(residuals * residuals + self.widths * self.widths))

    def compute_curvatures(self, residuals: np.ndarray) -> np.ndarray:
        roots = np.sqrt(residuals * residuals + self.widths * self.widths)
        return self.weights * self.widths / (roots * (self.widths + roots))


@np.errstate(all="ignore")  # where there is no minimum
def minimise_pinball(
    basis: OrthonormalBasis, points: Points, residuals: np.ndarray, quantile: float, linear_term: np.ndarray
) -> PinballSolution | None:
    """Minimise the pinball loss minus `linear_term` @ displacement. Return None if no minimum is found."""
    weights = points.counts * points.precision_weights
    residual_scale = compute_median_magnitude(residuals)
    # Twice the pinball loss is the absolute loss plus a linear term.
    linear_term = 2 * linear_term + (2 * quantile - 1) * basis.coordinates(points.compute_weighted_sums(weights))
    displacement = np.zeros(len(linear_term))
    barrier = compute_median_magnitude(weights * residuals)
    median_weight, is_last = float(np.median(weights)), False
    for _ in range(_MAX_STEPS):
        loss = _SmoothedLoss(weights, barrier / weights)
        negative_gradient = linear_term + basis.coordinates(
            points.compute_weighted_sums(loss.compute_smoothed_signs(residuals))
        )
        step = compute_newton_step(basis, points, loss.compute_curvatures(residuals), negative_gradient)
        if not step @ negative_gradient <= barrier:
            changes = basis.fitted(points.rows, step)
            step_size = _search_step_size(loss, residuals, changes, step @ linear_term, step @ negative_gradient)
            if step_size is None:
                return None
            displacement = displacement + step_size * step
            residuals = residuals - step_size * changes
        elif is_last:
            return PinballSolution(displacement, np.abs(residuals) < _INTERPOLATION_WIDTHS * loss.widths)
        else:
            barrier /= _BARRIER_DIVISOR
            is_last = barrier < _MIN_RELATIVE_WIDTH * residual_scale * median_weight
    return None


def compute_newton_step(
    basis: OrthonormalBasis, points: Points, curvatures: np.ndarray, negative_gradient: np.ndarray
) -> np.ndarray:
    matrix = basis.matrix(points.compute_cross_products(curvatures))
    # The matrix becomes singular along directions in which the optimum is not unique.
    return np.linalg.solve(matrix + (1e-14 * np.trace(matrix) + 1e-200) * np.eye(len(matrix)), negative_gradient)


def _search_step_size(
    loss: _SmoothedLoss, residuals: np.ndarray, changes: np.ndarray, linear_slope: float, initial_slope: float
) -> float | None:
    """Return a step size at which the slope is below 0.3 * `initial_slope`, or None if the loss is unbounded."""
    if not linear_slope <= loss.weights @ np.abs(changes) < np.inf:
        return None
    lower, upper, step_size = 0.0, np.inf, 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        slope = linear_slope + changes @ loss.compute_smoothed_signs(residuals - step_size * changes)
        if abs(slope) < 0.3 * initial_slope:
            return step_size
        if slope > 0:
            lower = step_size
        else:
            upper = step_size
        if upper == np.inf:
            step_size = 4 * lower
        elif lower:
            step_size = (lower + upper) / 2
        else:
            step_size = upper / 4
    return lower
