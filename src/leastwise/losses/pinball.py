"""Minimisation of the pinball loss, whose two pieces are the positive and the negative residuals."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from leastwise.design.selection import TrainingDataset
from leastwise.losses.interior import PinballSolution, compute_newton_step, minimise_pinball
from leastwise.losses.optimizer import LossIterate, minimise_loss
from leastwise.losses.points import Points
from leastwise.results.basis import OrthonormalBasis

_MAX_SMOOTHED_STEPS = 8
_NEAR_FRACTION = 0.1


class QuantileFit(NamedTuple):
    coordinates: np.ndarray
    is_unique: bool
    sample: Points


@dataclass(frozen=True, eq=False)
class _QuantileIterate(LossIterate[np.ndarray]):
    quantile: float
    is_interpolated: np.ndarray  # whether each sample row is fitted exactly
    has_improved: bool = True  # whether its loss is less than the previous iterate's
    is_sample_only: bool = True  # whether it was computed without the sums over all rows

    def compute_squared_distances(self, points: Points, residuals: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # the residual of a row of zeros never changes sign
            return np.where(points.lengths > 0, residuals**2 / points.lengths, np.inf)

    def compute_sums(self, points: Points, residuals: np.ndarray) -> np.ndarray:
        return points.compute_weighted_sums(
            points.counts * points.precision_weights * (self.quantile - (residuals < 0))
        )

    def optimise_on_sample(self, sample: Points, sums: np.ndarray | None, radius: float) -> Self | None:
        basis, residuals = self.basis, self.compute_residuals(sample)
        if sums is None:
            solution = minimise_pinball(basis, sample, residuals, self.quantile, np.zeros(len(self.coordinates)))
            if solution is None:
                return None
            return replace(
                self, coordinates=self.coordinates + solution.displacement, is_interpolated=solution.is_interpolated
            )

        linear_term = basis.coordinates(sums - self.compute_sums(sample.exclude_certain_rows(), residuals))
        smoothed_step = _compute_smoothed_step(
            basis, sample, residuals, linear_term + basis.coordinates(self.compute_sums(sample, residuals)), radius
        )
        if (
            smoothed_step is not None and self.is_sample_only and np.linalg.norm(smoothed_step) > 2 * radius
        ):  # too far outside the radius to verify
            return replace(self, coordinates=self.coordinates + smoothed_step, is_sample_only=False)
        solution = None if smoothed_step is None else self._solve_near(sample, residuals, linear_term, smoothed_step)
        solution = solution or minimise_pinball(basis, sample, residuals, self.quantile, linear_term)
        if solution is None:
            return None

        changes = basis.fitted(sample.rows, solution.displacement)
        weights = sample.counts * sample.precision_weights
        losses = np.maximum(changes - residuals, 0) - np.maximum(-residuals, 0) - self.quantile * changes
        loss_decrease = linear_term @ solution.displacement - weights @ losses
        tolerance = 1e-10 * weights @ np.abs(changes)
        if loss_decrease > tolerance or np.linalg.norm(solution.displacement) <= radius:
            return replace(
                self,
                coordinates=self.coordinates + solution.displacement,
                is_interpolated=solution.is_interpolated,
                is_sample_only=False,
            )
        return (
            replace(self, is_interpolated=solution.is_interpolated, has_improved=False)
            if loss_decrease >= -tolerance
            else None
        )

    def _solve_near(
        self, sample: Points, residuals: np.ndarray, linear_term: np.ndarray, initial_step: np.ndarray
    ) -> PinballSolution | None:
        """Solve with only the rows nearest to the fit after `initial_step`. Return None if another changes sign."""
        basis = self.basis
        residuals = residuals - basis.fitted(sample.rows, initial_step)
        squared_distances = self.compute_squared_distances(sample, residuals)
        is_near = squared_distances <= np.quantile(squared_distances, _NEAR_FRACTION, method="lower")
        linear_term = linear_term + basis.coordinates(
            self.compute_sums(replace(sample, counts=sample.counts * ~is_near), residuals)
        )
        solution = minimise_pinball(
            basis, sample[np.flatnonzero(is_near)], residuals[is_near], self.quantile, linear_term
        )
        if solution is None or np.any(
            ((residuals < basis.fitted(sample.rows, solution.displacement)) != (residuals < 0)) & ~is_near
        ):
            return None
        is_interpolated = is_near.copy()
        is_interpolated[is_near] = solution.is_interpolated
        return PinballSolution(initial_step + solution.displacement, is_interpolated)

    def is_global_optimum(self, previous: Self, radius: float) -> bool:
        return not self.has_improved or bool(np.linalg.norm(self.coordinates - previous.coordinates) <= radius)


def _compute_smoothed_step(
    basis: OrthonormalBasis, sample: Points, residuals: np.ndarray, negative_gradient: np.ndarray, radius: float
) -> np.ndarray | None:
    """Return a step that approximately zeroes the gradient, by Newton's method with smoothed residual signs."""
    weights = sample.counts * sample.precision_weights
    widths = 4 * radius * np.sqrt(sample.lengths) + 1e-300
    displacement = np.zeros(len(negative_gradient))
    initial_signs = np.clip(residuals / widths, -0.5, 0.5)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_SMOOTHED_STEPS):
            signs = np.clip((residuals - basis.fitted(sample.rows, displacement)) / widths, -0.5, 0.5)
            remaining_gradient = negative_gradient + basis.coordinates(
                sample.compute_weighted_sums(weights * (signs - initial_signs))
            )
            step = compute_newton_step(
                basis, sample, np.where(np.abs(signs) < 0.5, weights / widths, 0.0), remaining_gradient
            )
            displacement += step
            if np.linalg.norm(step) < 0.1 * radius:
                return displacement
    return None


def fit_quantile(basis: OrthonormalBasis, dataset: TrainingDataset, quantile: float) -> QuantileFit:
    start = _QuantileIterate(basis, np.zeros(basis.predictor.factor.rank), 0.0, quantile, np.zeros(0, bool))
    iterate, sample = minimise_loss(start, dataset, sample_multiplier=max(0.1 / min(quantile, 1 - quantile), 1.0))
    is_interpolated = iterate.is_interpolated
    if iterate.dither:
        is_interpolated = is_interpolated | (
            np.abs(sample.compute_residuals(basis, iterate.coordinates)) <= iterate.dither
        )
    coordinates, rank = _interpolate_points(
        basis, sample[np.flatnonzero(is_interpolated & (sample.lengths > 0))], iterate.coordinates
    )
    return QuantileFit(coordinates, rank == len(coordinates), sample)


def _interpolate_points(basis: OrthonormalBasis, points: Points, coordinates: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the nearest coordinates that fit `points` exactly, and the rank of `points`."""
    eigenvalues, eigenvectors = np.linalg.eigh(basis.matrix(points.compute_cross_products(1 / points.lengths)))
    is_determined = eigenvalues > 1e-13 * eigenvalues.max(initial=0)
    eigenvalues, eigenvectors = eigenvalues[is_determined], eigenvectors[:, is_determined]
    for _ in range(2):  # one step of iterative refinement
        negative_gradient = basis.coordinates(
            points.compute_weighted_sums(points.compute_residuals(basis, coordinates) / points.lengths)
        )
        coordinates = coordinates + eigenvectors @ (negative_gradient @ eigenvectors / eigenvalues)
    return coordinates, len(eigenvalues)
