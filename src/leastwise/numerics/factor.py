"""Rank-revealing Cholesky factorisation in column order, in either precision.

Row operations on [X'X | I] turn the left half into the triangle R of X = QR, and the right half into the inverse of R'.
That inverse maps any row of X to its coordinates in the orthonormal basis Q, in which later computations are well
conditioned. When a column is eliminated, its right half holds its regression on the earlier columns, and its pivot is
the residual sum of squares. If the pivot is within rounding error of 0, the column is redundant and is dropped. The
target is eliminated last, so its regression is the least-squares fit, and its pivot the residual sum of squares.
"""

from dataclasses import dataclass, replace

import numpy as np

from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    compute_next_power_of_two,
    compute_sqrt,
    is_extended,
    scale_by_powers_of_two,
    set_entries,
    to_float64,
)
from leastwise.numerics.products import matmul_transposed

RANK_TOLERANCE = 1e-15  # a residual below this fraction of the cancelled terms is rounding error in the data
_BASE_CASE_ROWS = 8  # rows eliminated one by one; larger ranges are halved and joined by a matrix product
_UPDATE_BLOCK_ROWS = 512  # rows updated at a time, which bounds the temporary products


@dataclass(frozen=True, eq=False)
class CholeskyFactor:
    """The factor of the cross-products of p columns and a target, of which `rank` columns are kept."""

    kept: np.ndarray  # Boolean mask of length p
    upper: np.ndarray  # rank x p: every column in the orthonormal basis
    rotated_target: np.ndarray  # rank: the rotated target Q'y
    inverse: Numbers  # rank x p: maps a data row to that basis
    null_space: Numbers  # null space: for each redundant column, p coefficients of a zero combination
    slopes: Numbers  # p: the regression of the target on the kept columns
    rss: float

    @property
    def rank(self) -> int:
        return len(self.upper)


def compute_cholesky(
    gram: Numbers, norms: np.ndarray, rounding_error: np.ndarray, kept: np.ndarray | None = None
) -> CholeskyFactor:
    """Factor `gram`, whose last column is the target's.

    `norms` are the uncentred column norms. Entry (i, j) has error sqrt(rounding_error[i] * rounding_error[j]). `kept`
    fixes the mask of kept columns to that of an earlier factorisation.
    """
    size = gram.shape[0]
    target = size - 1
    scale = 1 / compute_next_power_of_two(np.sqrt(np.abs(np.diag(to_float64(gram)))))
    elimination = _Elimination(gram, scale, norms * scale, np.sqrt(rounding_error) * scale, kept)
    elimination.run(0, size)
    if kept is not None and elimination.needs_permutation:
        return compute_permuted_cholesky(gram, norms, rounding_error, kept)

    kept_mask, work = elimination.kept, elimination.work
    upper = np.triu(to_float64(work)[:, :size])[kept_mask]
    upper /= scale
    null_space = allocate_zeros((len(elimination.relations), size), is_extended(gram))
    for i, (column, null_vector) in enumerate(elimination.relations.items()):
        set_entries(null_space, i, scale_by_powers_of_two(null_vector, scale / scale[column]))
    return CholeskyFactor(
        kept=kept_mask[:target],
        upper=upper[:, :target],
        rotated_target=upper[:, target],
        inverse=scale_by_powers_of_two(work[kept_mask, size : size + target], scale[:target]),
        null_space=null_space[:-1, :target],
        slopes=-null_space[-1, :target],
        rss=float(elimination.rss / scale[target] ** 2),
    )


def find_independent_columns(
    gram: Numbers, norms: np.ndarray, rounding_error: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Return the mask of the columns that are kept when they are eliminated in `order`."""
    indices = np.append(order, len(order))
    return compute_cholesky(gram[np.ix_(indices, indices)], norms[indices], rounding_error[indices]).kept[
        order.argsort()
    ]


def compute_permuted_cholesky(
    gram: Numbers, norms: np.ndarray, rounding_error: np.ndarray, kept: np.ndarray
) -> CholeskyFactor:
    """Factor with the columns not in `kept` eliminated last, because they depend on later columns."""
    order = np.argsort(~kept, kind="stable")
    indices, inverse_order = np.append(order, len(order)), order.argsort()
    permuted = compute_cholesky(gram[np.ix_(indices, indices)], norms[indices], rounding_error[indices], kept[order])
    return replace(
        permuted,
        kept=permuted.kept[inverse_order],
        upper=permuted.upper[:, inverse_order],
        inverse=permuted.inverse[:, inverse_order],
        null_space=permuted.null_space[order[~permuted.kept].argsort()][:, inverse_order],
        slopes=permuted.slopes[inverse_order],
    )


class _Elimination:
    """Recursive elimination on columns scaled to similar magnitudes, as double-double products require."""

    def __init__(
        self,
        gram: Numbers,
        scale: np.ndarray,
        norms: np.ndarray,
        rounding_error: np.ndarray,
        fixed_kept: np.ndarray | None,
    ) -> None:
        self.size = size = gram.shape[0]
        self.norms, self.noise, self.given = norms, rounding_error, fixed_kept
        self.work = allocate_zeros((size, 2 * size), is_extended(gram))
        for row_slice in _split_row_range(0, size):
            set_entries(
                self.work,
                (row_slice, slice(size)),
                scale_by_powers_of_two(gram[row_slice], np.outer(scale[row_slice], scale)),
            )
        set_entries(self.work, (np.arange(size), size + np.arange(size)), 1.0)
        self.kept = np.zeros(size, bool)
        self.relations: dict[int, Numbers] = {}  # of each redundant column and, last, of the target
        self.rss = 0.0
        self.needs_permutation = False  # whether a column excluded by `fixed_kept` is independent of earlier ones

    def run(self, start: int, stop: int) -> None:
        if stop - start <= _BASE_CASE_ROWS:
            for row in range(start, stop):
                self._eliminate_pivot(row, stop)
            return
        middle = (start + stop) // 2
        self.run(start, middle)
        eliminated = self.work[start:middle].T
        for row_slice in _split_row_range(middle, stop):
            active_columns = slice(row_slice.start, self.size + middle)  # both halves are triangles
            add_to_entries(
                self.work,
                (row_slice, active_columns),
                matmul_transposed(-eliminated[row_slice], eliminated[active_columns]),
            )
        self.run(middle, stop)

    def _eliminate_pivot(self, row: int, stop: int) -> None:
        work, size = self.work, self.size
        pivot = float(to_float64(work)[row, row])
        multipliers = np.abs(to_float64(work)[row, size:])
        exceeds_tolerance = pivot > max(RANK_TOLERANCE * (multipliers @ self.norms), multipliers @ self.noise) ** 2
        if row == size - 1:
            self.rss = pivot if exceeds_tolerance else 0.0
        elif self.given is None:
            self.kept[row] = exceeds_tolerance
        else:
            self.kept[row] = self.given[row] and pivot > 0
            if exceeds_tolerance and not self.given[row] and self.given[row:].any():
                self.needs_permutation = True
        if not self.kept[row]:
            self.relations[row] = work[row, size:].copy()
            set_entries(work, row, 0.0)
            return
        active_columns = slice(row, size + row + 1)
        set_entries(work, (row, active_columns), work[row, active_columns] * (1 / compute_sqrt(work[row, row])))
        if row + 1 < stop:
            below = slice(row + 1, stop)
            add_to_entries(work, (below, active_columns), -work[row, below, None] * work[row, active_columns])


def _split_row_range(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + _UPDATE_BLOCK_ROWS, stop)) for first in range(start, stop, _UPDATE_BLOCK_ROWS)]
