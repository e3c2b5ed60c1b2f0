"""The standard errors of quantile and Huber fits, from the residuals of all the rows."""

import heapq
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.blocks import Block
from leastwise.design.keys import TARGET
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.losses.points import Points, compute_median_magnitude
from leastwise.numerics.cells import SplitGramMatrix
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.quantiles import QuantileSketch
from leastwise.numerics.weighted_moments import WeightedMoments
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.loss import PinballSums
from leastwise.results.predictor import Predictor, ResidualBlock

MAX_REPORTED_ROWS = 5
_QUARTILES = np.array([0.25, 0.75])
_BRACKET_FRACTION = 0.02  # of the rows, on each side of a sample quartile
_KERNEL_CUTOFF = 9  # bandwidths, beyond which the kernel weight is below rounding error
_MAX_SKETCH_VALUES = 2_000_000


class ResidualDispersion(NamedTuple):
    """The dispersion of a quantile fit's residuals, each times its precision weight as in quantreg."""

    moments: WeightedMoments
    sketch: QuantileSketch  # exact near the quartiles
    pinball: PinballSums

    @classmethod
    def compute_from_residuals(
        cls, predictor: Predictor, dataset: TrainingDataset, sample: Points, residuals: np.ndarray
    ) -> ResidualDispersion:
        probabilities = np.add.outer(_QUARTILES, [-_BRACKET_FRACTION, _BRACKET_FRACTION]).ravel()
        edges = np.quantile(
            residuals * sample.precision_weights, probabilities, weights=sample.counts, method="inverted_cdf"
        )
        edges += 1e-6 * (edges[3] - edges[0]) * np.array([-1, 1, -1, 1])  # tied rows may round either way
        if sample.probabilities.min() == 1:  # every row is in the sample, and they may be too few for such brackets
            edges = np.repeat([-np.inf, np.inf], [1, 3])
        return reduce_residual_blocks(
            predictor, dataset, partial(cls._from_block, edges, compute_median_magnitude(sample.target))
        )

    @classmethod
    def _from_block(
        cls, edges: np.ndarray, target_scale: float, batch: DesignBatch, residual_block: ResidualBlock
    ) -> ResidualDispersion:
        row_slice = residual_block.span
        precisions = batch.get_precision_weights(residual_block.span)
        counts = batch.get_frequencies(row_slice)
        values = residual_block.residuals * precisions
        below = values < edges[0]
        above = values > edges[3]
        between = (values > edges[1]) & (values < edges[2])
        near = np.flatnonzero(~(below | above | between))
        # Only the counts of the other rows matter, so they are assigned to a bracket edge.
        edge_counts = [
            (edge, counts @ mask) for edge, mask in zip(edges[[0, 1, 3]], (below, between, above), strict=True)
        ]
        kept = np.array([edge_count for edge_count in edge_counts if edge_count[1]]).reshape(-1, 2)
        sketch = QuantileSketch.from_values(
            np.append(values[near], kept[:, 0]), np.append(counts[near], kept[:, 1]), _MAX_SKETCH_VALUES
        )
        actual = np.abs(to_float64(batch.parts[TARGET])[row_slice])
        return cls(
            WeightedMoments.from_values(values, counts),
            sketch,
            PinballSums.from_residuals(actual, residual_block.residuals, counts * precisions, target_scale),
        )

    @property
    def scale(self) -> float:
        lower, upper = self.sketch.quantiles(_QUARTILES)
        return min(math.sqrt(self.moments.squares / (self.moments.weight - 1)), float(upper - lower) / 1.34)


def compute_bandwidth(quantile: float, row_count: int) -> float:
    """Return the Hall-Sheather bandwidth, in standard deviations of a normal distribution."""
    from scipy.special import ndtri

    z = ndtri(quantile)
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    half_width = (ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z * z + 1) / row_count) ** (1 / 3)
    while half_width > min(quantile, 1 - quantile):
        half_width /= 2
    return float(ndtri(quantile + half_width) - ndtri(quantile - half_width))


