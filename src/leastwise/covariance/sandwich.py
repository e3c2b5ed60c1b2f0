"""Functions shared by the sandwich covariance estimators."""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.numerics.cells import SplitMatrix
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sources.dataset import T
from leastwise.sources.threads import merge


def reduce_residual_blocks(
    predictor: Predictor, dataset: TrainingDataset, map_block: Callable[[DesignBatch, ResidualBlock], T]
) -> T:
    """Make one pass over `dataset`, and merge the results of `map_block` on each residual block."""

    def map_batch(batch: DesignBatch) -> T:
        results: Iterator[T] = (
            map_block(batch, residual_block) for residual_block in predictor.iter_residual_blocks(batch)
        )
        return reduce(merge, results)

    return predictor.map_reduce(dataset, map_batch)


def compute_weighted_residuals(predictor: Predictor, batch: DesignBatch, residual_block: ResidualBlock) -> np.ndarray:
    """Return the multipliers that convert design rows to scores."""
    residuals = predictor.get_training_residuals(residual_block)
    if predictor.loss is not None:
        psi = predictor.loss.compute_psi(residuals, batch.get_precision_weights(residual_block.span))
        return psi if batch.frequency_weights is None else psi * batch.frequency_weights[residual_block.span]
    return residuals if batch.weights is None else residuals * batch.weights[residual_block.span]


def compute_scores(basis: OrthonormalBasis, batch: DesignBatch, residual_block: ResidualBlock) -> SplitMatrix:
    return basis.rows(residual_block.block).scale_by(compute_weighted_residuals(basis.predictor, batch, residual_block))


def find_inestimable_directions(basis: OrthonormalBasis, meat: np.ndarray, unit_count: int) -> np.ndarray | None:
    """Return the directions in which the scores sum to zero by construction, or None.

    A row with leverage 1 has one, and so has a cluster with its own indicator term. They cannot be identified if
    `unit_count` is too small for the scores to span the other directions.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(meat)
    tolerance = 1e-14 * (1 + basis.cells)  # a reference level's direction is a difference of all the cells
    is_null = eigenvalues < tolerance * eigenvalues.max(initial=0)
    return eigenvectors[:, is_null].T if is_null.any() and np.sum(~is_null) < unit_count - 1 else None
