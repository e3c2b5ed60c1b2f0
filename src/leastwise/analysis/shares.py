"""Each term's share of R²: what it adds on entering the model, averaged over the orders of entry.

That is its Shapley value, known in regression as LMG (Lindeman, Merenda and Gold). An interaction enters only after its
lower-order terms, as in R's relaimpo, so no share depends on a reference level or a column's origin. Entering a
term is a step of Cholesky elimination on the covariances, and many subsets or orders take that step at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from leastwise.errors import require
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.fitting.contributions import Contributions
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import compute_fit_statistics
from leastwise.numerics.double_double import to_float64

MAX_EXACT_TERMS = 15
_MAX_ORDERS, _MIN_ORDERS = 2_000, 2
_MAX_MULTIPLICATIONS = 2e10  # multiplications, over all the orders
_MAX_ARRAY_ELEMENTS = 30_000_000  # in memory at a time
_PIVOT_TOLERANCE = 1e-13  # of a column's variance: a smaller pivot counts as 0
_GIBBS_SWEEPS = 20
_LEADING_COLUMN_COUNT = 40
_TARGET_INDEX = -1


@dataclass(frozen=True, eq=False)
class _ShapleyGame:
    correlations: np.ndarray  # among the columns and, last, the target
    columns: Sequence[np.ndarray]  # of each term
    prerequisites: Sequence[list[int]]  # of each term: those that must enter before it

    def get_column_indices(self, terms: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.columns[term] for term in terms])


@lru_cache(maxsize=1)  # a report asks several times
def compute_r2_shares(fit: FitResult) -> np.ndarray:
    """Return non-negative shares that sum to R², or to the within R² if there are fixed effects.

    Other losses than squared error do not maximise R², so for them return shares of the predictions' variance.
    """
    require_shares(fit)
    stats, terms = compute_fit_statistics(fit), fit.design.terms
    r2 = stats.r2_within if fit.design.spec.effects else stats.r2
    if not terms or not fit.equations.baseline:
        return np.full(len(terms), np.nan)
    game = _build_game(fit)
    gains = _compute_exact_shapley(game) if _is_small(game) else _estimate_shapley(game)
    if r2 is None or fit.predictor.loss is not None or not gains.any():
        return gains
    return gains * max(r2, 0.0) / gains.sum()


def require_shares(fit: FitResult) -> None:
    require(
        not fit.design.spec.instruments,
        "With instruments, the variation does not split among the terms. To test a term, use test.",
    )


def _build_game(fit: FitResult) -> _ShapleyGame:
    equations, terms = fit.equations, fit.design.terms
    column_covariances, target_covariances = equations.covariances
    matrix = np.block(
        [[column_covariances, target_covariances[:, None]], [target_covariances, equations.target.deviation**2]]
    )
    if not equations.intercept:
        means = np.append(equations.columns.means, equations.target.mean)
        matrix += np.outer(means, means)
    columns = [np.array(term.columns, int) for term in terms]

    if fit.least_squares is None:
        # A penalty, bound or loss has fixed the coefficients, so each term enters as one column, its contribution.
        # A contribution of 0 gets no share.
        transform = np.zeros((len(terms) + 1, len(matrix)))
        for i, term_columns in enumerate(columns):
            transform[i, term_columns] = to_float64(fit.predictor.estimates)[term_columns]
        if isinstance(fit.estimator, Shrinkage):  # which penalises an interaction apart from its margins
            transform[:-1, :-1] = Contributions.from_predictor(fit.predictor).term_coefficients
        transform[-1, -1] = 1
        if fit.predictor.loss is not None:
            transform[-1] = transform[:-1].sum(axis=0)
        matrix = transform @ matrix @ transform.T
        columns = [np.array([i]) for i in range(len(terms))]

    deviations = np.sqrt(np.abs(np.diag(matrix)))
    scale = 1 / np.where(deviations > 0, deviations, 1.0)
    matrix *= scale
    matrix *= scale[:, None]
    factors = [frozenset(term.factors) for term in terms]
    prerequisites = [
        [j for j, other in enumerate(factors) if other < term_factors] if len(term_factors) > 1 else []
        for term_factors in factors
    ]
    return _ShapleyGame(matrix, [term_columns[deviations[term_columns] > 0] for term_columns in columns], prerequisites)


def _is_small(game: _ShapleyGame) -> bool:
    """Return whether the exact algorithm, which stores a partial covariance matrix per subset, fits the limits."""
    widths = sorted(map(len, game.columns), reverse=True)
    if len(widths) > MAX_EXACT_TERMS:
        return False
    return all(
        2**entered_count * (sum(widths[entered_count:]) + 1) ** 2 <= _MAX_ARRAY_ELEMENTS
        for entered_count in range(len(widths))
    )


def _compute_exact_shapley(game: _ShapleyGame) -> np.ndarray:
    term_count = len(game.columns)
    widest_first = sorted(range(term_count), key=lambda term: -len(game.columns[term]))
    column_indices = np.append(game.get_column_indices(widest_first), _TARGET_INDEX)
    matrices = game.correlations[np.ix_(column_indices, column_indices)][None]
    subsets = np.zeros(1, int)  # each has a bit for each term
    for term in widest_first:
        width = len(game.columns[term])
        rows = _compute_cholesky_rows(matrices[:, :width])[:, :, width:]
        trailing_block = matrices[:, width:, width:]
        matrices = np.concatenate([trailing_block, trailing_block - rows.mT @ rows])
        subsets = np.concatenate([subsets, subsets | (1 << term)])
    unexplained = matrices[subsets.argsort(), 0, 0]

    return np.array(
        [
            weights @ np.maximum(unexplained[before] - unexplained[before | (1 << term)], 0.0)
            for term, (before, weights) in enumerate(_enumerate_coalitions(game.prerequisites))
        ]
    )


def _enumerate_coalitions(prerequisites: Sequence[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each term, yield the subsets that it can enter after, and the share of the orders in which it does."""
    term_count = len(prerequisites)
    subsets = np.arange(1 << term_count)
    sizes, predecessor_sets = np.bitwise_count(subsets), []
    for term, prerequisite_indices in enumerate(prerequisites):
        required_mask = sum(1 << index for index in prerequisite_indices)
        predecessor_sets.append(subsets[(subsets & (required_mask | (1 << term))) == required_mask])

    prefix_counts, suffix_counts = np.zeros((2, len(subsets)))  # orders of each subset, and of its complement
    prefix_counts[0] = suffix_counts[-1] = 1
    for size in range(term_count):
        for term, predecessors in enumerate(predecessor_sets):
            early = predecessors[sizes[predecessors] == size]
            late = predecessors[sizes[predecessors] == term_count - 1 - size]
            prefix_counts[early | (1 << term)] += prefix_counts[early]
            suffix_counts[late] += suffix_counts[late | (1 << term)]
    for term, predecessors in enumerate(predecessor_sets):
        yield predecessors, prefix_counts[predecessors] * suffix_counts[predecessors | (1 << term)] / prefix_counts[-1]


