"""Screening pairs of columns for interactions, by the correlation of the residuals with their products.

Each column gets a small orthonormal basis: its linear term and then splines of increasing df, or its levels. One matrix
product gives a score statistic for every product of two basis vectors, and a pair's statistics sum to approximately a
chi-square (Lou and others, 2013, "Accurate intelligible models with pairwise interactions", screen similarly with
bins).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from leastwise.auto.features import Feature
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.formula.evaluate import Evaluator
from leastwise.numerics.double_double import to_float64

INTERACTION_SPLINE_DFS = (1, 3, 6)  # degrees of freedom of a spline in an interaction
LEADING_FEATURE_COUNT = 14  # top features, whose splines and levels are tried; the others are only linear
MAX_FEATURES = 80
_MAX_LEVELS = 150
_MAX_INTERACTION_COLUMNS = 150  # of one interaction


class FeatureInteraction(NamedTuple):
    names: tuple[str, str]  # sorted
    spline_dfs: tuple[int, int]


class ScoredInteraction(NamedTuple):
    evidence: float  # approximate log Bayes factor
    column_count: int
    pair: FeatureInteraction

    def compute_priority(self) -> float:
        """Discount `evidence` by `column_count`: a smaller interaction is easier to interpret and uses less budget."""
        return self.evidence / self.column_count**0.25


def get_candidate_dfs(feature: Feature, is_leading: bool) -> list[int]:
    if feature.level_count or not is_leading:
        return [1]
    return sorted({min(spline_df, feature.spline_df) for spline_df in INTERACTION_SPLINE_DFS})


def screen_interactions(
    features: Sequence[Feature], spec: ModelSpec, rows: DesignBatch, residuals: np.ndarray
) -> list[ScoredInteraction]:
    """Return the best variant of each pair, by descending priority. `features` must be sorted by importance."""
    evaluator = Evaluator(rows.inputs, spec.transform_state)
    bases = {}
    for rank, feature in enumerate(features):
        if feature.level_count <= (_MAX_LEVELS if rank < LEADING_FEATURE_COUNT else 3):
            bases[feature.name] = _build_feature_basis(
                feature, get_candidate_dfs(feature, rank < LEADING_FEATURE_COUNT), spec, rows, evaluator
            )
    if len(bases) < 2:
        return []
    stacked_bases = np.vstack([basis.vectors for basis in bases.values()], dtype=np.float32)
    weighted_residuals = residuals * np.sqrt(rows.get_precision_weights()) * rows.counts / (residuals.std() or 1.0)
    scaled = stacked_bases * weighted_residuals.astype(np.float32)
    sums = scaled @ stacked_bases.T
    variances = (scaled**2 / rows.counts.astype(np.float32)) @ (stacked_bases**2).T
    scores = np.divide(sums**2, variances, out=np.zeros_like(sums), where=variances > 1e-6 * rows.row_count)
    starts = dict(zip(bases, np.cumsum([0, *(len(basis.vectors) for basis in bases.values())]).tolist(), strict=False))
    scored_pairs = []
    for first, second in combinations(sorted(bases), 2):
        block = scores[starts[first] :, starts[second] :]
        if variants := list(_score_interaction_variants((first, second), bases, block)):
            scored_pairs.append(max(variants, key=ScoredInteraction.compute_priority))
    return sorted(scored_pairs, key=ScoredInteraction.compute_priority, reverse=True)


class _FeatureBasis(NamedTuple):
    vectors: np.ndarray  # each has the mean 0 and the variance 1
    vector_counts: dict[int, int]  # for each spline df, the number of leading vectors that span it


def _score_interaction_variants(
    names: tuple[str, str], bases: Mapping[str, _FeatureBasis], scores: np.ndarray
) -> Iterator[ScoredInteraction]:
    first, second = (bases[name].vector_counts.items() for name in names)
    for (first_df, height), (second_df, width) in product(first, second):
        if 0 < height * width <= _MAX_INTERACTION_COLUMNS:
            block = scores[:height, :width]
            total, df = float(block.sum()), np.count_nonzero(block)
            if total > df > 0:
                evidence = (total - df - df * math.log(total / df)) / 2
                yield ScoredInteraction(evidence, height * width, FeatureInteraction(names, (first_df, second_df)))


def _build_feature_basis(
    feature: Feature, spline_dfs: Sequence[int], spec: ModelSpec, rows: DesignBatch, evaluator: Evaluator
) -> _FeatureBasis:
    if feature.level_count:
        codes = rows.categories[feature.input_expr.text].codes
        proportions = np.bincount(codes) / len(codes)
        levels = np.flatnonzero(proportions)[: 1 if np.count_nonzero(proportions) == 2 else None, None]
        basis = ((codes == levels) - proportions[levels]) / np.sqrt(proportions[levels])
        return _FeatureBasis(basis, {1: len(basis)})
    basis, counts = np.zeros((0, rows.row_count)), {}
    for spline_df in spline_dfs:
        columns = np.array(
            [to_float64(evaluator.evaluate(part)) for part in spec.expand_factor(feature.build_factor(spline_df))]
        )
        basis = np.vstack([basis, _extend_orthonormal_basis(basis, columns, spline_df - len(basis))])
        counts[spline_df] = len(basis)
    return _FeatureBasis(basis, counts)


def _extend_orthonormal_basis(existing_basis: np.ndarray, columns: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` principal components of `columns`, orthogonal to the constant and `existing_basis`."""
    row_count = columns.shape[1]
    columns = columns - columns.mean(axis=1, keepdims=True)
    total_variance = float(np.einsum("ij,ij->", columns, columns)) / row_count
    columns -= columns @ existing_basis.T / row_count @ existing_basis
    variances, eigenvectors = np.linalg.eigh(columns @ columns.T / row_count)
    leading_indices = np.flatnonzero(variances > 1e-9 * total_variance)[::-1][:max_count]
    return (eigenvectors[:, leading_indices] / np.sqrt(variances[leading_indices])).T @ columns
