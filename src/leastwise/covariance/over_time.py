"""Newey-West and Driscoll-Kraay errors by period, for rows in any order.

Each batch sums the lag products of its own rows, and returns the scores at the boundaries of its runs of consecutive
periods. Only those can pair with the scores of other batches.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from leastwise.covariance.newey_west import MAX_SPARSE_LAGS, HacSegment, compute_default_lags, validate_lags
from leastwise.covariance.sandwich import compute_scores, find_inestimable_directions, reduce_residual_blocks
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.design.time.history import KeyRuns, LagRange
from leastwise.design.time.timeline import Timeline
from leastwise.errors import require
from leastwise.formatting import format_count
from leastwise.numerics.accumulators import BufferedAccumulator, KeyedSums, create_unique_accumulator
from leastwise.numerics.cells import SplitGramMatrix, SplitMatrix
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.predictor import Predictor, ResidualBlock

_BLOCK_ROWS = 1 << 15
_MIN_RELIABLE_PERIODS = 20


class _LagProducts(NamedTuple):
    meat: SplitGramMatrix | None  # of the pairs with at least one row that is not at a boundary
    keys: list[np.ndarray]
    edges: list[SplitMatrix]


def compute_newey_west_by_period(
    predictor: Predictor, dataset: TrainingDataset, timeline: Timeline, requested_lags: int | None
) -> Covariance:
    def collect_times(batch: DesignBatch) -> BufferedAccumulator[np.ndarray]:
        return create_unique_accumulator(timeline.compute_times(batch.batch)[batch.index])

    period_count = predictor.equations.rows
    if timeline.panel:
        period_count = len(dataset.map_reduce(collect_times, False, predictor.design.fills).compute_total())
    lags = validate_lags(
        compute_default_lags(period_count) if requested_lags is None else int(requested_lags), period_count, "period"
    )
    basis = OrthonormalBasis.from_predictor(replace(predictor, use_sparse_codes=lags <= MAX_SPARSE_LAGS))
    pairs = predictor.map_reduce(dataset, partial(_compute_lag_products, basis, timeline, lags))

    keys = np.concatenate(pairs.keys)
    order = keys.argsort()
    meat = _compute_meat(keys[order], SplitMatrix.concatenate_rows(pairs.edges)[order], lags)
    matrix = basis.matrix(meat if pairs.meat is None else meat.merge(pairs.meat))
    suffix = f" within {timeline.panel}" if timeline.panel else ""
    inestimable = find_inestimable_directions(basis, matrix, predictor.equations.rows)
    return Covariance(
        f"Newey-West with {format_count(lags, 'lag')}{suffix}", matrix=matrix, inestimable_directions=inestimable
    )


def compute_driscoll_kraay(
    predictor: Predictor, dataset: TrainingDataset, timeline: Timeline, requested_lags: int | None
) -> Covariance:
    """Return the Driscoll-Kraay covariance. It matches sandwich::vcovPL with its defaults."""
    basis = OrthonormalBasis.from_predictor(predictor)
    period = timeline.require_period("Driscoll-Kraay")
    equations = predictor.equations

    def sum_by_period(batch: DesignBatch, residual_block: ResidualBlock) -> BufferedAccumulator[KeyedSums]:
        scores = compute_scores(basis, batch, residual_block)
        period_numbers = period.compute_indices(timeline.compute_times(batch.batch)[batch.index[residual_block.span]])
        return KeyedSums(period_numbers, scores.dense.T.copy(), scores.sparse).to_accumulator()

    sums = reduce_residual_blocks(predictor, dataset, sum_by_period).compute_total()
    period_count = len(sums.keys)
    require(period_count > 2, "Driscoll-Kraay errors need at least three periods. Use cluster.")
    lags = validate_lags(
        math.floor(period_count**0.25) if requested_lags is None else int(requested_lags), period_count, "period"
    )
    scores = sums.dense.T if sums.sparse is None else np.vstack([sums.dense.T, sums.sparse.toarray().T])
    meat = basis.matrix(_compute_meat(sums.keys, SplitMatrix(scores), lags))
    note = f"With only {period_count} periods, the Driscoll-Kraay errors are rough and often too small."
    return Covariance(
        f"Driscoll-Kraay with {format_count(lags, 'lag')}",
        df=period_count - 1,
        matrix=meat * equations.rows / (equations.rows - predictor.estimated_count - equations.absorbed),
        inestimable_directions=find_inestimable_directions(basis, meat, period_count),
        notes=(note,) if period_count < _MIN_RELIABLE_PERIODS else (),
    )


def _compute_lag_products(basis: OrthonormalBasis, timeline: Timeline, lags: int, batch: DesignBatch) -> _LagProducts:
    keys = timeline.compute_keys(batch.batch, batch.index)
    scores = SplitMatrix.concatenate_rows(
        [compute_scores(basis, batch, residual_block) for residual_block in basis.predictor.iter_residual_blocks(batch)]
    )
    runs = KeyRuns.from_keys(keys, in_order=True)
    edges = runs.get_edge_indices(LagRange(lags, lags))
    if 2 * len(edges) >= len(keys):
        return _LagProducts(None, [keys], [scores])
    scores = scores[runs.order]
    meat = _compute_meat(runs.keys, scores, lags).merge(_compute_meat(runs.keys[edges], scores[edges], lags), sign=-1)
    return _LagProducts(meat, [runs.keys[edges]], [scores[edges]])


def _compute_meat(keys: np.ndarray, scores: SplitMatrix, lags: int) -> SplitGramMatrix:
    """Return the meat of `scores`, whose `keys` are sorted, with zero scores for missing periods."""
    if not len(keys):
        return HacSegment.from_scores(scores, lags).meat
    offsets = np.append(0, np.minimum(np.diff(keys).view(np.uint64), lags + 1).cumsum().astype(np.int64))

    def build_run(start: int) -> HacSegment:
        block_offsets = np.arange(start, min(start + _BLOCK_ROWS, offsets[-1] + 1))
        nearest = np.searchsorted(offsets, block_offsets)
        return HacSegment.from_scores(scores[nearest].scale_by((offsets[nearest] == block_offsets).astype(float)), lags)

    return reduce(HacSegment.merge, map(build_run, range(0, offsets[-1] + 1, _BLOCK_ROWS))).meat
