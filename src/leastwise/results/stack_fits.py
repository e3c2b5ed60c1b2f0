"""Least squares for every group of a `BatchedGramMatrix` at once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from leastwise.design.columns import Design
from leastwise.design.keys import ONE, TARGET, ColumnKey
from leastwise.design.precedence import sort_columns_by_precedence
from leastwise.numerics.double_double import Numbers, is_extended, set_entries, to_float64, to_precision
from leastwise.numerics.stacks import compute_linear_combination, eliminate_batched
from leastwise.sufficient_statistics.gram_matrix import ACCEPTABLE_ERROR, CONSTANT
from leastwise.sufficient_statistics.stack import BatchedGramMatrix, get_diagonals

_TARGET = -1  # index of the target column


def compute_elimination_order(design: Design) -> np.ndarray:
    """Return the design's column indices in elimination order. Of dependent columns, the last is dropped.

    A group may lack the reference level. As in a separate fit, its first level should then be the reference.
    """
    order = sort_columns_by_precedence(design)
    precedence_ranks = order.argsort()
    for term in design.terms:
        for column_block in term.component_columns:
            block_ranks = np.sort(precedence_ranks[column_block.columns])
            order[block_ranks] = order[block_ranks][::-1]
    return order


def list_elimination_keys(design: Design) -> list[ColumnKey]:
    """Return the column keys in elimination order: the constant, the other columns and the target."""
    return [
        ColumnKey(ONE),
        *(design.keys[i] for i in compute_elimination_order(design)[design.slopes]),
        ColumnKey(TARGET),
    ]


@dataclass(frozen=True, eq=False)
class BatchedLeastSquares:
    """The columns are in elimination order, with the target last. The last axis of each array indexes the groups."""

    relations: Numbers
    pivots: np.ndarray
    shift: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray  # the root mean square of each column
    needs_extended: np.ndarray  # whether the group's sums need double-double

    @classmethod
    def fit_groups(cls, grams: BatchedGramMatrix, intercept: bool) -> Self:
        """`grams` has the columns of `list_elimination_keys`, and is overwritten."""
        model_columns = slice(0 if intercept else 1, None)
        weights = grams.weights.copy()
        sums = to_float64(grams.gram)[CONSTANT, model_columns]
        shift = grams.shift[model_columns]
        rounding_error = grams.rounding_error[model_columns]
        norms = np.sqrt(np.abs(get_diagonals(grams.gram)[model_columns] + shift * (2 * sums + weights * shift)))
        relations, pivots = eliminate_batched(grams.gram[model_columns, model_columns], norms, rounding_error)

        # Flag pivots whose propagated rounding error exceeds ACCEPTABLE_ERROR * pivot; they need double-double.
        pivot_errors = np.einsum("ijg,ijg,jg->ig", to_float64(relations), to_float64(relations), rounding_error)
        is_inaccurate = pivot_errors > ACCEPTABLE_ERROR * pivots
        is_inaccurate[_TARGET] &= grams.rows > np.count_nonzero(pivots[:_TARGET], axis=0)
        needs_extended = is_inaccurate.any(axis=0) & (grams.rows >= np.count_nonzero(norms[:_TARGET], axis=0))
        return cls(relations, pivots, shift, grams.rows, weights, norms / np.sqrt(weights), needs_extended)

    def replace_with_extended(self, group_indices: np.ndarray, extended_fits: Self) -> Self:
        """Return a copy with the fits at `group_indices` replaced by `extended_fits`."""
        relations = to_precision(self.relations, extended=True).copy()
        set_entries(relations, (..., group_indices), extended_fits.relations)
        pivots = self.pivots.copy()
        pivots[:, group_indices] = extended_fits.pivots
        return replace(self, relations=relations, pivots=pivots)

    @property
    def extended(self) -> bool:
        return is_extended(self.relations)

    @property
    def kept(self) -> np.ndarray:
        return self.pivots[:_TARGET] > 0

    @cached_property
    def has_fit(self) -> np.ndarray:
        """The mask of the groups that have at least as many rows as nonzero columns."""
        return self.rows >= np.count_nonzero(self.sizes[:_TARGET], axis=0)

    @cached_property
    def df_resid(self) -> np.ndarray:
        df = self.rows - self.kept.sum(axis=0)
        return np.where(self.has_fit & (df > 0), df, np.nan)

    @property
    def rss(self) -> np.ndarray:
        return np.where(self.has_fit, self.pivots[_TARGET], np.nan)

    @cached_property
    def sigma(self) -> np.ndarray:
        return np.sqrt(self.rss / self.df_resid)

    @cached_property
    def scales(self) -> np.ndarray:
        """The factors that convert partial residuals to coordinates in each group's orthonormal basis."""
        pivots = self.pivots[:_TARGET]
        pivots = np.where(self.kept, pivots, 1.0)
        return self.kept / np.sqrt(pivots)

    def estimates(self, intercept: bool) -> np.ndarray:
        estimates = -to_float64(self.relations)[_TARGET, :_TARGET]
        if intercept:
            estimates[CONSTANT] = -to_float64(self._evaluate_at_origin(_TARGET))
        return np.where(self.kept & self.has_fit, estimates + 0.0, np.nan)  # adding 0 turns -0 into 0

    def find_aliased_estimates(self, columns: np.ndarray, intercept: bool) -> np.ndarray:
        """Return the mask of the estimates that are aliased with a dropped column in the mask `columns`."""
        rms_values = self.sizes[:_TARGET]
        is_dropped = ~self.kept & (rms_values > 0) & columns[:, None]
        is_aliased = np.zeros(rms_values.shape, bool)
        group_indices = np.flatnonzero(is_dropped.any(axis=0))
        contributions = (
            np.abs(to_float64(self.relations)[:_TARGET, :_TARGET, group_indices]) * rms_values[:, group_indices]
        )
        is_aliased[:, group_indices] = (
            (contributions > 1e-8 * rms_values[:, None, group_indices]) & is_dropped[:, None, group_indices]
        ).any(axis=0)
        if intercept:  # a constant column is shifted to 0, but is aliased with the intercept
            is_aliased[CONSTANT, group_indices] = True
        return is_aliased & self.kept

    def compute_directions(self, intercept: bool) -> np.ndarray:
        """Return the derivative of each coefficient with respect to each coordinate."""
        directions = to_float64(self.relations)[:_TARGET, :_TARGET] * self.scales[:, None]
        if intercept:
            for i in range(len(directions)):
                directions[i, CONSTANT] = to_float64(self._evaluate_at_origin(i)) * self.scales[i]
        return directions

    def errors(self, intercept: bool, meat: np.ndarray | None = None) -> np.ndarray:
        """Return standard errors: classical, unless `meat`, the covariance of the coordinates, is given."""
        directions = self.compute_directions(intercept)
        classical = np.einsum("ijg,ijg->jg", directions, directions) * self.sigma**2
        variances = classical
        if meat is not None:
            variances = np.einsum("ijg,ikg,kjg->jg", directions, meat, directions)
            variances[(variances <= 1e-13 * classical) & (classical > 0)] = np.nan
        return np.where(self.kept & (self.df_resid > 0), np.sqrt(variances), np.nan)

    def compute_partial_residuals(
        self, columns: Numbers, group_indices: np.ndarray, column_indices: range
    ) -> np.ndarray:
        """Return, for each data row, the residual of each of `column_indices` on the earlier columns.

        `group_indices` has each row's group. For the target column, this is the residual of the fit.
        """
        shifted = columns - self.shift[:, group_indices]
        return np.array(
            [
                to_float64(compute_linear_combination(self.relations[i, : i + 1][:, group_indices], shifted[: i + 1]))
                for i in column_indices
            ]
        )

    def _evaluate_at_origin(self, row: int) -> Numbers:
        """Return the partial residual of column `row` at the point where every column but the constant is 0."""
        return self.relations[row, CONSTANT] - compute_linear_combination(self.relations[row], self.shift)


def compute_total_sum_of_squares(grams: BatchedGramMatrix, intercept: bool) -> np.ndarray:
    """Return the denominator of R²: the target's sum of squares, centred if `intercept` is true."""
    gram = grams.gram
    squares = gram[_TARGET, _TARGET]
    if intercept:
        squares = squares - gram[CONSTANT, _TARGET] * (gram[CONSTANT, _TARGET] / gram[CONSTANT, CONSTANT])
    return np.where(to_float64(squares) > 4 * grams.rounding_error[_TARGET], to_float64(squares), np.nan)
