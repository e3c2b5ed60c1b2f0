"""Minimisation of Huber's loss, with the scale estimated from its residuals, as in MASS::rlm.

A row's piece of the loss depends on whether its absolute scaled residual exceeds the threshold, which determines psi,
and the median, which determines the scale. Scaled residuals are residuals times the root of the precision weight.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from leastwise.design.selection import TrainingDataset
from leastwise.losses.optimizer import LossIterate, minimise_loss
from leastwise.losses.points import Points, compute_median_magnitude
from leastwise.numerics.cells import SplitGramMatrix
from leastwise.results.basis import OrthonormalBasis

NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal distribution
_MAX_STEPS, _MAX_NEWTON_STEPS = 5_000, 100
_TOLERANCE = 1e-11  # relative to the scale


class _HuberSums(NamedTuple):
    products: SplitGramMatrix  # of the inliers: the rows within the threshold
    gradients: np.ndarray  # two columns: of the inliers, and of the outliers per unit of threshold
    below_median_count: float  # rows whose absolute residual is below the median


class _SampleCorrection(NamedTuple):
    """The sums over all rows minus their estimates from the sample, in basis coordinates."""

    products: np.ndarray | float = 0.0
    inlier_gradient: np.ndarray | float = 0.0
    outlier_gradient: np.ndarray | float = 0.0
    below_median_count: float = 0.0


@dataclass(frozen=True, eq=False)
class _HuberIterate(LossIterate[_HuberSums]):
    k: float
    scale: float  # 0 once most rows are fitted exactly

    @property
    def _typical_row_norm(self) -> float:
        return math.sqrt(len(self.coordinates) / self.basis.predictor.equations.rows)

    def compute_squared_distances(self, points: Points, residuals: np.ndarray) -> np.ndarray:
        root_weights = np.sqrt(points.precision_weights)
        magnitudes = np.abs(residuals) * root_weights
        margins = np.minimum(np.abs(magnitudes - self.k * self.scale), np.abs(magnitudes - NORMAL_MAD * self.scale))
        # The scale may also change, by as much as a typical row's residual.
        return (margins / (np.sqrt(points.lengths) * root_weights + self._typical_row_norm)) ** 2

    def compute_sums(self, points: Points, residuals: np.ndarray) -> _HuberSums:
        root_weights = np.sqrt(points.precision_weights)
        scaled_residuals = residuals * root_weights
        magnitudes, weights = np.abs(scaled_residuals), points.counts * root_weights
        is_inlier = magnitudes <= self.k * self.scale
        return _HuberSums(
            points.compute_cross_products(weights * root_weights * is_inlier),
            points.rows.compute_cross_products(
                np.array([scaled_residuals * is_inlier, np.sign(scaled_residuals) * ~is_inlier]) * weights
            ),
            float(points.counts @ (magnitudes < NORMAL_MAD * self.scale)),
        )

    def optimise_on_sample(self, sample: Points, sums: _HuberSums | None, radius: float) -> Self | None:
        root_weights = np.sqrt(sample.precision_weights)
        correction = self._compute_correction(sample, sums)
        sample = replace(sample, target=sample.compute_residuals(self.basis, 0 * self.coordinates, self.dither))
        target_scale = compute_median_magnitude(sample.target * root_weights)
        min_scale = max(1e-11 * target_scale, 20 * self.dither * float(np.median(root_weights)))
        total_count = self.basis.predictor.equations.rows if sums else float(sample.counts.sum())
        iterate = self
        for iteration in range(_MAX_STEPS):
            scaled_residuals = sample.compute_residuals(self.basis, iterate.coordinates) * root_weights
            scale = (
                _compute_weighted_median(
                    np.abs(scaled_residuals), sample.counts, total_count, correction.below_median_count
                )
                / NORMAL_MAD
            )
            if scale <= min_scale:
                return replace(iterate, scale=0.0)
            displacement = iterate.coordinates - self.coordinates
            step = _NewtonStep(
                self.basis, sample, correction, scaled_residuals, displacement, self.k * scale
            ).compute_step(try_newton=iteration < _MAX_NEWTON_STEPS)
            previous = iterate
            iterate = replace(iterate, coordinates=iterate.coordinates + step, scale=scale)
            if (
                iterate._compute_distance(previous) * self._typical_row_norm
                <= _TOLERANCE * scale + 1e-15 * target_scale
            ):
                return iterate
        return None

    def is_global_optimum(self, previous: Self, radius: float) -> bool:
        return not self.scale or self._compute_distance(previous) <= max(radius, self.dither / self._typical_row_norm)

    def _compute_distance(self, other: Self) -> float:
        scale_distance = abs(self.scale - other.scale) * max(self.k, NORMAL_MAD) / self._typical_row_norm
        return max(float(np.linalg.norm(self.coordinates - other.coordinates)), scale_distance)

    def _compute_correction(self, sample: Points, sums: _HuberSums | None) -> _SampleCorrection:
        if sums is None:
            return _SampleCorrection()
        sample_sums = self.compute_sums(sample.exclude_certain_rows(), self.compute_residuals(sample))
        inlier_gradient, outlier_gradient = self.basis.coordinates(sums.gradients - sample_sums.gradients).T
        return _SampleCorrection(
            self.basis.matrix(sums.products.merge(sample_sums.products, sign=-1)),
            inlier_gradient,
            outlier_gradient,
            sums.below_median_count - sample_sums.below_median_count,
        )


class _NewtonStep(NamedTuple):
    basis: OrthonormalBasis
    sample: Points
    correction: _SampleCorrection
    scaled_residuals: np.ndarray
    displacement: np.ndarray  # since the sums were computed
    threshold: float

    def compute_step(self, try_newton: bool) -> np.ndarray:
        """Return the Newton step if `try_newton` and it halves the gradient; else the slower, monotone IRLS step."""
        negative_gradient = self._compute_negative_gradient(np.zeros(len(self.displacement)))
        magnitudes = np.abs(self.scaled_residuals)
        if try_newton:
            step = self._solve_weighted(magnitudes <= self.threshold, negative_gradient)
            if np.linalg.norm(self._compute_negative_gradient(step)) <= 0.5 * np.linalg.norm(negative_gradient):
                return step
        return self._solve_weighted(self.threshold / np.maximum(magnitudes, self.threshold), negative_gradient)

    def _compute_negative_gradient(self, step: np.ndarray) -> np.ndarray:
        sample = self.sample
        correction = self.correction
        root_weights = np.sqrt(self.sample.precision_weights)
        scaled_residuals = self.scaled_residuals - self.basis.fitted(sample.rows, step) * root_weights
        sample_gradient = self.basis.coordinates(
            sample.compute_weighted_sums(
                np.clip(scaled_residuals, -self.threshold, self.threshold) * root_weights * sample.counts
            )
        )
        return (
            sample_gradient
            + correction.inlier_gradient
            - np.dot(correction.products, self.displacement + step)
            + self.threshold * correction.outlier_gradient
        )

    def _solve_weighted(self, robust_weights: np.ndarray, negative_gradient: np.ndarray) -> np.ndarray:
        weights = robust_weights * self.sample.counts * self.sample.precision_weights
        matrix = self.basis.matrix(self.sample.compute_cross_products(weights)) + self.correction.products
        # The matrix is singular if a level has no inliers.
        return np.linalg.solve(matrix + 1e-13 * np.eye(len(matrix)), negative_gradient)


class HuberFit(NamedTuple):
    coordinates: np.ndarray
    scale: float
    is_unique: bool  # False if, for example, both rows of a level exceed the threshold


def fit_huber(basis: OrthonormalBasis, dataset: TrainingDataset, k: float) -> HuberFit:
    iterate, sample = minimise_loss(
        _HuberIterate(basis, basis.predictor.factor.rotated_target, 0.0, k, math.inf), dataset
    )
    eigenvalues = np.linalg.eigvalsh(
        basis.matrix(iterate.compute_sums(sample, iterate.compute_residuals(sample)).products)
    )
    return HuberFit(iterate.coordinates, iterate.scale, bool(eigenvalues.min() > 1e-10))


def _compute_weighted_median(
    magnitudes: np.ndarray, counts: np.ndarray, total_count: float, count_below: float
) -> float:
    order = magnitudes.argsort()
    cumulative_counts = count_below + counts[order].cumsum()
    # For an even count these are the middle two. The 0.25 margin allows for rounding in `counts`.
    indices = np.searchsorted(cumulative_counts, [total_count / 2 - 0.25, total_count / 2 + 0.25])
    return float(magnitudes[order[np.minimum(indices, len(order) - 1)]].mean())
