"""Sufficient statistics restricted to the columns of a design: the input of every estimator.

The design's columns are selected, now that reference levels are known, and missing values are imputed with means. The
columns stay shifted, with an intercept to absorb the shifts, so a fit has two sets of coefficients: those of the
shifted columns (`slopes`), which limit cancellation, and `estimates`, in the data's units. They differ only in the
intercept.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leastwise.design.columns import Design
from leastwise.design.keys import ONE, TARGET, ColumnKey, Role, build_missing_indicator
from leastwise.design.precedence import sort_columns_by_precedence
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import (
    Numbers,
    add_to_entries,
    allocate_zeros,
    set_entries,
    to_double_double,
    to_float64,
)
from leastwise.numerics.factor import (
    RANK_TOLERANCE,
    CholeskyFactor,
    compute_cholesky,
    compute_permuted_cholesky,
    find_independent_columns,
)
from leastwise.numerics.products import compute_extended_dot
from leastwise.sources.dataset import ValueRange
from leastwise.sufficient_statistics.gram_matrix import CONSTANT, GramMatrix
from leastwise.sufficient_statistics.moments import SufficientStatistics, collect_levels

INTERCEPT = 0  # column index, if the design has an intercept
_COLUMNS, _TARGET = slice(-1), -1  # indices in `NormalEquations.products`


class InsufficientPrecisionError(Exception):
    """Raised by a later pass that needs the sufficient statistics in double-double."""


class ColumnStatistics(NamedTuple):
    """Weighted statistics of each design column."""

    means: np.ndarray
    deviations: np.ndarray  # of the population; exactly 0 where within rounding of it
    sizes: np.ndarray  # root mean squares
    shift: np.ndarray
    rounding_error: np.ndarray


class TargetStatistics(NamedTuple):
    """Weighted statistics of the target; the fields are as in `ColumnStatistics`."""

    mean: float
    deviation: float
    size: float
    shift: float
    rounding_error: float


class Covariances(NamedTuple):
    columns: np.ndarray  # among the columns
    target: np.ndarray  # of each with the target


class ColumnRanges(NamedTuple):
    lows: np.ndarray
    highs: np.ndarray


@dataclass(frozen=True, eq=False)
class NormalEquations:
    statistics: SufficientStatistics
    design: Design
    kept: np.ndarray | None = None  # mask of kept columns from an earlier factorisation
    verified_factor: CholeskyFactor | None = None  # the factor, once its null space is verified against the rows

    @classmethod
    def from_statistics(cls, statistics: SufficientStatistics, only: Collection[int] | None = None) -> NormalEquations:
        """Use all the terms, or those at the indices in `only`."""
        spec, fill_values = statistics.spec, {}
        indicators: dict[Expr, None] = {}
        for part, missing_indicator in spec.missing_indicators.items():
            missing_weight = statistics.total(ColumnKey(missing_indicator))
            present_weight = statistics.weight - missing_weight
            fill_values[part] = (
                statistics.total(ColumnKey(part)) / present_weight
                if present_weight > 1e-12 * statistics.weight
                else 0.0
            )
            if missing_weight > 1e-14 * statistics.weight:
                indicators[build_missing_indicator(spec.parts[part])] = None
        design = Design.from_spec(spec, collect_levels(statistics.keys), fill_values, list(indicators), only)
        if spec.missing == "typical":
            level_frequencies = {
                text: statistics.compute_level_weights(text, levels) / statistics.weight
                for text, levels in design.levels.items()
            }
            design = replace(design, shares=level_frequencies)
        return cls(statistics, design)

    @property
    def intercept(self) -> bool:
        return self.design.intercept

    @property
    def rows(self) -> int:
        return self.statistics.rows

    @property
    def weight(self) -> float:
        return self.statistics.weight

    @property
    def absorbed(self) -> int:
        """The degrees of freedom of the fixed effects, excluding the intercept."""
        return self.statistics.within.rank if self.statistics.within else 0

    @property
    def is_projection(self) -> bool:
        """Whether the factor's basis spans the whole fit, so that it gives each row's leverage."""
        return self.statistics.within is None

    @property
    def overall(self) -> NormalEquations:
        """The same columns, before any effects were absorbed."""
        return self if self.statistics.within is None else self._overall

    @cached_property
    def _overall(self) -> NormalEquations:
        return NormalEquations(replace(self.statistics, within=None), self.design)

    @cached_property
    def products(self) -> GramMatrix:
        """The Gram matrix of the design's columns and then the target. Without an intercept, the shifts are 0."""
        products = self._augmented_gram
        if self.intercept:
            return products
        return products.apply_shift(np.zeros(len(products))).take_columns(np.arange(1, len(products)))

    @cached_property
    def columns(self) -> ColumnStatistics:
        return ColumnStatistics(*(values[_COLUMNS] for values in self._column_statistics))

    @cached_property
    def target(self) -> TargetStatistics:
        return TargetStatistics(*(float(values[_TARGET]) for values in self._column_statistics))

    @property
    def baseline(self) -> float:
        """The root mean square of the target about the model with no terms: its mean, or 0."""
        return self.target.deviation if self.intercept else self.target.size

    @property
    def standard_scales(self) -> np.ndarray:
        """Each column's standard deviation; or its root mean square, if it is constant or there is no intercept."""
        deviations, rms_values = self.columns.deviations, self.columns.sizes
        return np.where(deviations > 0, deviations, rms_values) if self.intercept else rms_values

    @cached_property
    def covariances(self) -> Covariances:
        gram = self._augmented_gram.gram
        varies = self._column_statistics.deviations > 0
        sums = gram[CONSTANT]
        centred = to_float64(gram - sums[:, None] * (sums / gram[CONSTANT, CONSTANT]))[
            self._design_slice, self._design_slice
        ]
        matrix = centred * np.outer(varies, varies / self.weight)
        return Covariances(matrix[_COLUMNS, _COLUMNS], matrix[_TARGET, _COLUMNS])

    @cached_property
    def spans(self) -> ColumnRanges:
        """The minimum and maximum of each design column."""
        value_ranges = []
        for key, mean in zip(self.design.keys, self.columns.means.tolist(), strict=True):
            if key.part.role is Role.CONSTANT:
                value_range = ValueRange(1.0, 1.0)
            elif key.part.role is Role.GAP:
                value_range = ValueRange(0.0, 1.0)
            else:
                value_range = self.statistics.span(key) or ValueRange(0.0, 0.0)
            if key.cell:
                value_range = value_range.merge(ValueRange(0.0, 0.0))  # on the rows of other cells
            value_ranges.append(value_range.merge(ValueRange(mean, mean)))
        return ColumnRanges(*np.array(value_ranges).reshape(-1, 2).T)

    def compute_extreme_variance_fractions(self, weight: float) -> np.ndarray:
        """Return the fraction of each numeric column's variance due to its most extreme value, in a row of `weight`."""
        (lows, highs), columns = self.spans, self.columns
        max_deviation = np.maximum(highs - columns.means, columns.means - lows)
        is_numeric = np.array([key.part.role is Role.TERM and not key.cell for key in self.design.keys])
        is_numeric &= ((lows != 0) | (highs != 1)) & (columns.deviations > 0)  # an indicator may be meant for one row
        variation = np.where(is_numeric, (self.weight - weight) * columns.deviations**2, np.inf)
        return weight * max_deviation**2 / variation

    @cached_property
    def factor(self) -> CholeskyFactor:
        if self.verified_factor is not None:
            return self.verified_factor
        gram, rounding_error = self.products.gram, self.products.rounding_error
        factor = compute_cholesky(gram, self.lengths, rounding_error, self.kept)
        if self.kept is not None or factor.kept.all():
            return factor
        order = sort_columns_by_precedence(self.design)
        precedence_ranks = order.argsort()
        lowest_precedence = np.where(self.compute_dependencies(factor) != 0, precedence_ranks, 0).max(axis=1)
        if np.all(lowest_precedence <= precedence_ranks[~factor.kept]):
            return factor
        del factor  # which may be large
        return compute_permuted_cholesky(
            gram, self.lengths, rounding_error, find_independent_columns(gram, self.lengths, rounding_error, order)
        )

    def factorise_with_penalty(self, penalty: np.ndarray) -> CholeskyFactor:
        """Factor the Gram matrix with `penalty` added to the diagonal entries of the design's columns."""
        return compute_cholesky(
            self.products.gram + np.diag(np.append(penalty, 0.0)), self.lengths, self.products.rounding_error
        )

    @property
    def dependencies(self) -> np.ndarray:
        """A row for each redundant column: the standardised combination of columns that is constant."""
        return self.compute_dependencies(self.factor)

    def compute_dependencies(self, factor: CholeskyFactor) -> np.ndarray:
        scales = self.standard_scales
        loadings = to_float64(factor.null_space) * np.where(scales > 0, scales, 1.0)
        if self.intercept:
            loadings[:, INTERCEPT] = 0
        loadings /= np.abs(loadings).max(axis=1, keepdims=True, initial=1e-300)
        loadings[np.abs(loadings) <= 1e-8] = 0.0
        return loadings

    def unshift_coefficients(self, shifted_coefficients: Numbers) -> Numbers:
        """Convert coefficients of the shifted columns to those of the unshifted columns."""
        estimates = to_double_double(shifted_coefficients).copy()
        if self.intercept:
            estimates[INTERCEPT] = (
                estimates[INTERCEPT] + self.target.shift - compute_extended_dot(estimates, self.columns.shift)
            )
        return estimates

    def shift_coefficients(self, estimates: Numbers) -> Numbers:
        """Convert `estimates` to coefficients of the shifted columns."""
        shifted_coefficients = to_double_double(estimates).copy()
        if self.intercept:
            add_to_entries(
                shifted_coefficients, INTERCEPT, compute_extended_dot(estimates, self.columns.shift) - self.target.shift
            )
        return shifted_coefficients

    def compute_residual_products(self, estimates: Numbers) -> Numbers:
        """Return the product of the residual with each shifted column."""
        return self._multiply_gram(self._build_residual_vector(estimates))[_COLUMNS]

    def compute_log_likelihood(self, rss: float) -> float:
        """Return the Gaussian log-likelihood at its maximum, as R's logLik."""
        return 0.5 * (self.statistics.log_weights - self.rows * (math.log(2 * math.pi * rss / self.rows) + 1))

    def rss(self, estimates: Numbers) -> float:
        residual = self._build_residual_vector(estimates)
        total = float(to_float64(compute_extended_dot(self._multiply_gram(residual), residual)))
        rounding_error = (np.abs(to_float64(residual)) @ np.sqrt(self.products.rounding_error)) ** 2
        return total if total > rounding_error else 0.0

    def _build_residual_vector(self, estimates: Numbers) -> Numbers:
        """Return the residual as a combination of the shifted columns and target."""
        residual = allocate_zeros(len(self.products), extended=True)
        set_entries(residual, _COLUMNS, -self.shift_coefficients(estimates))
        set_entries(residual, _TARGET, 1.0)
        return residual

    def _multiply_gram(self, combination: Numbers) -> Numbers:
        if self.products.extended:
            return compute_extended_dot(self.products.gram, combination)
        return to_double_double(to_float64(self.products.gram) @ to_float64(combination))

    @property
    def lengths(self) -> np.ndarray:
        """The uncentred norms of the columns and the target."""
        return self._column_statistics.sizes * math.sqrt(self.weight)

    @property
    def _design_slice(self) -> slice:
        """The slice of `_augmented_gram` that holds the design's columns and the target."""
        return slice(0 if self.intercept else 1, None)

    @cached_property
    def _column_statistics(self) -> ColumnStatistics:
        """The statistics of the design's columns and then the target."""
        products = self._augmented_gram
        gram, indices = products.gram, np.arange(len(products))
        squares = gram[indices, indices] - gram[CONSTANT] * (gram[CONSTANT] / gram[CONSTANT, CONSTANT])
        means = products.means[self._design_slice]
        variances = to_float64(squares)[self._design_slice] / self.weight
        variance_floor = 4 * products.rounding_error[self._design_slice] / self.weight + (RANK_TOLERANCE * means) ** 2
        deviations = np.sqrt(np.where(variances > variance_floor, variances, 0.0))
        rms_values = np.hypot(means, deviations) if self.overall is self else self.overall._column_statistics.sizes
        return ColumnStatistics(means, deviations, rms_values, self.products.shift, self.products.rounding_error)

    @cached_property
    def _augmented_gram(self) -> GramMatrix:
        """The Gram matrix of the constant, the design's other columns after mean imputation, and the target."""
        design, flags = self.design, self.statistics.spec.missing_indicators
        keys = (ColumnKey(ONE), *design.keys[design.slopes], ColumnKey(TARGET))
        if self.statistics.within is not None:
            return self.statistics.within.select(keys)
        indicator_keys = {i: ColumnKey(flags[key.part], key.cell) for i, key in enumerate(keys) if key.part in flags}
        indicator_keys = {
            i: missing_indicator
            for i, missing_indicator in indicator_keys.items()
            if self.statistics.list_member_keys(missing_indicator)
        }
        if not indicator_keys:
            return self.statistics.select(keys)

        # Missing values were summed as zeros, so imputation adds the mean times the unshifted missing indicator.
        products = self.statistics.select((*keys, *indicator_keys.values()))
        products = products.apply_shift(np.pad(products.shift[: len(keys)], (0, len(indicator_keys))))
        fill_values = np.zeros(len(products))
        sources = np.zeros(len(products), int)
        fill_values[list(indicator_keys)] = [design.fills[keys[i].part] for i in indicator_keys]
        sources[list(indicator_keys)] = len(keys) + np.arange(len(indicator_keys))
        products = products.add_column_multiples(fill_values, sources).take_columns(np.arange(len(keys)))
        # The zeros may have been the median, so imputed columns are reshifted. Cell columns are never shifted.
        needs_reshift = (fill_values[: len(keys)] != 0) & np.array([not key.cell for key in keys])
        return products.apply_shift(np.where(needs_reshift, products.means, products.shift))
