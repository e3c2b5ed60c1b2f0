"""HC0 weights a row by e², HC1 by e² n / (n - k), HC2 by e² / (1 - h) and HC3 by e² / (1 - h)².

Where the leverage h is near 1, both e and 1 - h suffer from cancellation, so the pass is repeated in double-double.
Such a row's score may be large enough to make the sum of the others imprecise, so it is stored separately.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.covariance.sandwich import compute_weighted_residuals, reduce_residual_blocks
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.numerics.cells import SplitGramMatrix
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sources.batch import format_row_positions
from leastwise.sufficient_statistics.normal_equations import InsufficientPrecisionError

UNIT_LEVERAGE_TOLERANCE = 1e-9  # of 1 - h: below it, the leverage counts as 1
_HIGH_LEVERAGE_TOLERANCE = 1e-4
LEVERAGE_EXPONENTS = {CovarianceType.HC2: 0.5, CovarianceType.HC3: 1.0}  # of 1 - h, by which a score is divided


class _Meat(NamedTuple):
    products: SplitGramMatrix
    high_leverage_scores: list[np.ndarray]  # the scores of rows with leverage near 1
    inestimable_directions: list[np.ndarray]  # the directions of rows with leverage 1
    unit_leverage_positions: list[int]  # the positions of those rows


def compute_hc_covariance(
    predictor: Predictor, dataset: TrainingDataset, covariance_type: CovarianceType
) -> Covariance:
    equations, power = predictor.equations, LEVERAGE_EXPONENTS.get(covariance_type, 0.0)
    basis = OrthonormalBasis.from_predictor(predictor)
    meat = reduce_residual_blocks(predictor, dataset, partial(_compute_meat, basis, power))
    if meat.high_leverage_scores and not equations.products.extended:
        raise InsufficientPrecisionError
    if meat.high_leverage_scores and not predictor.extended:
        return compute_hc_covariance(replace(predictor, always_extended=True), dataset, covariance_type)

    matrix = basis.matrix(meat.products)
    if covariance_type is CovarianceType.HC1:
        matrix = matrix * (equations.rows / Inference(predictor).df_resid)
    notes = []
    if meat.unit_leverage_positions:
        notes.append(
            f"Leverage is 1 at {format_row_positions(sorted(meat.unit_leverage_positions))}: the fit passes through "
            f"such a row whatever its value, so the {covariance_type} errors of the terms that rest on it are "
            f"{'undefined' if power else 'too small'}."
        )
    return Covariance(
        covariance_type.value,
        matrix=matrix,
        high_leverage_scores=np.array(meat.high_leverage_scores) if meat.high_leverage_scores else None,
        inestimable_directions=np.array(meat.inestimable_directions) if meat.inestimable_directions else None,
        notes=tuple(notes),
    )


def _compute_meat(basis: OrthonormalBasis, power: float, batch: DesignBatch, residual_block: ResidualBlock) -> _Meat:
    coordinates = basis.rows(residual_block.block)
    weights = batch.get_precision_weights(residual_block.span)
    one_minus_leverage = 1 - basis.compute_squared_norms(coordinates) * weights
    high_leverage = np.flatnonzero(one_minus_leverage < _HIGH_LEVERAGE_TOLERANCE)
    if len(high_leverage) and basis.predictor.extended:
        one_minus_leverage[high_leverage] = basis.compute_one_minus_leverage(
            residual_block.block, high_leverage, weights[high_leverage]
        )
    unit_leverage = high_leverage[one_minus_leverage[high_leverage] < UNIT_LEVERAGE_TOLERANCE]
    positions = batch.get_positions(residual_block.span)[unit_leverage].tolist() if len(unit_leverage) else []

    factors = compute_weighted_residuals(basis.predictor, batch, residual_block)
    if batch.frequency_weights is not None:  # a frequency weight multiplies the squared score
        factors = factors / np.sqrt(batch.frequency_weights[residual_block.span])
    high_leverage_scores, inestimable_directions = [], []
    if power:
        one_minus_leverage[unit_leverage] = np.inf
        factors = factors / one_minus_leverage**power
        for row, vector in zip(high_leverage, basis.coordinates(coordinates[high_leverage].to_dense()).T, strict=True):
            if one_minus_leverage[row] == np.inf:
                inestimable_directions.append(vector / np.linalg.norm(vector))
            else:
                high_leverage_scores.append(vector * factors[row])
        factors[high_leverage] = 0
    return _Meat(
        coordinates.scale_by(factors).compute_gram_matrix(), high_leverage_scores, inestimable_directions, positions
    )
