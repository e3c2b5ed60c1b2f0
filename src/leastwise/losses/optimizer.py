"""Minimisation of a piecewise loss, with only a sample of the rows in memory.

While a row stays on one piece, such as one side of a quantile, it contributes only through sums (Portnoy and Koenker,
1997). So each pass sums every row at the current iterate, keeps all rows within a *radius* of another piece, and
samples the others with a probability that decreases with their distance. The sample's loss, corrected by the sums, is
exact for every fit within that radius, and approximate outside it. If its optimum is within the radius, it is the
global optimum. Otherwise it is the next iterate.

Tied rows cannot be ordered by distance. So when the sample omits rows, each target is perturbed by a *dither* of 1e-9
times the median target magnitude.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np

from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.errors import LeastwiseError
from leastwise.losses.points import Points, compute_median_magnitude
from leastwise.numerics.sampling import compute_sampling_keys
from leastwise.results.basis import OrthonormalBasis
from leastwise.sources.threads import limit_blas_threads, merge

MIN_SAMPLE_SIZE = 30_000
_ROWS_PER_COLUMN = 100
_DITHER = 1e-9
_TIE_TOLERANCE = 1_000  # in multiples of the dither
_MAX_SAMPLE_VALUES = 50_000_000  # rows times columns
_PASSES_BEFORE_GROWTH = 3  # after this many passes, each has a larger sample
_SAMPLE_GROWTH_FACTOR = 1.5
_MAX_PASSES = 40


@dataclass(frozen=True, eq=False)
class LossIterate[Sums](ABC):
    basis: OrthonormalBasis
    coordinates: np.ndarray
    dither: float

    def compute_residuals(self, points: Points) -> np.ndarray:
        return points.compute_residuals(self.basis, self.coordinates, self.dither)

    @abstractmethod
    def compute_squared_distances(self, points: Points, residuals: np.ndarray) -> np.ndarray:
        """Return the squared displacement of the fit that would move each row to another piece."""

    @abstractmethod
    def compute_sums(self, points: Points, residuals: np.ndarray) -> Sums:
        """Return the sufficient statistics of `points`, valid while each row stays on its piece."""

    @abstractmethod
    def optimise_on_sample(self, sample: Points, sums: Sums | None, radius: float) -> Self | None:
        """Return the optimum of `sample`, corrected by the `sums` of rows with probability < 1; None if none exists."""

    @abstractmethod
    def is_global_optimum(self, previous: Self, radius: float) -> bool:
        """Whether this iterate, computed from `previous` with `radius`, is the optimum of all the rows."""


class LossOptimum[IterateType: LossIterate](NamedTuple):
    iterate: IterateType
    sample: Points  # includes every row that is near another piece


class _PassResult(NamedTuple):
    sample: list[Points]
    row_count: int
    sums: object


def minimise_loss[IterateType: LossIterate](
    start: IterateType, dataset: TrainingDataset, sample_multiplier: float = 1.0
) -> LossOptimum[IterateType]:
    """Minimise the loss from `start`. `sample_multiplier` scales the sample size per column."""
    sample_size = max(MIN_SAMPLE_SIZE, _ROWS_PER_COLUMN * len(start.coordinates) * sample_multiplier)
    iterate, sample, predictor = start, None, start.basis.predictor
    for pass_count in range(1, _MAX_PASSES):
        _check_size(start.basis, sample_size)
        radii = None if sample is None else _TrustRadii.from_sample(iterate, sample, sample_size)
        map_batch = (
            partial(_sample_uniformly, start.basis, sample_size)
            if radii is None
            else partial(_sample_by_distance, iterate, radii, sample_size)
        )
        pass_result = predictor.map_reduce(dataset, map_batch)
        sample = Points.concatenate_blocks(pass_result.sample)
        has_all_rows = len(sample.target) == pass_result.row_count and bool(np.all(sample.probabilities == 1))
        if radii is None and not has_all_rows:
            iterate = replace(iterate, dither=_DITHER * compute_median_magnitude(sample.target))
        radius = min(radii or [0.0])
        with limit_blas_threads(1):  # BLAS threads slow down products of such narrow matrices
            next_iterate = iterate.optimise_on_sample(sample, None if has_all_rows else pass_result.sums, radius)
        if next_iterate is not None and (
            has_all_rows or (radii is not None and next_iterate.is_global_optimum(iterate, radius))
        ):
            return LossOptimum(next_iterate, sample)
        if next_iterate is None and has_all_rows:
            break
        if next_iterate is None or pass_count >= _PASSES_BEFORE_GROWTH:
            sample_size *= _SAMPLE_GROWTH_FACTOR
        iterate = next_iterate or iterate
    raise LeastwiseError("The fit did not settle. Look for columns that nearly determine each other, or wild weights.")


def _check_size(basis: OrthonormalBasis, sample_size: float) -> None:
    layout = basis.predictor.layout
    if (
        min(sample_size, basis.predictor.equations.rows) * (len(layout.dense) + len(layout.sparse_terms))
        > _MAX_SAMPLE_VALUES
    ):
        raise LeastwiseError(
            f"This fit would need a sample of over {_MAX_SAMPLE_VALUES:,} values in memory, the limit. Use fewer "
            "terms or rows, or a quantile that is less extreme."
        )


class _TrustRadii(NamedTuple):
    """Rows that tie with the fit have a separate radius; otherwise they would fill the whole sample."""

    tied: float
    others: float

    @classmethod
    def from_sample(cls, iterate: LossIterate, sample: Points, sample_size: float) -> _TrustRadii:
        residuals = iterate.compute_residuals(sample)
        squared_distances = iterate.compute_squared_distances(sample, residuals)
        is_tied = np.abs(residuals) <= _TIE_TOLERANCE * iterate.dither
        return cls(
            *(
                _compute_radius(squared_distances[mask], 1 / sample.probabilities[mask], 2 * sample_size)
                for mask in (is_tied, ~is_tied)
            )
        )

    def compute_probabilities(self, iterate: LossIterate, points: Points, residuals: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            inverses = 1 / iterate.compute_squared_distances(points, residuals)
            probabilities = self.others**2 * inverses
            tied = np.flatnonzero(np.abs(residuals) <= _TIE_TOLERANCE * iterate.dither)
            probabilities[tied] = self.tied**2 * inverses[tied]
        return np.fmin(probabilities, 1.0)


def _compute_radius(squared_distances: np.ndarray, counts: np.ndarray, sample_size: float) -> float:
    """Return the radius that samples about `sample_size` rows, estimated from a sample's `squared_distances`."""
    if counts.sum() <= sample_size:
        return math.inf
    order = squared_distances.argsort()
    squared_distances = np.maximum(squared_distances[order], 1e-250)
    counts = counts[order]
    count_inside = counts.cumsum() - counts
    density_outside = (counts / squared_distances)[::-1].cumsum()[::-1]
    with np.errstate(all="ignore"):
        index = min(
            int(np.searchsorted(count_inside + squared_distances * density_outside, sample_size)), len(order) - 1
        )
        return math.sqrt((sample_size - count_inside[index]) / density_outside[index])


