"""Distinguishing exact from near collinearity, without recomputing the Gram matrix in extended precision.

A float64 Gram matrix cannot resolve a residual below about 1e-8 of its column. Computed on the rows, x - Xb is accurate
to 1e-16. The error in b leaves a linear combination of the other columns, which the same pass measures.
"""

from dataclasses import replace

import numpy as np

from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.keys import ColumnKey
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.estimators.least_squares import (
    estimate_least_squares_error,
    find_uncertain_dependencies,
    is_rank_uncertain,
)
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.factor import RANK_TOLERANCE
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sufficient_statistics.gram_matrix import ACCEPTABLE_ERROR
from leastwise.sufficient_statistics.moments import SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations


def verify_rank(equations: NormalEquations, training: TrainingDataset) -> NormalEquations:
    """Mark the rank of `equations` as verified if it is the only source of imprecision, and a pass over `training`
    shows that every dropped column is exactly redundant.
    """
    if equations.design.spec.instruments or not training.dataset.is_on_host or not is_rank_uncertain(equations):
        return equations
    factor = equations.factor
    verified = replace(equations, verified_factor=factor)
    if estimate_least_squares_error(verified) > ACCEPTABLE_ERROR:
        return equations

    predictor = Predictor(equations, equations.unshift_coefficients(factor.slopes), factor.kept)
    null_space = to_float64(factor.null_space)[equations.columns.sizes[~factor.kept] > 0]
    reordered_null_space = to_float64(predictor.layout.reorder_columns(null_space))

    def sum_residual_products(rows: DesignBatch, residual_block: ResidualBlock) -> tuple[np.ndarray, np.ndarray]:
        residuals = residual_block.block.columns.multiply_rows(reordered_null_space)
        weighted = residuals if rows.weights is None else residuals * rows.weights[residual_block.span]
        return np.einsum("ij,ij->i", residuals, weighted), residual_block.block.columns.compute_cross_products(weighted)

    squares, products = reduce_residual_blocks(predictor, training, sum_residual_products)
    fitted = to_float64(predictor.layout.reorder_columns(factor.inverse)) @ products
    unexplained_squares = squares - np.einsum("ij,ij->j", fitted, fitted)
    rounding_error = (RANK_TOLERANCE * np.abs(null_space) @ equations.lengths[:-1]) ** 2
    return verified if np.all(unexplained_squares + ACCEPTABLE_ERROR * squares <= rounding_error) else equations


def reuse_verified_rank(equations: NormalEquations, previous_statistics: SufficientStatistics) -> NormalEquations:
    """Mark the rank of `equations` as verified if `previous_statistics` had all its uncertain columns as redundant."""
    if equations.design.spec.instruments or not is_rank_uncertain(equations):
        return equations
    return (
        replace(equations, verified_factor=equations.factor)
        if _find_uncertain_columns(equations)
        <= _find_uncertain_columns(NormalEquations.from_statistics(previous_statistics))
        else equations
    )


def _find_uncertain_columns(equations: NormalEquations) -> set[ColumnKey]:
    dropped_indices = np.flatnonzero(~equations.factor.kept)
    return {equations.design.keys[column] for column in dropped_indices[find_uncertain_dependencies(equations)]}
