"""The mergeable sufficient statistics of least squares, for any number of rows.

They hold the cross-products of every numeric component, in every observed cell of the finest crossings of categorical
variables. A column of a coarser cell is the sum of some of those, and a column of an unobserved cell is zero. So
statistics are aligned by their keys when they merge, and reference levels are chosen only afterwards.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from leastwise.design.keys import ONE, ColumnKey, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.errors import require
from leastwise.numerics.double_double import allocate_zeros, to_float64
from leastwise.sources.dataset import ValueRange
from leastwise.sources.threads import merge
from leastwise.sufficient_statistics.gram_matrix import ABSENT, CONSTANT, GramMatrix


@dataclass(frozen=True, eq=False)
class _CrossingColumns:
    """The columns of one numeric component in the cells of some categorical variables."""

    indices: np.ndarray  # in the Gram matrix
    levels: Mapping[str, np.ndarray]  # for each category, its level in each of those columns

    def compute_member_mask(self, key: ColumnKey) -> np.ndarray:
        """Return the mask of the columns that are contained in the coarser cell of `key`."""
        is_member = np.ones(len(self.indices), bool)
        for category, level in key.cell:
            is_member &= self.levels[category] == level
        return is_member


class ColumnTotal(NamedTuple):
    """Unweighted row count, non-missing count and sum of one input column."""

    rows: int
    present: int
    sum: float


@dataclass(frozen=True, eq=False)
class WithinStatistics:
    """Statistics after the within transformation. Each column keeps its mean as its shift, so needs an intercept."""

    keys: tuple[ColumnKey, ...]  # the model's columns and the target
    products: GramMatrix
    rank: int  # of the effects, beyond that intercept
    unnested_rank: int  # the same, of those that are not nested in clusters

    def select(self, keys: Sequence[ColumnKey]) -> GramMatrix:
        indices = {key: i for i, key in enumerate(self.keys)}
        return self.products.take_columns(np.array([indices[key] for key in keys]))


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    spec: ModelSpec
    keys: tuple[ColumnKey, ...]  # the constant first
    products: GramMatrix
    rows: int
    log_weights: float = 0.0
    spans: Mapping[ColumnKey, ValueRange] = field(default_factory=dict)
    ranges: Mapping[str, ValueRange] = field(default_factory=dict)  # of the numeric input columns
    totals: Mapping[str, ColumnTotal] = field(default_factory=dict)  # of inputs whose mean is not in `products`
    derivative_sums: Mapping[str, Mapping[ColumnKey, float]] = field(
        default_factory=dict
    )  # by input column: sums of d column / d input
    copies: int = 1  # how many instances the pass holds; counts towards the width limit
    within: WithinStatistics | None = None  # once effects have been absorbed; it does not merge

    @classmethod
    def empty(cls, spec: ModelSpec) -> SufficientStatistics:
        return cls(
            spec, (ColumnKey(ONE),), GramMatrix(allocate_zeros((1, 1), extended=True), np.zeros(1), np.zeros(1)), rows=0
        )

    @cached_property
    def index_by_key(self) -> dict[ColumnKey, int]:
        return {key: i for i, key in enumerate(self.keys)}

    @property
    def weight(self) -> float:
        return self.products.weight

    def list_member_keys(self, key: ColumnKey) -> list[ColumnKey]:
        """Return the keys of the stored columns whose sum is the column `key`."""
        if key in self.index_by_key:
            return [key]
        crossing = self._find_finer_crossing(key)
        return [self.keys[i] for i in crossing.indices[crossing.compute_member_mask(key)]] if crossing else []

    def total(self, key: ColumnKey) -> float:
        """Return the weighted sum of a column."""
        indices = [self.index_by_key[member] for member in self.list_member_keys(key)]
        sums = to_float64(self.products.gram)[CONSTANT, indices] + self.products.shift[indices] * self.weight
        return float(sums.sum())

    def compute_level_weights(self, category: str, levels: Sequence[str]) -> np.ndarray:
        return np.array([self.total(ColumnKey(ONE, ((category, level),))) for level in levels])

    def span(self, key: ColumnKey) -> ValueRange | None:
        """Return the range of the component of `key` in its cell, or None if it has no values there."""
        value_ranges = [self.spans[member] for member in self.list_member_keys(key) if member in self.spans]
        return reduce(ValueRange.merge, value_ranges) if value_ranges else None

    def sum_derivatives(self, key: ColumnKey, name: str) -> float:
        """Return the weighted sum of the derivatives of the column `key` with respect to the input `name`."""
        derivative_sums = self.derivative_sums.get(name, {})
        return sum(derivative_sums.get(member, 0.0) for member in self.list_member_keys(key))

    def select(self, keys: Sequence[ColumnKey]) -> GramMatrix:
        if keys == self.keys:
            return self.products
        coarser: dict[_CrossingColumns, list[ColumnKey]] = {}
        for key in keys:
            if key not in self.index_by_key and (crossing := self._find_finer_crossing(key)):
                coarser.setdefault(crossing, []).append(key)
        products, index_by_key = self.products, dict(self.index_by_key)
        for crossing, sums in coarser.items():
            index_by_key |= {key: len(products) + i for i, key in enumerate(sums)}
            products = products.append_sum_columns(
                crossing.indices, np.array([crossing.compute_member_mask(key) for key in sums])
            )
        return products.take_columns(np.array([index_by_key.get(key, ABSENT) for key in keys]))

    def merge(self, other: SufficientStatistics) -> SufficientStatistics:
        is_compatible = self.spec is other.spec or self.spec == other.spec
        require(is_compatible, "Summaries of different formulas, column types or options cannot be merged.")
        if other.rows > self.rows:
            return other.merge(self)  # the shifts of the larger one are nearer the overall means
        if not other.rows:
            return self
        keys = self.keys
        if other.keys != keys:
            keys = tuple(dict.fromkeys((*keys, *other.keys)))
            self.spec.check_width({text: len(levels) for text, levels in collect_levels(keys).items()}, self.copies)
        return replace(
            self,
            keys=keys,
            products=self.select(keys) + other.select(keys),
            rows=self.rows + other.rows,
            log_weights=self.log_weights + other.log_weights,
            spans=merge(self.spans, other.spans),
            ranges=merge(self.ranges, other.ranges),
            totals=merge(self.totals, other.totals),
            derivative_sums=merge(self.derivative_sums, other.derivative_sums),
        )

    @cached_property
    def _crossings(self) -> dict[NumericComponent, list[_CrossingColumns]]:
        indices: dict[tuple[NumericComponent, tuple[str, ...]], list[int]] = {}
        for i, key in enumerate(self.keys):
            if key.cell:
                indices.setdefault((key.part, key.categories), []).append(i)
        crossings: dict[NumericComponent, list[_CrossingColumns]] = {}
        for (part, categories), column_indices in indices.items():
            cells = [dict(self.keys[i].cell) for i in column_indices]
            levels = {text: np.array([cell[text] for cell in cells], object) for text in categories}
            crossings.setdefault(part, []).append(_CrossingColumns(np.array(column_indices), levels))
        return crossings

    def _find_finer_crossing(self, key: ColumnKey) -> _CrossingColumns | None:
        categories = set(key.categories)
        finer = [crossing for crossing in self._crossings.get(key.part, ()) if categories < crossing.levels.keys()]
        return max(finer, key=lambda crossing: len(crossing.levels), default=None)


def collect_levels(keys: Iterable[ColumnKey]) -> dict[str, set[str]]:
    levels: dict[str, set[str]] = {}
    for key in keys:
        for category, level in key.cell:
            levels.setdefault(category, set()).add(level)
    return levels


def merge_statistics(partitions: Iterable[SufficientStatistics]) -> SufficientStatistics:
    return reduce(SufficientStatistics.merge, partitions)


def iter_complements(partitions: Sequence[SufficientStatistics]) -> Iterable[SufficientStatistics]:
    """For each of `partitions`, yield all the others merged. Subtracting from the total would cause cancellation."""
    prefix = SufficientStatistics.empty(partitions[0].spec)
    suffixes = [prefix]
    for statistics in reversed(partitions[1:]):
        suffixes.append(suffixes[-1].merge(statistics))
    for statistics in partitions:
        yield prefix.merge(suffixes.pop())
        prefix = prefix.merge(statistics)
