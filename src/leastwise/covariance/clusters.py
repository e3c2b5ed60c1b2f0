"""Clustered errors: the scores are summed within each cluster before their cross-products are taken.

Each clustering dimension is scaled by G / (G - 1) (n - 1) / (n - k). Two-way clustering gives V(a) + V(b) - V(a and b).
As in fixest, k excludes the fixed effects that are nested in clusters.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.covariance.heteroskedastic import compute_hc_covariance
from leastwise.covariance.sandwich import compute_weighted_residuals, find_inestimable_directions
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.errors import DataError
from leastwise.formatting import format_count, format_list, quote_text
from leastwise.numerics.accumulators import BufferedAccumulator, KeyedSums
from leastwise.numerics.cells import SplitGramMatrix
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.lookup import hash_key_pairs
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sources.threads import merge

MIN_RELIABLE_CLUSTERS = 30


def compute_clustered_covariance(predictor: Predictor, dataset: TrainingDataset) -> Covariance:
    equations, basis = predictor.equations, OrthonormalBasis.from_predictor(predictor)
    accumulators = predictor.map_reduce(dataset, partial(_sum_batch_scores, basis))
    sums = [accumulator.compute_total() for accumulator in accumulators]  # for each column, then for their intersection
    columns = dataset.spec.clusters
    cluster_counts = {name: len(sums[dimension].keys) for dimension, name in enumerate(columns)}
    coarsest_column = min(cluster_counts, key=cluster_counts.__getitem__)
    if cluster_counts[coarsest_column] < 2:
        raise DataError(
            f"Clustered errors need at least two clusters, but column {quote_text(coarsest_column)} has one. "
            "Choose another."
        )

    meats = [_compute_meat(basis, cluster_sums) for cluster_sums in sums]
    meat = meats[0]
    if len(columns) == 2:
        first, second, both = meats
        meat = first + second - both
    inestimable = [_find_inestimable(basis, meats[dimension], sums[dimension]) for dimension in range(len(columns))]
    if (
        predictor.factor.rank >= cluster_counts[coarsest_column]
    ):  # too few clusters to detect a row with leverage 1 from the meat
        inestimable.append(compute_hc_covariance(predictor, dataset, CovarianceType.HC2).inestimable_directions)
    directions = [matrix for matrix in inestimable if matrix is not None]
    within = equations.statistics.within
    parameter_count = predictor.estimated_count + (within.unnested_rank if within else 0)
    notes = []
    if cluster_counts[coarsest_column] < MIN_RELIABLE_CLUSTERS:
        notes.append(
            f"With only {cluster_counts[coarsest_column]} clusters in {quote_text(coarsest_column)}, the clustered "
            "errors are rough and often too small."
        )
    return Covariance(
        "clustered by "
        + format_list(f"{name} ({format_count(size, 'cluster')})" for name, size in cluster_counts.items()),
        df=cluster_counts[coarsest_column] - 1,
        matrix=meat * (equations.rows - 1) / (equations.rows - parameter_count),
        clusters=tuple(cluster_counts.values()),
        inestimable_directions=np.vstack(directions) if directions else None,
        notes=tuple(notes),
    )


def _find_inestimable(basis: OrthonormalBasis, meat: np.ndarray, sums: KeyedSums) -> np.ndarray | None:
    """Return the directions whose variance cannot be estimated from the cluster score `sums`, if any.

    A term for a group of clusters, as in an event study, reduces the rank of `meat` by one without making a variance
    inestimable, so the rank threshold is lowered. But a cluster that is a group by itself has a zero score, and its
    variance is inestimable.
    """
    cluster_count = len(sums.keys)
    directions = find_inestimable_directions(basis, meat, cluster_count)
    if directions is None:
        return None
    score_norms = np.abs(sums.dense).sum(axis=1)
    if sums.sparse is not None:
        score_norms += abs(sums.sparse).sum(axis=1)
    if score_norms.min() <= 1e-10 * score_norms.max():
        return directions
    return find_inestimable_directions(basis, meat, cluster_count - max(cluster_count // 4, 1))


def _sum_batch_scores(basis: OrthonormalBasis, batch: DesignBatch) -> tuple[BufferedAccumulator[KeyedSums], ...]:
    groupings = [*batch.clusters, hash_key_pairs(*batch.clusters)] if len(batch.clusters) == 2 else batch.clusters
    return reduce(
        merge,
        (
            _sum_block_scores(basis, groupings, batch, residual_block)
            for residual_block in basis.predictor.iter_residual_blocks(batch)
        ),
    )


def _sum_block_scores(
    basis: OrthonormalBasis, groupings: Sequence[np.ndarray], batch: DesignBatch, residual_block: ResidualBlock
) -> tuple[BufferedAccumulator[KeyedSums], ...]:
    # Unless cancellation requires double-double, change basis after summing the rows.
    values = basis.rows(residual_block.block) if basis.predictor.extended else residual_block.block.columns
    scores = values.scale_by(compute_weighted_residuals(basis.predictor, batch, residual_block))
    by_row = scores.dense.T.copy()
    return tuple(KeyedSums(keys[residual_block.span], by_row, scores.sparse).to_accumulator() for keys in groupings)


def _compute_meat(basis: OrthonormalBasis, sums: KeyedSums) -> np.ndarray:
    dense, cluster_count = sums.dense.T, len(sums.keys)
    if not basis.predictor.extended:
        mixing, dense_count = to_float64(basis.dense_transform), len(dense)
        dense = mixing[:, :dense_count] @ dense
        if sums.sparse is not None:
            dense += (sums.sparse @ mixing[:, dense_count:].T).T
    return basis.matrix(SplitGramMatrix.from_blocks(dense, sums.sparse)) * cluster_count / (cluster_count - 1)