def _estimate_shapley(game: _ShapleyGame) -> np.ndarray:
    """The first few columns explain most of the R² and are cheap, so they get far more orders than the rest."""
    term_count, column_count = len(game.columns), sum(map(len, game.columns))
    full_order_count = int(np.clip(_MAX_MULTIPLICATIONS / (column_count + 1) ** 3, _MIN_ORDERS, _MAX_ORDERS))
    if full_order_count >= 10 * term_count or column_count <= _LEADING_COLUMN_COUNT:
        return _compute_mean_gains(game, _sample_orders(game.prerequisites, full_order_count), 0, column_count)
    rounds = min(max(_MAX_ARRAY_ELEMENTS // term_count**2, 1), math.ceil(5 * _MAX_ORDERS / term_count))
    leading_gains = _compute_mean_gains(
        game, _sample_orders(game.prerequisites, rounds * term_count), 0, _LEADING_COLUMN_COUNT
    )
    return leading_gains + _compute_mean_gains(
        game, _sample_orders(game.prerequisites, full_order_count), _LEADING_COLUMN_COUNT, column_count
    )


def _compute_mean_gains(game: _ShapleyGame, orders: np.ndarray, first: int, last: int) -> np.ndarray:
    """Return each term's mean R² gain over `orders`, from the columns that enter at positions `first` to `last`."""
    term_indices = np.zeros(len(game.correlations), int)
    for term, term_columns in enumerate(game.columns):
        term_indices[term_columns] = term
    orders = orders[:, : last + sum(not len(term_columns) for term_columns in game.columns)]
    gains = np.zeros(len(game.columns))
    batch_size = max(_MAX_ARRAY_ELEMENTS // 10 // (last + 1) ** 2, 1)
    for start in range(0, len(orders), batch_size):
        column_indices = np.array(
            [
                np.append(game.get_column_indices(order)[:last], _TARGET_INDEX)
                for order in orders[start : start + batch_size]
            ]
        )
        matrices = game.correlations[column_indices[:, :last, None], column_indices[:, None, :]]
        added = _compute_cholesky_rows(matrices)[:, first:, _TARGET_INDEX] ** 2
        gains += np.bincount(term_indices[column_indices[:, first:last]].ravel(), added.ravel(), len(gains))
    return gains / len(orders)


def _sample_orders(prerequisites: Sequence[list[int]], order_count: int) -> np.ndarray:
    """Sample entry times, with cyclic shifts of each permutation so that every term gets every position."""
    random, term_count = np.random.default_rng(0), len(prerequisites)
    rotations = np.linspace(0, term_count, min(order_count, term_count), endpoint=False)[:, None]
    times = np.vstack(
        [
            (random.permutation(term_count) + rotations + 0.5) % term_count / term_count
            for _ in range(order_count // len(rotations))
        ]
    )

    dependents: dict[int, list[int]] = {}
    for term, term_prerequisites in enumerate(prerequisites):
        for prerequisite in term_prerequisites:
            dependents.setdefault(prerequisite, []).append(term)
    # Gibbs sampling of each time between its prerequisites' and its dependents' makes the valid orders uniform.
    constrained = [
        term for term, term_prerequisites in enumerate(prerequisites) if term_prerequisites or term in dependents
    ]
    if constrained:
        times = (times + random.uniform(-0.5, 0.5, times.shape) / term_count) % 1
        times[:, constrained] = [0.5 if prerequisites[term] else 0.0 for term in constrained]
    for _ in range(_GIBBS_SWEEPS):
        for term in constrained:
            earliest = times[:, prerequisites[term]].max(axis=1, initial=0.0)
            latest = np.maximum(times[:, dependents.get(term, [])].min(axis=1, initial=1.0), earliest)
            times[:, term] = random.uniform(earliest, latest)
    return times.argsort(axis=1, kind="stable")


def _compute_cholesky_rows(leading_rows: np.ndarray) -> np.ndarray:
    """Return the leading rows of a batch of Cholesky factors; a linearly dependent column gets a row of 0."""
    row_count = leading_rows.shape[1]
    if row_count <= 1:
        pivots = leading_rows[:, :, :1]
        return leading_rows / np.sqrt(np.where(pivots > _PIVOT_TOLERANCE, pivots, np.inf))
    half = row_count // 2
    rows = np.zeros_like(leading_rows)
    rows[:, :half] = _compute_cholesky_rows(leading_rows[:, :half])
    solved_rows = rows[:, :half, half:]
    rows[:, half:, half:] = _compute_cholesky_rows(
        leading_rows[:, half:, half:] - solved_rows[:, :, : row_count - half].mT @ solved_rows
    )
    return rows
