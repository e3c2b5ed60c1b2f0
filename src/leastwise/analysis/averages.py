"""Linear combinations of the coefficients that average over levels, and their estimability."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leastwise.design.columns import CodedTerm, Design
from leastwise.design.keys import ColumnKey, NumericComponent, Role
from leastwise.errors import LeastwiseError
from leastwise.fitting.fit import FitResult
from leastwise.formatting import quote_text
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.products import compute_extended_dot
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.normal_equations import INTERCEPT


class _CategoryKey(NamedTuple):
    """Identifies a categorical column whatever its reference level, as in C(year) and C(year, ref=2003)."""

    name: str
    ignores_case: bool

    @classmethod
    def from_factor(cls, factor: Expr) -> _CategoryKey:
        return cls(factor.columns[0], factor.ignores_case)


def build_averaging_matrix(
    design: Design, component_values: Mapping[NumericComponent, float], weights: Mapping[Expr, np.ndarray]
) -> np.ndarray:
    """Return a contrast matrix with the numeric components at `component_values`, or at 0 if absent from it.

    For each row, `weights` has a weight for each level of some categories. Other categories get equal weights.
    """
    columns = {text: _CategoryKey.from_factor(factor) for text, factor in design.spec.categories.items()}
    level_counts = {column: len(design.levels[text]) for text, column in columns.items()}
    weights_by_level = {
        _CategoryKey.from_factor(factor): dict(zip(design.levels[factor.text], factor_weights.T, strict=True))
        for factor, factor_weights in weights.items()
    }
    totals = {
        _CategoryKey.from_factor(factor): factor_weights.sum(axis=1) for factor, factor_weights in weights.items()
    }
    contrast_matrix = np.zeros((len(design.keys), max(map(len, weights.values()), default=1)))
    for i, key in enumerate(design.keys):
        levels = {columns[text]: level for text, level in key.cell}
        is_consistent = all(levels[columns[text]] == level for text, level in key.cell)
        if key.part not in component_values or not is_consistent:
            continue
        contrast_matrix[i] = component_values[key.part] / math.prod(
            level_counts[column] for column in levels if column not in weights_by_level
        )
        for column, level_weights in weights_by_level.items():
            contrast_matrix[i] *= level_weights[levels[column]] if column in levels else totals[column]
    return contrast_matrix.T


def compute_column_mean(fit: FitResult, name: str) -> float:
    """Return a column's mean over the rows that have it, whatever their weights."""
    statistics = fit.equations.statistics
    component = NumericComponent.from_expr(fit.design.spec.column(name))
    if component in statistics.spec.parts and not statistics.spec.weights:
        return fit.design.fills.get(component, statistics.total(ColumnKey(component)) / statistics.weight)
    total = statistics.totals.get(name)
    if total is None or total.rows != statistics.rows:
        raise LeastwiseError(f"This model was saved without the mean of {quote_text(name)}. Fit it again.")
    return total.sum / total.present if total.present else math.nan


def is_crossed(design: Design, term: CodedTerm) -> bool:
    """Return whether the coefficients of `term` depend on the reference level of another category."""
    categories = set(term.shape.categories)
    other_encodings = [other.shape for other in design.terms if other is not term]
    is_full_rank_coded = not any(term.shape.contrasts)  # as is the first category where there is no intercept
    return any(
        encoding.parts == term.shape.parts
        and (categories < set(encoding.categories) or (is_full_rank_coded and bool(encoding.categories)))
        for encoding in other_encodings
    )


def build_averaged_contrasts(predictor: Predictor, term: CodedTerm) -> np.ndarray:
    """Return the contrasts of `term` averaged over the other categories, or their estimable combinations."""
    design, encoding = predictor.design, term.shape
    if predictor.left_out[term.columns].all():
        return np.zeros((0, len(design.keys)))
    codings = []
    for factor, contrast in zip(encoding.categories, encoding.contrasts, strict=True):
        levels = np.eye(len(design.levels[factor.text]))
        codings.append(levels[1:] - levels[0] if contrast else levels)
    cells = np.indices([len(coding) for coding in codings]).reshape(
        len(codings), len(term.component_columns[0].columns)
    )
    weights = {
        factor: coding[level_indices]
        for factor, coding, level_indices in zip(encoding.categories, codings, cells, strict=True)
    }
    contrast_matrix = np.vstack(
        [build_averaging_matrix(design, {component: 1.0}, weights) for component in encoding.parts]
    )
    if (null_components := compute_null_components(predictor, contrast_matrix)).any():
        _, singular_values, combinations = np.linalg.svd(null_components.T)
        return combinations[np.count_nonzero(singular_values > 1e-9 * singular_values[0]) :] @ contrast_matrix
    return contrast_matrix


def compute_null_components(predictor: Predictor, contrast_matrix: np.ndarray) -> np.ndarray:
    """Return each contrast's component along each null vector that involves levels. All are 0 if it is estimable.

    An aliased numeric column or whole category is ignored, since the other columns absorb its effect.
    """
    if not predictor.left_out.any():
        return np.zeros((len(contrast_matrix), 0))
    equations, design = predictor.equations, predictor.design
    involved = equations.dependencies != 0
    is_absorbed = np.array([key.part.role is Role.GAP for key in design.keys])
    for term in design.terms:
        if len(term.shape.categories) < 2 and predictor.left_out[term.columns].all():
            is_absorbed[term.columns] = not is_crossed(design, term)
    is_categorical = [bool(key.cell) for key in design.keys]
    is_constraint = involved[:, is_categorical].any(axis=1) & ~is_absorbed[predictor.left_out]

    null_vectors = (to_float64(predictor.null_space) * involved)[is_constraint].T
    magnitudes = np.abs(contrast_matrix)
    if equations.intercept:  # the null vectors refer to shifted columns
        null_vectors[INTERCEPT] = -equations.columns.means @ null_vectors
        magnitudes[:, INTERCEPT] = 0
    components = contrast_matrix @ null_vectors
    scale = (magnitudes + np.abs(contrast_matrix[:, [INTERCEPT]]) * equations.columns.sizes) @ np.abs(null_vectors)
    return np.where(np.abs(components) > 1e-8 * scale, components, 0.0)


def estimate_contrasts(predictor: Predictor, contrast_matrix: np.ndarray) -> np.ndarray:
    """Return each contrast's estimate, or NaN if it is not estimable."""
    is_estimable = np.isfinite(contrast_matrix).all(axis=1)
    contrast_matrix = np.where(is_estimable[:, None], contrast_matrix, 0.0)
    # As in the coefficient table, an aliased column has no estimate.
    is_estimable &= (contrast_matrix[:, ~predictor.left_out] != 0).any(axis=1)
    is_estimable &= ~compute_null_components(predictor, contrast_matrix).any(axis=1)
    sums = (
        compute_extended_dot(predictor.estimates, contrast_matrix)
        if predictor.extended
        else contrast_matrix @ to_float64(predictor.estimates)
    )
    return np.where(is_estimable, to_float64(sums), np.nan)


def compute_contrast_variances(inference: Inference | None, contrast_matrix: np.ndarray) -> np.ndarray:
    if inference is None:
        return np.full(len(contrast_matrix), np.nan)
    return inference.compute_variances(
        inference.compute_contrast_directions(np.nan_to_num(contrast_matrix, posinf=0, neginf=0))
    )
