"""The graph of fixed-effect levels: the cross-products of their dummies, connected components and rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.sparse import block_array, csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from leastwise.results.effect_estimates import ConnectedComponents
from leastwise.sources.threads import get_cpu_count, map_in_threads

_MAX_EXACT_RANK_LEVELS = 1_500  # excluding the levels of the largest effect
_EIGENVALUE_TOLERANCE = 1e-11  # for a matrix scaled to a unit diagonal


def argsort_descending(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda effect: -sizes[effect])


@dataclass(frozen=True, eq=False)
class LevelGraph:
    weights: Sequence[np.ndarray]  # of each level of each effect
    tables: Mapping[tuple[int, int], csr_array]  # cross-tabulations of levels; rows are the larger effect

    @property
    def order(self) -> list[int]:
        return argsort_descending([len(weights) for weights in self.weights])

    @cached_property
    def components(self) -> dict[tuple[int, int], ConnectedComponents]:
        components = map_in_threads(
            lambda pair: _find_connected_components(self.tables[pair], pair), self.tables, get_cpu_count()
        )
        return dict(zip(self.tables, components, strict=True))

    def build_cross_products(self, effects: Sequence[int]) -> csr_array:
        """Return the cross-products of the dummies of these effects."""

        def get_block(a: int, b: int) -> csr_array:
            if a == b:
                return diags_array(self.weights[a])
            return self.tables[a, b] if (a, b) in self.tables else self.tables[b, a].T

        return block_array([[get_block(a, b) for b in effects] for a in effects], format="csr")

    def compute_rank(self, effects: Sequence[int]) -> int:
        """Return the rank of the dummies of `effects`, with an intercept.

        Two effects have one redundant dummy per connected component. For three or more large effects only pairwise
        redundancies are counted, so the result may be slightly too high.
        """
        if not effects:
            return 1
        first, *rest = effects = [effect for effect in self.order if effect in effects]
        if not self._has_exact_rank(rest):
            return self._compute_pairwise_rank(effects)
        is_nonzero = np.linalg.eigvalsh(self._compute_schur_complement(first, rest)[0]) > _EIGENVALUE_TOLERANCE
        return int(np.count_nonzero(self.weights[first]) + is_nonzero.sum())

    def compute_null_vector(self, rank: int) -> list[np.ndarray]:
        """Return a null vector of the dummies, as one array per effect.

        The list is empty unless three or more effects have a dependency that no pair has, as age, year and cohort do.
        """
        first, *rest = self.order
        if not self._has_exact_rank(rest) or rank >= self._compute_pairwise_rank(self.order):
            return []
        schur_complement, scale = self._compute_schur_complement(first, rest)
        eigenvalues, eigenvectors = np.linalg.eigh(schur_complement)
        null_space = eigenvectors[:, eigenvalues <= _EIGENVALUE_TOLERANCE]
        null_vector = scale * (null_space @ np.random.default_rng(0).normal(size=(null_space.shape[1],)))
        null_vector /= np.abs(null_vector).max()
        null_vectors = dict(
            zip(rest, np.split(null_vector, np.cumsum([len(self.weights[effect]) for effect in rest])), strict=False)
        )
        null_vectors[first] = -invert_positive(self.weights[first]) * sum(
            self.tables[first, effect] @ null_vectors[effect] for effect in rest
        )
        return [null_vectors[effect] for effect in sorted(null_vectors)]

    def _has_exact_rank(self, rest: Sequence[int]) -> bool:
        return len(rest) > 1 and sum(len(self.weights[effect]) for effect in rest) <= _MAX_EXACT_RANK_LEVELS

    def _compute_pairwise_rank(self, effects: Sequence[int]) -> int:
        used = {effect: self.weights[effect] > 0 for effect in effects}
        redundant_counts = dict.fromkeys(effects, 0)
        for a, b in combinations(effects, 2):
            redundant_counts[b] = max(redundant_counts[b], len(np.unique(self.components[a, b].of_second[used[b]])))
        return int(sum(effect.sum() for effect in used.values()) - sum(redundant_counts.values()))

    def _compute_schur_complement(self, first: int, rest: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled Schur complement of the effects `rest` after eliminating `first`, and its scale."""
        cross_block = block_array([[self.tables[first, effect] for effect in rest]], format="csr")
        inner = self.build_cross_products(rest).toarray()
        scale = np.sqrt(invert_positive(np.diag(inner)))
        schur_complement = (
            inner - (cross_block.T @ (diags_array(invert_positive(self.weights[first])) @ cross_block)).toarray()
        )
        return schur_complement * np.outer(scale, scale), scale


def invert_positive(values: np.ndarray) -> np.ndarray:
    """Return 1 / `values`, or 0 where a value is not positive, as for a level without rows."""
    return 1 / np.where(values > 0, values, np.inf)


def _find_connected_components(table: csr_array, pair: tuple[int, int]) -> ConnectedComponents:
    """Each row of `table` connects its first column to its others. A subsample of edges usually suffices."""
    column_count, lengths = table.shape[1], np.diff(table.indptr)
    first_columns = table.indices.take(table.indptr[:-1], mode="clip") if table.nnz else np.zeros(len(lengths), int)
    anchors = np.repeat(first_columns, lengths)
    labels = np.arange(column_count, dtype=np.int32)
    for step in (table.nnz // (20 * column_count) + 1, 1):
        a = labels.take(anchors[::step])
        b = labels.take(table.indices[::step])
        is_separate = a != b
        edges = csr_array((np.ones(is_separate.sum()), (a[is_separate], b[is_separate])), shape=(labels.max() + 1,) * 2)
        component_count, merged = connected_components(edges, directed=False)
        labels = merged[labels]
        if component_count == 1:
            break
    return ConnectedComponents(*pair, labels[first_columns], labels)