def _sample_uniformly(basis: OrthonormalBasis, sample_size: float, batch: DesignBatch) -> _PassResult:
    sampling_rate = (
        1.0 if basis.predictor.equations.rows <= 2 * sample_size else sample_size / basis.predictor.equations.rows
    )
    probabilities = np.minimum(sampling_rate * batch.counts, 1.0)
    chosen = np.flatnonzero(compute_sampling_keys(batch.positions) <= probabilities)
    sample, probabilities = batch.take(chosen), probabilities[chosen]
    blocks = [
        Points.from_block(basis, sample, block).reweight_by_probability(probabilities[block.span])
        for block in basis.predictor.layout.iterate_blocks(sample)
    ]
    return _PassResult(blocks, batch.row_count, None)


def _sample_by_distance(
    iterate: LossIterate, radii: _TrustRadii, sample_size: float, batch: DesignBatch
) -> _PassResult:
    basis, equations = iterate.basis, iterate.basis.predictor.equations

    def sample_block(points: Points) -> _PassResult:
        # Half of the sample is drawn in proportion to leverage, so that rare levels are included.
        probabilities = (
            points.lengths * points.precision_weights * (sample_size / 2 / equations.factor.rank)
            + sample_size / 2 / equations.rows
        )
        probabilities *= points.counts
        residuals = iterate.compute_residuals(points)
        np.maximum(probabilities, radii.compute_probabilities(iterate, points, residuals), out=probabilities)
        chosen = np.flatnonzero(compute_sampling_keys(points.positions) <= probabilities)
        sample = points[chosen].reweight_by_probability(np.minimum(probabilities[chosen], 1.0))
        return _PassResult(
            [sample],
            len(probabilities),
            iterate.compute_sums(replace(points, probabilities=probabilities).exclude_certain_rows(), residuals),
        )

    blocks = basis.predictor.layout.iterate_blocks(batch)
    return reduce(merge, (sample_block(Points.from_block(basis, batch, block)) for block in blocks))
