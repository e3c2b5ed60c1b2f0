"""Average marginal effects of the input columns, from the sufficient statistics alone.

Each is a linear combination of the coefficients. For a numeric input, a multiplier is the mean derivative of the design
column. For a level, it is the mean of the column with every row set to that level, less that at the reference.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.analysis.averages import compute_contrast_variances, estimate_contrasts
from leastwise.design.keys import OFFSET, ONE, ColumnKey, NumericComponent, Role
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import compute_inference_columns
from leastwise.fitting.tables import build_nullable_table
from leastwise.formula.tree import COMPARISONS, Expr
from leastwise.sufficient_statistics.normal_equations import NormalEquations


@dataclass(frozen=True, eq=False)
class _Contrast:
    column: str
    multipliers: np.ndarray  # of the coefficients
    level: str | None = None
    reference: str | None = None  # a level without one is a comparison, such as x > 3
    offset_effect: float = 0.0

    @property
    def term(self) -> str:
        if self.level is not None and self.reference is None:
            return self.level
        return self.column if self.level is None else f"{self.column}[{self.level}]"


def compute_marginal_effects(fit: FitResult, level: float = 0.95) -> pl.DataFrame:
    """Average a numeric column's derivative, or a level's difference from the reference, on the model's scale."""
    inference = fit.inference
    order = {name: i for i, name in enumerate(fit.design.spec.predictors)}
    contrasts = sorted(
        (
            *_build_numeric_contrasts(fit.equations),
            *_build_comparison_contrasts(fit.equations),
            *_build_level_contrasts(fit.equations),
        ),
        key=lambda contrast: order[contrast.column],
    )
    contrast_matrix = np.array([contrast.multipliers for contrast in contrasts]).reshape(
        len(contrasts), len(fit.design.keys)
    )
    estimates = estimate_contrasts(fit.predictor, contrast_matrix) + [contrast.offset_effect for contrast in contrasts]
    variances = compute_contrast_variances(inference, contrast_matrix)
    return build_nullable_table(
        term=pl.Series([contrast.term for contrast in contrasts], dtype=pl.String),
        column=pl.Series([contrast.column for contrast in contrasts], dtype=pl.String),
        level=pl.Series([contrast.level for contrast in contrasts], dtype=pl.String),
        reference=pl.Series([contrast.reference for contrast in contrasts], dtype=pl.String),
        **compute_inference_columns(inference, estimates, variances, level),
    )


def _build_numeric_contrasts(equations: NormalEquations) -> Iterator[_Contrast]:
    statistics, design = equations.statistics, equations.design
    multipliers: dict[str, np.ndarray] = {}
    for i, key in enumerate(design.keys):
        if key.part.role is not Role.TERM:
            continue
        expr = design.spec.parts[key.part]
        for name in _list_differentiable_columns(expr):
            present_weight = (
                statistics.sum_derivatives(ColumnKey(ONE), name) if design.spec.imputes else statistics.weight
            )
            slope = present_weight if expr.op == "column" and not key.cell else statistics.sum_derivatives(key, name)
            if name not in multipliers:
                multipliers[name] = np.zeros(len(design.keys))
            multipliers[name][i] = slope / (present_weight or np.nan)
    for name, column_multipliers in multipliers.items():
        yield _Contrast(
            name,
            column_multipliers,
            offset_effect=statistics.sum_derivatives(ColumnKey(OFFSET), name) / statistics.weight,
        )


def _list_differentiable_columns(expr: Expr) -> list[str]:
    """Return the columns that `expr` uses outside numeric comparisons and missing(), which have no derivative."""
    if expr.op == "column":
        return [expr.value]
    return (
        []
        if expr.op in (*COMPARISONS, "missing")
        else [name for arg in expr.args for name in _list_differentiable_columns(arg)]
    )


def _build_comparison_contrasts(equations: NormalEquations) -> Iterator[_Contrast]:
    """A comparison's effect is the mean prediction with it true in every row, minus that with it false."""
    design, statistics = equations.design, equations.statistics
    for comparison in design.spec.factors:
        if not comparison.is_comparison or _list_differentiable_columns(comparison):
            continue
        multipliers = np.zeros(len(design.keys))
        for term in design.terms:
            other_factors = [
                factor for factor in term.factors if factor != comparison and factor not in term.shape.categories
            ]
            if comparison not in term.factors or any(
                set(comparison.columns) & set(_list_differentiable_columns(factor)) for factor in other_factors
            ):
                continue  # a hinge is part of its column's slope
            other_products = statistics.spec.expand_products(other_factors)
            for column_block, component in zip(
                term.component_columns,
                map(NumericComponent.from_expr, other_products) if other_factors else [ONE],
                strict=True,
            ):
                keys = [ColumnKey(component, design.keys[i].cell) for i in column_block.columns]
                is_summed = component == ONE or component in statistics.spec.parts
                multipliers[column_block.columns] = [
                    _compute_imputed_total(equations, key) if is_summed else np.nan for key in keys
                ]
        if multipliers.any():
            yield _Contrast(comparison.columns[0], multipliers / equations.weight, comparison.args[0].label)


def _build_level_contrasts(equations: NormalEquations) -> Iterator[_Contrast]:
    design = equations.design
    for text, factor in design.spec.categories.items():
        reference, *other_levels = design.levels[text]
        multipliers = {level: np.zeros(len(design.keys)) for level in other_levels}
        means: dict[ColumnKey, float] = {}
        for i, key in enumerate(design.keys):
            levels = dict(key.cell)
            if (key_level := levels.pop(text, None)) is None:
                continue
            # With every row set to this level, the column's mean is that of its other factors.
            remaining_key = ColumnKey(key.part, tuple(levels.items()))
            if remaining_key not in means:
                means[remaining_key] = _compute_imputed_total(equations, remaining_key) / equations.weight
            if key_level == reference:
                for level in other_levels:
                    multipliers[level][i] = -means[remaining_key]
            else:
                multipliers[key_level][i] = means[remaining_key]
        (name,) = factor.columns
        yield from (
            _Contrast(name, level_multipliers, level, reference) for level, level_multipliers in multipliers.items()
        )


def _compute_imputed_total(equations: NormalEquations, key: ColumnKey) -> float:
    statistics = equations.statistics
    missing_indicator = equations.statistics.spec.missing_indicators.get(key.part)
    if missing_indicator is None:
        return statistics.total(key)
    return (
        statistics.total(key)
        + statistics.total(ColumnKey(missing_indicator, key.cell)) * equations.design.fills[key.part]
    )