def compute_kernel_products(
    predictor: Predictor, dataset: TrainingDataset, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted cross-products with and without the kernel density of the residuals at 0."""
    basis = OrthonormalBasis.from_predictor(predictor)

    def map_block(batch: DesignBatch, residual_block: ResidualBlock) -> tuple[SplitGramMatrix, SplitGramMatrix | None]:
        columns = residual_block.block.columns
        roots = batch.get_precision_weights(residual_block.span)
        magnitudes = np.abs(residual_block.residuals) * roots / width
        if batch.frequency_weights is not None:
            roots = roots * np.sqrt(batch.frequency_weights[residual_block.span])
        near = np.flatnonzero(magnitudes < _KERNEL_CUTOFF)
        cells = None if columns.cells is None else columns.cells[near]
        values = basis.rows(Block(residual_block.span, residual_block.block.dense[:, near], cells))
        dense = values.scale_by(roots[near] * np.exp(-0.25 * magnitudes[near] ** 2)).compute_gram_matrix()
        if not predictor.design.spec.weights:
            return dense, None
        return dense, basis.rows(residual_block.block).scale_by(roots).compute_gram_matrix()

    near, unweighted_products = reduce_residual_blocks(predictor, dataset, map_block)
    hessian = basis.matrix(near) / (width * math.sqrt(2 * math.pi))
    return hessian, np.eye(len(hessian)) if unweighted_products is None else basis.matrix(unweighted_products)


@dataclass(frozen=True)
class _LargestResiduals:
    rows: tuple[tuple[float, int], ...]  # (absolute scaled residual, row position)

    def merge(self, other: _LargestResiduals) -> _LargestResiduals:
        return _LargestResiduals(tuple(heapq.nlargest(MAX_REPORTED_ROWS, self.rows + other.rows)))


class HuberStatistics(NamedTuple):
    """The residual statistics of a Huber fit."""

    squares: float
    outlier_count: int  # rows with a robust weight below 1
    extreme_outlier_count: int  # rows with a robust weight below 0.5
    largest_residuals: _LargestResiduals
    hessian: SplitGramMatrix | None  # the cross-products of the inliers, if `with_hessian`

    @classmethod
    def compute_from_residuals(
        cls, predictor: Predictor, dataset: TrainingDataset, threshold: float, with_hessian: bool
    ) -> HuberStatistics:
        basis = OrthonormalBasis.from_predictor(predictor)

        def map_block(batch: DesignBatch, residual_block: ResidualBlock) -> HuberStatistics:
            row_slice = residual_block.span
            precisions = batch.get_precision_weights(residual_block.span)
            counts = batch.get_frequencies(row_slice)
            magnitudes = np.abs(residual_block.residuals) * np.sqrt(precisions)
            outliers = np.flatnonzero(magnitudes > threshold)
            top = outliers
            if len(outliers) > MAX_REPORTED_ROWS:
                top = outliers[np.argpartition(-magnitudes[outliers], MAX_REPORTED_ROWS)[:MAX_REPORTED_ROWS]]
            largest = _LargestResiduals(
                tuple(zip(magnitudes[top].tolist(), batch.get_positions(row_slice)[top].tolist(), strict=True))
            )
            hessian = None
            if with_hessian:
                hessian = Points.from_block(basis, batch, residual_block.block).compute_cross_products(
                    counts * precisions * (magnitudes <= threshold)
                )
            squares = float(counts @ np.minimum(magnitudes, threshold) ** 2)
            return cls(
                squares, int(counts[outliers].sum()), int(counts @ (magnitudes > 2 * threshold)), largest, hessian
            )

        return reduce_residual_blocks(predictor, dataset, map_block)

    def compute_sigma(self, row_count: int, rank: int) -> float:
        """Return the scale that replaces sigma in least-squares standard errors (Huber, 1981, section 7.6)."""
        inlier_fraction = 1 - self.outlier_count / row_count
        variance = inlier_fraction * (1 - inlier_fraction) * row_count / (row_count - 1)
        correction = 1 + rank * variance / (row_count * inlier_fraction**2)
        return math.sqrt(self.squares / (row_count - rank)) * correction / inlier_fraction
