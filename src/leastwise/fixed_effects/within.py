"""The cross-products of the columns after the within transformation.

A pass sums each column by level, and the solver regresses it on the effects. The explained cross-products are then
subtracted from the total ones. If cancellation loses too much precision, another pass repeats this on the rows minus
the current effect estimates, where little cancellation remains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from leastwise.design.blocks import BlockLayout
from leastwise.design.effect_levels import ColumnEffects, format_effect
from leastwise.design.keys import TARGET, ColumnKey
from leastwise.design.model_spec import ModelSpec
from leastwise.design.selection import TrainingDataset
from leastwise.errors import DataError
from leastwise.fixed_effects.level_graph import LevelGraph
from leastwise.fixed_effects.solver import EffectSolver
from leastwise.fixed_effects.sums import EffectAggregator, EffectSums, densify_level_sums
from leastwise.numerics.accumulators import BufferedAccumulator
from leastwise.numerics.double_double import Numbers, is_extended, set_entries, to_float64
from leastwise.results.effect_estimates import FixedEffects
from leastwise.results.predictor import Predictor
from leastwise.sources.threads import get_cpu_count, limit_blas_threads, map_in_threads
from leastwise.sufficient_statistics.gram_matrix import BATCH_ROUNDING_ERROR, CONSTANT, GramMatrix
from leastwise.sufficient_statistics.moments import WithinStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

MAX_EFFECT_VALUES = 200_000_000  # levels times model columns
_SUM_ROUNDING_ERROR = 1e-13  # relative to the explained sum of squares; a level's sum may have many terms
_EFFECT_ROUNDING_ERROR = 1e-14  # relative to the effects that are subtracted from a row


@dataclass(frozen=True, eq=False)
class AbsorbedEffects:
    equations: NormalEquations
    dataset: TrainingDataset  # whose passes subtract the effects
    effects: ColumnEffects
    graph: LevelGraph

    def compute_fixed_effects(self, predictor: Predictor) -> FixedEffects:
        """Return each level's fixed effect for `predictor`, which was fitted to `equations`."""
        residual = np.zeros(len(self.effects.places))
        residual[[self.effects.places[key] for key in predictor.design.keys]] = -to_float64(
            predictor.shifted_coefficients
        )
        residual[self.effects.places[ColumnKey(TARGET)]] = 1
        pairs = zip(self.effects.tables, self.graph.weights, strict=True)
        estimates = [np.where(weights > 0, table @ residual, np.nan) for table, weights in pairs]
        disconnected = [components for components in self.graph.components.values() if components.of_second.any()]
        return FixedEffects(estimates, disconnected, self.graph.compute_null_vector(self.equations.absorbed + 1))


def absorb_effects(
    equations: NormalEquations,
    dataset: TrainingDataset,
    is_precise_enough: Callable[[NormalEquations], bool],
    is_small: bool,
) -> AbsorbedEffects:
    """Absorb the fixed effects, refining until `is_precise_enough`. With `is_small`, always refine once."""
    design = equations.design
    level_counts = [len(table) for table in dataset.spec.levels]
    _check_size(equations, level_counts)
    keys = (*design.keys, ColumnKey(TARGET))
    shift = np.append(equations.columns.means, equations.target.mean)
    shift[CONSTANT] = 0
    column_indices = {key: i for i, key in enumerate(keys)}

    def compute_sums(extended: bool, effects: ColumnEffects | None) -> EffectSums:
        aggregator = EffectAggregator(
            BlockLayout(design, shift[:-1], extended), shift[-1], level_counts, with_graph=effects is None
        )
        return replace(dataset, effects=effects).map_reduce(aggregator, extended, design.fills)

    sums = compute_sums(False, None)
    by_level = list(map(densify_level_sums, sums.by_level, level_counts, strict=True))
    with limit_blas_threads(1):  # idle BLAS threads would busy-wait and compete with the solver's
        pairs = dict(
            zip(
                sums.pairs,
                map_in_threads(BufferedAccumulator.compute_total, sums.pairs.values(), get_cpu_count()),
                strict=True,
            )
        )
        graph = LevelGraph([table[:, CONSTANT].copy() for table in by_level], pairs)
        solver = EffectSolver(graph)
        ranks = _compute_ranks(graph, sums, dataset.spec)
        solved = solver.solve(by_level, sums.products)
    tables = solved.tables
    squared_norms = np.diag(to_float64(sums.products)) + sum(
        map(partial(np.einsum, "i,ij,ij->j"), graph.weights, tables, tables, strict=True)
    )

    def build_equations() -> NormalEquations:
        within = WithinStatistics(
            keys, _compute_within_gram(sums.products, solved.explained, shift, squared_norms), *ranks
        )
        return NormalEquations(replace(equations.statistics, within=within), design)

    for refinement, extended in enumerate((is_small, True)):
        if (refinement or not is_small) and is_precise_enough(build_equations()):
            break
        sums = compute_sums(extended, ColumnEffects(column_indices, tables))
        solved = solver.solve(list(map(densify_level_sums, sums.by_level, level_counts, strict=True)), sums.products)
        tables = [previous + increment for previous, increment in zip(tables, solved.tables, strict=True)]
    effects = ColumnEffects(column_indices, tables)
    return AbsorbedEffects(build_equations(), replace(dataset, effects=effects), effects, graph)


def _compute_within_gram(
    products: Numbers, explained: np.ndarray, shift: np.ndarray, squared_norms: np.ndarray
) -> GramMatrix:
    """Return `products` minus `explained`. `squared_norms` are those of the columns plus their effects."""
    gram = products - explained
    set_entries(gram, (CONSTANT, slice(1, None)), 0.0)
    set_entries(gram, (slice(1, None), CONSTANT), 0.0)
    rounding_error = BATCH_ROUNDING_ERROR[is_extended(products)] * np.diag(to_float64(products))
    rounding_error += _SUM_ROUNDING_ERROR * np.abs(np.diag(explained)) + _EFFECT_ROUNDING_ERROR**2 * squared_norms
    return GramMatrix(gram, shift, rounding_error).mirror_upper_triangle()


def _compute_ranks(graph: LevelGraph, sums: EffectSums, spec: ModelSpec) -> tuple[int, int]:
    """Return the rank of all the effects, and of those not nested in clusters, each excluding the intercept."""
    nested = {effect for (effect, _), nesting in sums.nestings.items() if nesting.seen is not None}
    nested |= {i for i, effect in enumerate(spec.effects) if set(effect) & set(spec.clusters)}
    effects = range(len(spec.effects))
    rank = graph.compute_rank(effects)
    return rank - 1, (graph.compute_rank([index for index in effects if index not in nested]) if nested else rank) - 1


def _check_size(equations: NormalEquations, level_counts: Sequence[int]) -> None:
    column_count = len(equations.design.keys)
    if sum(level_counts) * column_count > MAX_EFFECT_VALUES:
        effects = " + ".join(map(format_effect, equations.design.spec.effects))
        raise DataError(
            f"The {sum(level_counts):,} levels of {effects} and {column_count:,} model columns are too many "
            f"together: the limit on their product is {MAX_EFFECT_VALUES:,}. Use fewer terms, or move a category "
            "behind the |."
        )
