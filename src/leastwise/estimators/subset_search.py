"""Searching the subsets of a model's terms: stepwise, or by branch and bound.

Least squares has already put the columns in an orthonormal basis. Adding a term projects the target on its columns;
dropping one projects it on the directions that only that term spans. So no step factors anything again.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leastwise.errors import require
from leastwise.numerics.double_double import to_float64
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_FULL_PATH_NODE_LIMIT, MAX_NODES = 10_000, 500_000  # node counts: to start pruning by criterion, and to fail
OTHER_METHODS_HINT = 'Use the method "forward" or "backward", or a lasso.'
_NO_TERM = -1


class Candidate(NamedTuple):
    rss: float
    terms: frozenset[int]


Candidates = dict[int, Candidate]  # the best model for each column count


class _Node(NamedTuple):
    terms: frozenset[int]
    droppable_terms: list[int]  # by its descendants
    duals: np.ndarray
    rss: float


def _find_prerequisites(equations: NormalEquations, estimable_terms: list[int]) -> dict[int, set[int]]:
    """Return the terms that each term requires in order to have the same columns as in the full model."""
    terms = equations.design.terms
    prerequisites: dict[int, set[int]] = {}
    for i in estimable_terms:
        if len(terms[i].factors) > 1:
            prerequisites[i] = {j for j in estimable_terms if set(terms[j].factors) < set(terms[i].factors)}

    term_indices = np.full(len(equations.design.keys), _NO_TERM)
    for i, term in enumerate(terms):
        term_indices[term.columns] = i
    for column, dependency in zip(np.flatnonzero(~equations.factor.kept), equations.dependencies, strict=True):
        if (
            term_index := int(term_indices[column])
        ) in estimable_terms:  # such as cities, some of which are collinear with regions
            prerequisites.setdefault(term_index, set()).update(
                set(term_indices[dependency != 0].tolist()) - {term_index, _NO_TERM}
            )

    categories = [i for i in estimable_terms if not terms[i].shape.products]
    if categories and not equations.intercept:
        intercept_term, *others = categories  # the first spans the intercept
        for i in others:
            prerequisites.setdefault(i, set()).add(intercept_term)
    return prerequisites


class SubsetSearch:
    def __init__(self, equations: NormalEquations, parameter_penalty: float) -> None:
        self.rows, self.parameter_penalty = equations.rows, parameter_penalty
        factor = equations.factor
        first = int(equations.intercept)
        terms = equations.design.terms
        kept = np.flatnonzero(factor.kept)[first:]
        columns_by_term = {
            i: np.flatnonzero((kept >= term.columns.start) & (kept < term.columns.stop)) for i, term in enumerate(terms)
        }
        self.columns = {i: indices for i, indices in columns_by_term.items() if len(indices)}
        self.prerequisites = _find_prerequisites(equations, list(self.columns))
        self.dependents = {
            i: frozenset(j for j, prerequisites in self.prerequisites.items() if i in prerequisites)
            for i in self.columns
        }
        self.is_path_approximate = False  # whether sizes that cannot be optimal were pruned
        self.vectors = factor.upper[first:, kept].T  # the columns
        self.duals = to_float64(factor.inverse)[first:, kept].T  # for each column, the direction that only it spans
        self.target, self.min_rss = factor.rotated_target[first:], factor.rss
        self.rss_tolerance = 0.0 if factor.rss else 1e-26 * float(self.target @ self.target)  # of an exact fit's RSS

    def search_forward(self) -> Candidates:
        chosen: frozenset[int] = frozenset()
        vectors, residual, models = self.vectors, self.target, {}
        while True:
            models[self._count_columns(chosen)] = Candidate(self.min_rss + float(residual @ residual), chosen)
            options = [i for i in self.columns if i not in chosen and self.prerequisites.get(i, set()) <= chosen]
            if not options:
                return models
            rss_decreases = self._compute_squared_projections(vectors, residual, options)
            term = options[
                self._select_step(self.min_rss + residual @ residual - rss_decreases, self._get_term_widths(options))
            ]
            basis = self._compute_term_basis(vectors, term)
            vectors = vectors - vectors @ basis @ basis.T
            residual = residual - basis @ (residual @ basis)
            chosen |= {term}

    def search_backward(self) -> Candidates:
        chosen = frozenset(self.columns)
        duals = self.duals
        rss = self.min_rss
        models = {}
        while True:
            models[self._count_columns(chosen)] = Candidate(rss, chosen)
            options = [i for i in sorted(chosen) if not self.dependents[i] & chosen]
            if not options:
                return models
            rss_increases = self._compute_squared_projections(duals, self.target, options)
            index = self._select_step(rss + rss_increases, -self._get_term_widths(options))
            duals = self._project_out_term(duals, options[index])
            rss = rss + float(rss_increases[index])
            chosen -= {options[index]}

    def search_best(self) -> Candidates:
        """Branch and bound: dropping terms can only raise the RSS."""
        models = self.search_backward()
        bounds = np.full(len(self.target) + 1, np.inf)
        for size, candidate in models.items():
            bounds[size] = candidate.rss
        self.best_score = min(float(self._compute_criterion(candidate.rss, size)) for size, candidate in models.items())
        all_terms = frozenset(self.columns)
        stack = [self._iter_children(_Node(all_terms, sorted(all_terms), self.duals, self.min_rss), bounds)]
        for node_count in itertools.count():
            if not stack:
                break
            self.is_path_approximate = node_count > _FULL_PATH_NODE_LIMIT
            require(
                node_count < MAX_NODES, f"The best subset was not found in {MAX_NODES:,} steps. {OTHER_METHODS_HINT}"
            )
            if (node := next(stack[-1], None)) is None:
                stack.pop()
                continue
            size = self._count_columns(node.terms)
            if node.rss < bounds[size] and all(self.prerequisites.get(i, set()) <= node.terms for i in node.terms):
                models[size] = Candidate(node.rss, node.terms)
                bounds[size] = node.rss
                self.best_score = min(self.best_score, float(self._compute_criterion(node.rss, size)))
            if node.droppable_terms:
                stack.append(self._iter_children(node, bounds))
        return models

    def _iter_children(self, node: _Node, bounds: np.ndarray) -> Iterator[_Node]:
        """Yield the nodes that drop one term of `node`, and may then drop terms with a smaller RSS increase."""
        rss_increases = self._compute_squared_projections(node.duals, self.target, node.droppable_terms)
        size = self._count_columns(node.terms)
        order = np.argsort(rss_increases)
        free, min_size = [node.droppable_terms[i] for i in order], size
        for index, term in enumerate(free):
            min_size -= len(self.columns[term])
            rss = node.rss + float(rss_increases[order[index]])
            if self.is_path_approximate and self._compute_criterion(rss, min_size) >= self.best_score:
                continue
            if rss < bounds[min_size : size - len(self.columns[term]) + 1].max():
                yield _Node(node.terms - {term}, free[:index], self._project_out_term(node.duals, term), rss)

    def _compute_criterion(self, rss: np.ndarray | float, size: np.ndarray | int) -> np.ndarray:
        return self.rows * np.log(np.maximum(rss, 1e-300)) + self.parameter_penalty * size

    def _select_step(self, rss: np.ndarray, size_changes: np.ndarray) -> int:
        """Return the index of the step with the lowest criterion, as R's `step` does."""
        return int(np.argmin(self._compute_criterion(rss, size_changes)))

    def _count_columns(self, chosen: frozenset[int]) -> int:
        return sum(len(self.columns[i]) for i in chosen)

    def _get_term_widths(self, terms: list[int]) -> np.ndarray:
        return np.array([len(self.columns[i]) for i in terms])

    def _compute_term_basis(self, vectors: np.ndarray, term: int) -> np.ndarray:
        term_vectors = vectors[self.columns[term]].T
        return (
            term_vectors / np.linalg.norm(term_vectors) if term_vectors.shape[1] == 1 else np.linalg.qr(term_vectors).Q
        )

    def _project_out_term(self, duals: np.ndarray, term: int) -> np.ndarray:
        basis = self._compute_term_basis(duals, term)
        return duals - duals @ basis @ basis.T

    def _compute_squared_projections(self, vectors: np.ndarray, target: np.ndarray, terms: list[int]) -> np.ndarray:
        """Return the squared norm of the projection of `target` on each term's `vectors`."""
        first_vectors = vectors[[self.columns[i][0] for i in terms]]
        squared_norms = (first_vectors @ target) ** 2 / (first_vectors**2).sum(axis=1)
        for index, term in enumerate(terms):
            if len(self.columns[term]) > 1:
                squared_norms[index] = np.sum((target @ self._compute_term_basis(vectors, term)) ** 2)
        return squared_norms
