"""Newey-West errors: the products of scores j rows apart have the Bartlett weight 1 - j / (lags + 1).

That weight is the fraction of the windows of lags + 1 rows containing one of the two rows that contain both. So the
meat is the cross-product of the window sums, which cumulative sums give at a cost that is independent of `lags`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from leastwise.covariance.sandwich import compute_scores, find_inestimable_directions, reduce_residual_blocks
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.errors import require
from leastwise.formatting import format_count
from leastwise.numerics.cells import SplitGramMatrix, SplitMatrix
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.predictor import Predictor, ResidualBlock

_MAX_LAGS = 10_000
MAX_SPARSE_LAGS = 100  # sparse columns cost in proportion to the lags, so above this they are densified


@dataclass(frozen=True, eq=False)
class HacSegment:
    """The meat of consecutive rows, with the first and last `lags` scores for merging with adjacent segments."""

    lags: int
    meat: SplitGramMatrix
    head: SplitMatrix
    tail: SplitMatrix

    @classmethod
    def from_scores(cls, scores: SplitMatrix, lags: int) -> HacSegment:
        return cls(lags, _compute_meat(scores, lags), scores[:lags].copy(), _take_last_rows(scores, lags).copy())

    def merge(self, later: HacSegment) -> HacSegment:
        lags = self.lags
        boundary = self.tail.append_rows(later.head)
        boundary_meat = (
            _compute_meat(boundary, lags)
            .merge(_compute_meat(self.tail, lags), sign=-1)
            .merge(_compute_meat(later.head, lags), sign=-1)
        )
        head = self.head.append_rows(later.head)
        tail = self.tail.append_rows(later.tail)
        return HacSegment(
            lags, self.meat.merge(later.meat).merge(boundary_meat), head[:lags], _take_last_rows(tail, lags)
        )


def compute_default_lags(period_count: int) -> int:
    return math.floor(4 * (period_count / 100) ** (2 / 9))


def validate_lags(lags: int, observation_count: int, unit: str) -> int:
    require(
        lags <= min(observation_count - 1, _MAX_LAGS),
        f"lags must be at most {_MAX_LAGS:,}, and fewer than the {format_count(observation_count, unit)}.",
    )
    return lags


def compute_newey_west(predictor: Predictor, dataset: TrainingDataset, requested_lags: int | None) -> Covariance:
    """Return the Newey-West covariance, with the rows in input order."""
    row_count = predictor.equations.rows
    lags = validate_lags(
        compute_default_lags(row_count) if requested_lags is None else int(requested_lags), row_count, "row"
    )
    if lags > MAX_SPARSE_LAGS:
        predictor = replace(predictor, use_sparse_codes=False)
    basis = OrthonormalBasis.from_predictor(predictor)

    def map_block(batch: DesignBatch, residual_block: ResidualBlock) -> HacSegment:
        return HacSegment.from_scores(compute_scores(basis, batch, residual_block), lags)

    meat = basis.matrix(reduce_residual_blocks(predictor, dataset, map_block).meat)
    note = "No time is known, so Newey-West errors take the rows in the order given. To go by a column, use --time."
    inestimable = find_inestimable_directions(basis, meat, row_count)
    return Covariance(
        f"Newey-West with {format_count(lags, 'lag')}", matrix=meat, inestimable_directions=inestimable, notes=(note,)
    )


def _take_last_rows(scores: SplitMatrix, row_count: int) -> SplitMatrix:
    return scores[max(len(scores) - row_count, 0) :]


def _compute_meat(scores: SplitMatrix, lags: int) -> SplitGramMatrix:
    window = lags + 1
    cumulative_sums = np.pad(scores.dense, ((0, 0), (window, lags))).cumsum(axis=1)
    window_sums = cumulative_sums[:, window:] - cumulative_sums[:, :-window]
    dense_products = np.dot(window_sums, window_sums.T) / window
    if (sparse := scores.sparse) is None:
        return SplitGramMatrix(dense_products, np.zeros((0, len(window_sums))), None)
    from scipy.sparse import diags_array

    smoothed, row_count = sparse, len(scores)
    if row_count > 1:
        offsets = np.arange(-min(lags, row_count - 1), min(lags, row_count - 1) + 1)
        smoothed = (
            diags_array(1 - np.abs(offsets) / window, offsets=offsets, shape=(row_count, row_count), format="csr")
            @ sparse
        )
    return SplitGramMatrix(dense_products, smoothed.T @ scores.dense.T, sparse.T @ smoothed)
