"""Regression of columns on the dummies of all the effects, from their sums by level.

The dummies of one effect are orthogonal, so the largest is eliminated exactly. The others are solved by conjugate
gradients, for all columns at once. An iteration's cost is proportional to the number of distinct level pairs, not of
rows. With a diagonal preconditioner, a well-connected level graph needs about ten iterations. A long path graph would
need thousands, but it has a sparse factorisation, which is then used as the preconditioner.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import block_array, csr_array, diags_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from leastwise.errors import DataError
from leastwise.fixed_effects.level_graph import LevelGraph, invert_positive
from leastwise.numerics.double_double import Numbers, to_float64
from leastwise.sources.threads import get_cpu_count, map_in_threads
from leastwise.sufficient_statistics.gram_matrix import CONSTANT

TOLERANCE = 1e-12  # the residual norm of a column's sums by level, relative to the column's norm
MAX_ITERATIONS = 20_000
_STALL_CHECK_INTERVAL, _STALL_ERROR_RATIO = 4, 0.1  # factorise unless 4 iterations reduce the error to 0.1 times
_MAX_ENTRIES = 30_000_000  # nonzeros of the explicit reduced system
_MAX_FACTOR_OPERATIONS = 1e10  # multiplications

T = TypeVar("T")
Operator = Callable[[np.ndarray], np.ndarray]


class EffectSolution(NamedTuple):
    tables: list[np.ndarray]  # for each effect, levels x columns
    explained: np.ndarray  # the cross-products of the columns' fitted values


class EffectSolver:
    def __init__(self, graph: LevelGraph) -> None:
        self.graph = graph
        self.largest_effect, *rest = graph.order
        self.inverse_weights = invert_positive(graph.weights[self.largest_effect])[:, None]
        # Effects such as years, which occur with most workers, form small dense blocks. Those are computed once.
        tables = {effect: graph.tables[self.largest_effect, effect] for effect in rest}
        self.dense_effects = [
            effect for effect, table in tables.items() if 4 * table.nnz >= table.shape[0] * table.shape[1]
        ]
        self.other_effects = [effect for effect in rest if effect not in self.dense_effects] + self.dense_effects
        height = len(self.inverse_weights)
        self.sparse = _stack_horizontally(
            [table for effect, table in tables.items() if effect not in self.dense_effects], height
        )
        self.dense = _stack_horizontally([tables[effect] for effect in self.dense_effects], height).toarray()
        self.factor: Operator | None = None
        # The reduced system is small if few levels of the largest effect connect others, as with few job movers.
        is_small = self.other_effects and _count_product_operations(self.sparse) <= 3 * self.sparse.nnz
        self.matrix = self._build_reduced_matrix() if is_small else None

    def solve(self, sums: Sequence[np.ndarray], products: Numbers) -> EffectSolution:
        """Solve from the columns' `sums` by level and their `products`. Column 0, the constant, is not absorbed."""
        means = sums[self.largest_effect] * self.inverse_weights
        width = self.sparse.shape[1]
        means[:, CONSTANT] = 0
        explained = sums[self.largest_effect].T @ means
        tables = {self.largest_effect: means}
        if self.other_effects:
            right_hand_side = np.vstack([sums[effect] for effect in self.other_effects]) - self._sum_means_by_level(
                means
            )
            right_hand_side = right_hand_side[:, 1:].copy()
            squared_norms = np.diag(to_float64(products))[1:]
            solution = self._run_conjugate_gradients(right_hand_side, squared_norms)
            # In this form, the error in the products is quadratic in the error in the solution.
            explained[1:, 1:] += right_hand_side.T @ solution + solution.T @ self._validate_solution(
                right_hand_side, solution, squared_norms
            )

            solution = np.pad(solution, ((0, 0), (1, 0)))

            def back_substitute(table: csr_array, row_slice: slice) -> None:
                adjustment = table @ solution[:width]
                adjustment += self.dense[row_slice] @ solution[width:]
                adjustment *= self.inverse_weights[row_slice]
                means[row_slice] -= adjustment

            self._map_strips(back_substitute)
            ends = np.cumsum([0, *(len(sums[effect]) for effect in self.other_effects)])
            tables |= {effect: solution[a:b] for effect, (a, b) in zip(self.other_effects, pairwise(ends), strict=True)}
        return EffectSolution([tables[effect] for effect in sorted(tables)], (explained + explained.T) / 2)

    def _run_conjugate_gradients(self, right_hand_side: np.ndarray, squared_norms: np.ndarray) -> np.ndarray:
        solution, residual = np.zeros_like(right_hand_side), right_hand_side.copy()
        direction = np.zeros_like(right_hand_side)
        rho = np.zeros(len(squared_norms))
        previous_error = np.inf
        has_tried_factor = self.factor is not None
        for iteration in range(MAX_ITERATIONS):
            errors = self._compute_relative_errors(residual, squared_norms)
            is_unconverged = errors > TOLERANCE
            if not is_unconverged.any():
                break
            if iteration % _STALL_CHECK_INTERVAL == 0 and not has_tried_factor:
                if errors.max() > _STALL_ERROR_RATIO * previous_error:
                    self.factor, has_tried_factor = self._build_preconditioner(), True
                    rho = rho if self.factor is None else np.zeros_like(rho)  # restart with the new preconditioner
                previous_error = errors.max()
            preconditioned = residual * self._inverse_diagonal if self.factor is None else self.factor(residual)
            preconditioned *= is_unconverged
            previous_rho = rho
            rho = np.einsum("ij,ij->j", residual, preconditioned)
            direction = preconditioned + direction * (rho * invert_positive(previous_rho))
            product = self._multiply_reduced(direction)
            step_size = rho * invert_positive(np.einsum("ij,ij->j", direction, product))
            solution += direction * step_size
            residual -= product * step_size
        return solution

    def _validate_solution(
        self, right_hand_side: np.ndarray, solution: np.ndarray, squared_norms: np.ndarray
    ) -> np.ndarray:
        """Return the recomputed residual of `solution`. Raise DataError if it exceeds 100 * TOLERANCE."""
        residual = right_hand_side - self._multiply_reduced(solution)
        if not np.all(
            self._compute_relative_errors(residual, squared_norms + self._weights @ solution**2) <= 100 * TOLERANCE
        ):
            raise DataError(
                f"The effects did not converge in {MAX_ITERATIONS:,} iterations: their levels are too thinly linked. "
                "Absorb fewer effects, or keep only levels that many rows link."
            )
        return residual

    def _compute_relative_errors(self, residual: np.ndarray, squared_norms: np.ndarray) -> np.ndarray:
        return np.sqrt(invert_positive(self._weights) @ residual**2 * invert_positive(squared_norms))

    def _multiply_reduced(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the reduced system."""
        if self.matrix is not None:
            return self.matrix @ values
        width, result = self.sparse.shape[1], self._precomputed_block @ values

        def multiply_strip(table: csr_array, row_slice: slice) -> np.ndarray:
            means = table @ values[:width]
            means *= self.inverse_weights[row_slice]
            return table.T @ means

        result[:width] -= sum(self._map_strips(multiply_strip))
        return result

    def _sum_means_by_level(self, means: np.ndarray) -> np.ndarray:
        """Sum the largest effect's `means` for each level of the other effects."""
        sparse = sum(self._map_strips(lambda table, row_slice: table.T @ means[row_slice]))
        return np.vstack([sparse, self.dense.T @ means])

    def _map_strips(self, function: Callable[[csr_array, slice], T]) -> list[T]:
        return list(map_in_threads(lambda strip: function(*strip), self._strips, get_cpu_count()))

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.concatenate([self.graph.weights[effect] for effect in self.other_effects])

    @cached_property
    def _precomputed_block(self) -> csr_array:
        """The reduced system, without the elimination term of the sparse effects' diagonal block."""
        width = self.sparse.shape[1]
        eliminated = self._sum_means_by_level(self.dense * self.inverse_weights)
        cross_block, corner = csr_array(eliminated[:width]), csr_array(eliminated[width:])
        return self.graph.build_cross_products(self.other_effects) - block_array(
            [[csr_array((width, width)), cross_block], [cross_block.T, corner]], format="csr"
        )

    @cached_property
    def _strips(self) -> list[tuple[csr_array, slice]]:
        """Row slices of `sparse`, of about a million nonzeros each, for parallel processing."""
        table, strip_count = self.sparse, self.sparse.nnz // 1_000_000
        boundaries = np.searchsorted(table.indptr, np.linspace(0, table.nnz, strip_count + strip_count % 2 + 1)[1:-1])
        strips = []
        for a, b in pairwise([0, *boundaries, table.shape[0]]):
            row_slice = slice(table.indptr[a], table.indptr[b])
            arrays = (table.data[row_slice], table.indices[row_slice], table.indptr[a : b + 1] - row_slice.start)
            strips.append((csr_array(arrays, shape=(b - a, table.shape[1])), slice(a, b)))
        return strips

    @cached_property
    def _inverse_diagonal(self) -> np.ndarray:
        diagonal = self._precomputed_block.diagonal()
        squared_norms = csr_array(
            (self.sparse.data**2, self.sparse.indices, self.sparse.indptr), shape=self.sparse.shape
        )
        diagonal[: self.sparse.shape[1]] -= squared_norms.T @ self.inverse_weights[:, 0]
        diagonal[diagonal <= 1e-13 * self._weights] = 0  # such a level is collinear with the largest effect
        return invert_positive(diagonal)[:, None]

    def _build_reduced_matrix(self) -> csr_array | None:
        """Return the reduced system as a matrix, unless it is too large."""
        if _count_product_operations(self.sparse) > _MAX_FACTOR_OPERATIONS:
            return None
        size, matrix = len(self._weights), self._precomputed_block
        for table, row_slice in self._strips:
            eliminated = table.T.tocsr() @ (diags_array(self.inverse_weights[row_slice, 0]) @ table)
            eliminated.resize((size, size))
            matrix = matrix - eliminated
            if matrix.nnz > _MAX_ENTRIES:
                return None
        return matrix

    def _build_preconditioner(self) -> Operator | None:
        """Return a direct solver of the reduced system, or None unless it reorders to a narrow band and a few hubs."""
        matrix = self._build_reduced_matrix() if self.matrix is None else self.matrix
        if matrix is None:
            return None
        if matrix.nnz < 2 * self.sparse.nnz:  # then multiplying by it is faster too
            self.matrix = matrix
        size = matrix.shape[0]
        matrix = csr_array(matrix + diags_array(self._build_diagonal_regularisation()))

        is_hub = np.diff(matrix.indptr) > 10 * np.median(np.diff(matrix.indptr)) + 50
        order = np.flatnonzero(~is_hub)
        order = np.append(
            order[reverse_cuthill_mckee(matrix[order][:, order], symmetric_mode=True)], np.flatnonzero(is_hub)
        )
        matrix = matrix[order][:, order]
        # Fill-in in a column is limited to the rows whose first nonzero is at or before it.
        starts = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
        heights = np.bincount(starts, minlength=size).cumsum() - np.arange(size, dtype=float)
        if heights @ heights > _MAX_FACTOR_OPERATIONS or heights.sum() > _MAX_ENTRIES:
            return None
        factor = splu(matrix.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
        inverse_order = order.argsort()
        return lambda residual: factor.solve(residual[order])[inverse_order]

    def _build_diagonal_regularisation(self) -> np.ndarray:
        """Return a diagonal that makes the system nonsingular: large for one level per component, else tiny."""
        diagonals = []
        for effect in self.other_effects:
            weights = self.graph.weights[effect]
            multipliers = np.full(len(weights), 1e-11)
            multipliers[
                np.unique(self.graph.components[self.largest_effect, effect].of_second, return_index=True)[1]
            ] = 1
            positive_weights = np.where(weights > 0, weights, 1.0)
            diagonals.append(multipliers * positive_weights)
        return np.concatenate(diagonals)


def _count_product_operations(table: csr_array) -> float:
    """Return the number of multiplications in `table.T @ table`."""
    return float(np.sum(np.diff(table.indptr).astype(float) ** 2))


def _stack_horizontally(tables: Sequence[csr_array], height: int) -> csr_array:
    if len(tables) == 1:
        return tables[0]
    return block_array([tables], format="csr") if tables else csr_array((height, 0))
