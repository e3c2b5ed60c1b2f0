"""A separate fit for each group, with residuals and variances for rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.columns import Design
from leastwise.design.effect_levels import format_level_names
from leastwise.design.keys import ColumnKey
from leastwise.design.rows import DesignBatch
from leastwise.numerics.double_double import Numbers, set_entries, to_float64, to_precision
from leastwise.numerics.lookup import KeyIndex
from leastwise.results.stack_fits import (
    BatchedLeastSquares,
    compute_elimination_order,
    compute_total_sum_of_squares,
    list_elimination_keys,
)
from leastwise.sufficient_statistics.grouped_statistics import (
    GroupedStatistics,
    GroupStatisticsLayout,
    compute_group_keys,
)
from leastwise.sufficient_statistics.stack import BatchedGramMatrix, build_dense_columns


class GroupResiduals(NamedTuple):
    """The result of applying each row's group fit."""

    residuals: np.ndarray  # a missing target counts as 0
    coordinates: np.ndarray  # in their groups' bases
    violated_columns: np.ndarray  # the first dropped design column whose linear dependency the row violates, or -1


@dataclass(frozen=True, eq=False)
class GroupFits:
    statistics_layout: GroupStatisticsLayout
    sums: GroupedStatistics
    is_extended: np.ndarray  # mask of the groups whose sums are in double-double
    meat: np.ndarray | None = None  # with robust errors, the covariances of each group's coordinates

    def __len__(self) -> int:
        return len(self.is_extended)

    @property
    def design(self) -> Design:
        return self.statistics_layout.equations.design

    @cached_property
    def names(self) -> list[pl.Series]:
        """The groups' labels, formatted for display."""
        column_types = self.design.spec.column_types
        return [format_level_names(labels, column_types[labels.name]) for labels in self.sums.labels]

    @cached_property
    def lookup(self) -> KeyIndex:
        return KeyIndex(self.sums.keys)

    @cached_property
    def elimination_order(self) -> np.ndarray:
        return compute_elimination_order(self.design)

    @cached_property
    def fits(self) -> BatchedLeastSquares:
        grams = self._select_in_elimination_order()
        extended_indices = np.flatnonzero(self.is_extended)
        if len(extended_indices) == len(self):
            return BatchedLeastSquares.fit_groups(grams, self.design.intercept)
        extended_sums = grams[extended_indices]
        fits = BatchedLeastSquares.fit_groups(
            BatchedGramMatrix(to_float64(grams.gram), grams.shift, grams.rounding_error, grams.rows),
            self.design.intercept,
        )
        return (
            fits.replace_with_extended(
                extended_indices, BatchedLeastSquares.fit_groups(extended_sums, self.design.intercept)
            )
            if len(extended_indices)
            else fits
        )

    @cached_property
    def estimates(self) -> np.ndarray:
        """A row for each of the design's columns."""
        return self.fits.estimates(self.design.intercept)[self.elimination_order.argsort()]

    @cached_property
    def errors(self) -> np.ndarray:
        return self.fits.errors(self.design.intercept, self.meat)[self.elimination_order.argsort()]

    @cached_property
    def squares(self) -> np.ndarray:
        """Each group's total sum of squares, the denominator of R²."""
        return compute_total_sum_of_squares(self._select_in_elimination_order(), self.design.intercept)

    @cached_property
    def aliased_mask(self) -> np.ndarray:
        """The mask of the estimates that are aliased with a column that their group dropped."""
        return self.fits.find_aliased_estimates(np.ones(len(self.elimination_order), bool), self.design.intercept)[
            self.elimination_order.argsort()
        ]

    def find_indices(self, rows: DesignBatch) -> np.ndarray:
        return self.lookup.find_indices(compute_group_keys(self.design.spec.groups, rows))

    def compute_residuals(self, rows: DesignBatch, group_indices: np.ndarray, with_coordinates: bool) -> GroupResiduals:
        """The components of `rows` must have been computed in the precision of the fits."""
        fits, column_count = self.fits, len(self.elimination_order)
        columns = build_dense_columns(self._keys[0 if self.design.intercept else 1 :], rows, fits.extended)
        (residuals,) = fits.compute_partial_residuals(columns, group_indices, range(column_count, column_count + 1))
        violated_columns = np.full(rows.row_count, -1)
        coordinates = np.zeros((0, rows.row_count))
        if with_coordinates:
            coordinates = (
                fits.compute_partial_residuals(columns, group_indices, range(column_count))
                * fits.scales[:, group_indices]
            )
        rank_deficient_rows = np.flatnonzero(np.count_nonzero(fits.kept, axis=0)[group_indices] < column_count)
        if len(rank_deficient_rows):
            rank_deficient_groups = group_indices[rank_deficient_rows]
            deviations = np.abs(
                fits.compute_partial_residuals(
                    columns[:, rank_deficient_rows], rank_deficient_groups, range(column_count)
                )
            )
            is_violated = (deviations > self._tolerances[:, rank_deficient_groups]) & ~fits.kept[
                :, rank_deficient_groups
            ]
            violated_columns[rank_deficient_rows] = np.where(
                is_violated.any(axis=0), self.elimination_order[is_violated.argmax(axis=0)], -1
            )
        return GroupResiduals(residuals, coordinates, violated_columns)

    def compute_variances(self, coordinates: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
        """Return the variances of the fitted values."""
        classical = np.einsum("ij,ij->j", coordinates, coordinates) * self.fits.sigma[group_indices] ** 2
        if self.meat is None:
            return classical
        variances = np.zeros(len(group_indices))
        for coordinate, meat_row in zip(coordinates, self.meat, strict=True):
            variances += coordinate * np.einsum("ij,ij->j", meat_row[:, group_indices], coordinates)
        return np.where((variances > 1e-13 * classical) | (classical == 0), variances, np.nan)

    def compute_critical_values(self, level: float) -> np.ndarray:
        from scipy.special import stdtrit

        distinct, group_indices = np.unique(self.fits.df_resid, return_inverse=True)
        return -stdtrit(distinct, (1 - level) / 2)[group_indices]

    @cached_property
    def _keys(self) -> list[ColumnKey]:
        return list_elimination_keys(self.design)

    @cached_property
    def _tolerances(self) -> np.ndarray:
        column_count = len(self.elimination_order)
        return 1e-11 * np.einsum("ijg,jg->ig", np.abs(to_float64(self.fits.relations))[:column_count], self.fits.sizes)

    def _select_in_elimination_order(self) -> BatchedGramMatrix:
        return self.sums.stack.take_columns(np.array([self.statistics_layout.keys.index(key) for key in self._keys]))

    def replace_with_extended(self, extended_sums: GroupedStatistics) -> GroupFits:
        """Return a copy in which the groups of `extended_sums` have those double-double sums."""
        group_indices = self.lookup.find_indices(extended_sums.keys)
        grams = self.sums.stack
        gram: Numbers = to_precision(grams.gram, extended=True).copy()
        shift, rounding_error = grams.shift.copy(), grams.rounding_error.copy()
        is_extended = self.is_extended.copy()
        set_entries(gram, (..., group_indices), extended_sums.stack.gram)
        shift[:, group_indices], rounding_error[:, group_indices], is_extended[group_indices] = (
            extended_sums.stack.shift,
            extended_sums.stack.rounding_error,
            True,
        )
        sums = replace(self.sums, stack=replace(grams, gram=gram, shift=shift, rounding_error=rounding_error))
        return GroupFits(self.statistics_layout, sums, is_extended)
