"""Batched elimination of many small Gram matrices, in either precision. The last axis indexes the matrices.

The algorithm and the rank test are those of `numerics.factor`, without the square roots.
"""

from typing import NamedTuple

import numpy as np

from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    is_extended,
    set_entries,
    to_float64,
)
from leastwise.numerics.factor import RANK_TOLERANCE


class EliminationResult(NamedTuple):
    relations: Numbers  # row i: column coefficients of the residual of column i on the earlier columns
    pivots: np.ndarray  # the sum of squares of that residual, or 0 if it is within rounding error


def eliminate_batched(gram: Numbers, norms: np.ndarray, rounding_error: np.ndarray) -> EliminationResult:
    """Eliminate each matrix of `gram`. Only the upper triangles are read, and they are overwritten."""
    size, _, matrix_count = gram.shape
    relations = allocate_zeros(gram.shape, is_extended(gram))
    pivots = np.zeros((size, matrix_count))
    set_entries(relations, (np.arange(size), np.arange(size)), 1.0)
    tolerances = np.array([RANK_TOLERANCE * norms, np.sqrt(rounding_error)])
    for row in range(size):
        eliminated = slice(row + 1)
        tolerance = np.einsum(
            "jg,ijg->ig", np.abs(to_float64(relations)[row, eliminated]), tolerances[:, eliminated]
        ).max(axis=0)
        exceeds_tolerance = to_float64(gram)[row, row] > tolerance**2
        pivots[row] = to_float64(gram)[row, row] * exceeds_tolerance
        multipliers = gram[row, row + 1 :] * (
            -1.0 * exceeds_tolerance / (gram[row, row] * (1.0 * exceeds_tolerance) + 1.0 * ~exceeds_tolerance)
        )
        for offset, later_row in enumerate(range(row + 1, size)):
            add_to_entries(gram, (later_row, slice(later_row, None)), gram[row, later_row:] * multipliers[offset])
            add_to_entries(relations, (later_row, eliminated), relations[row, eliminated] * multipliers[offset])
    return EliminationResult(relations, pivots)


def compute_linear_combination(multipliers: Numbers, values: Numbers) -> Numbers:
    """Return the sum of `multipliers * values` over the first axis."""
    if not is_extended(multipliers) and not is_extended(values):
        return np.einsum("i...,i...->...", to_float64(multipliers), to_float64(values))
    total = multipliers[0] * values[0]
    for i in range(1, multipliers.shape[0]):
        total = total + multipliers[i] * values[i]
    return total
