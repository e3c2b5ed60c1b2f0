"""The aggregates of one pass: cross-products, sums by level, level cross-tabulations and nesting in clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from leastwise.design.blocks import Block, BlockLayout
from leastwise.design.rows import DesignBatch
from leastwise.fixed_effects.level_graph import argsort_descending
from leastwise.numerics.accumulators import (
    BufferedAccumulator,
    KeyedSums,
    build_indicator_matrix,
    create_sparse_accumulator,
)
from leastwise.numerics.double_double import (
    Numbers,
    allocate_zeros,
    compute_sqrt,
    set_entries,
    to_float64,
    to_precision,
)
from leastwise.numerics.products import compute_gram
from leastwise.sources.threads import merge

_NESTING_PROBE_ROWS = 20_000  # nearly always enough to detect that an effect is not nested
_MAX_DENSE_LEVELS = 1 << 15  # a dense table of this many levels is no larger than a block of rows

LevelSums = np.ndarray | BufferedAccumulator[KeyedSums]


@dataclass(frozen=True, eq=False)
class Nesting:
    """The cluster of each level. `seen` is None once any level occurs in more than one cluster."""

    seen: np.ndarray | None  # flags the levels that have rows
    clusters: np.ndarray | None = None

    @classmethod
    def from_codes(cls, levels: np.ndarray, clusters: np.ndarray, level_count: int) -> Nesting:
        seen, cluster_by_level = np.zeros(level_count, bool), np.zeros(level_count, np.int64)
        for batch in (slice(_NESTING_PROBE_ROWS), slice(None)):
            cluster_by_level[levels[batch]] = clusters[batch]
            if not np.array_equal(cluster_by_level[levels[batch]], clusters[batch]):
                return cls(None)
        seen[levels] = True
        return cls(seen, cluster_by_level)

    def merge(self, other: Nesting) -> Nesting:
        if (
            self.seen is None
            or other.seen is None
            or np.any((self.clusters != other.clusters) & self.seen & other.seen)
        ):
            return Nesting(None)
        return Nesting(self.seen | other.seen, np.where(self.seen, self.clusters, other.clusters))  # type: ignore[arg-type]


class EffectSums(NamedTuple):
    products: Numbers
    by_level: tuple[LevelSums, ...]  # for each effect; that of the constant is each level's weight
    pairs: dict[tuple[int, int], BufferedAccumulator[coo_array]]
    nestings: dict[tuple[int, int], Nesting]  # by effect and clustering dimension


@dataclass(frozen=True, eq=False)
class EffectAggregator:
    layout: BlockLayout
    target_shift: float
    sizes: Sequence[int]  # of the effects
    with_graph: bool

    def __call__(self, rows: DesignBatch) -> EffectSums:
        sums: EffectSums = reduce(merge, (self._sum_block(rows, block) for block in self.layout.iterate_blocks(rows)))
        if not self.with_graph:
            return sums
        spec, sizes = self.layout.design.spec, self.sizes
        pairs = {
            pair: create_sparse_accumulator(self._cross_tabulate(rows, *pair))
            for pair in combinations(argsort_descending(sizes), 2)
        }
        nestings = {
            (effect, dimension): Nesting.from_codes(levels, clusters, sizes[effect])
            for effect, levels in enumerate(rows.levels)
            for dimension, clusters in enumerate(rows.clusters)
            if spec.clusters[dimension] not in spec.effects[effect]
        }
        return sums._replace(pairs=pairs, nestings=nestings)

    def _sum_block(self, batch: DesignBatch, block: Block) -> EffectSums:
        row_slice, extended = block.span, self.layout.extended
        width = len(self.layout.shift) + 1
        values = allocate_zeros((width, row_slice.stop - row_slice.start), extended)
        set_entries(values, slice(-1), block.dense)
        set_entries(
            values, -1, batch.compute_net_target(extended, row_slice) - self.target_shift - block.target_effects
        )
        by_row = to_float64(values).T.copy()
        if batch.weights is not None:
            by_row *= batch.weights[row_slice, None]
            values = values * compute_sqrt(to_precision(batch.weights[row_slice], extended))
        products = compute_gram(values) if row_slice.stop else allocate_zeros((width, width), extended)
        by_level = [
            _sum_by_level(levels[row_slice], by_row, size)
            for levels, size in zip(batch.levels, self.sizes, strict=True)
        ]
        return EffectSums(products, tuple(by_level), {}, {})

    def _cross_tabulate(self, batch: DesignBatch, first: int, second: int) -> coo_array:
        shape, (a, b) = (self.sizes[first], self.sizes[second]), (batch.levels[first], batch.levels[second])
        if shape[0] * shape[1] <= 4 * batch.row_count:  # where pairs repeat often, bincount is faster than sorting
            counts = np.bincount(a * shape[1] + b, batch.weights, shape[0] * shape[1])
            return coo_array(counts.reshape(shape), dtype=float)
        return coo_array((np.ones(batch.row_count) if batch.weights is None else batch.weights, (a, b)), shape=shape)


def _sum_by_level(levels: np.ndarray, values: np.ndarray, level_count: int) -> LevelSums:
    if level_count <= _MAX_DENSE_LEVELS:
        return build_indicator_matrix(levels, level_count, values.dtype) @ values
    return KeyedSums(levels, values).to_accumulator()


def densify_level_sums(sums: LevelSums, level_count: int) -> np.ndarray:
    """Return a dense table of `level_count` rows, with zeros for levels that a fold lacks."""
    if isinstance(sums, np.ndarray):
        return sums
    keys, present_sums, _ = sums.compute_total()
    if len(keys) == level_count:
        return present_sums
    table = np.zeros((level_count, present_sums.shape[1]))
    table[keys] = present_sums
    return table
