"""Estimated marginal means of a category's levels and their pairwise contrasts, as in R's emmeans.

A level's mean is the model's prediction with numeric inputs at their means, averaged equally over the other categories.
"""

import math
from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis.averages import (
    build_averaging_matrix,
    compute_column_mean,
    compute_contrast_variances,
    estimate_contrasts,
)
from leastwise.design.keys import OFFSET, ONE, NumericComponent, Role
from leastwise.errors import LeastwiseError, require, require_choice
from leastwise.fitting.fit import FitResult
from leastwise.fitting.prediction import inverse_transform_target
from leastwise.fitting.statistics import compute_inference_columns
from leastwise.fitting.tables import build_nullable_table
from leastwise.formatting import quote_text, suggest_names
from leastwise.formula.evaluate import FITTED, Evaluator, invert_response
from leastwise.formula.terms import MAX_COLUMNS
from leastwise.formula.tree import Expr, make_column
from leastwise.numerics import tukey
from leastwise.numerics.double_double import to_float64
from leastwise.sources.names import casefold_name, deduplicate_names

MAX_PAIRS = 5_000


class _ReferenceGrid(NamedTuple):
    groups: dict[str, list[str]]  # for each column of `by`, its level in each group
    levels: Sequence[str]
    contrast_matrix: np.ndarray  # groups x levels x coefficients

    def add_group_labels(self, rows_per_group: int, **columns: object) -> pl.DataFrame:
        """Prepend the groups' levels to `columns`, which have `rows_per_group` rows for each group."""
        names = deduplicate_names([*columns, *self.groups])[len(columns) :]
        groups = {
            name: np.repeat(levels, rows_per_group).tolist()
            for name, levels in zip(names, self.groups.values(), strict=True)
        }
        return build_nullable_table(**groups, **columns)


def compute_marginal_means(fit: FitResult, name: str, by: Sequence[str], level: float, scale: str) -> pl.DataFrame:
    require_choice("scale", scale, ("model", "data"))
    require(
        not fit.design.spec.effects,
        "A mean needs the variance of the effects, which absorbing does not give. Use contrasts, which do not.",
    )
    grid, spec = _build_reference_grid(fit, name, by), fit.design.spec
    contrast_matrix = np.concatenate(grid.contrast_matrix)
    estimates = estimate_contrasts(fit.predictor, contrast_matrix) + _evaluate_at_means(fit).get(OFFSET, 0.0)
    results = compute_inference_columns(
        fit.inference, estimates, compute_contrast_variances(fit.inference, contrast_matrix), level
    )
    centres, std_errors, lower, upper = (results[key] for key in ("estimate", "std_error", "lower", "upper"))
    if scale == "data":
        evaluator = Evaluator({FITTED.value: centres}, spec.transform_state)
        std_errors = std_errors * np.abs(
            evaluator.compute_derivative(invert_response(spec.response).inverse_expr, FITTED.value)
        )
        centres, lower, upper = (inverse_transform_target(spec, values) for values in (centres, lower, upper))
    levels = list(grid.levels) * len(grid.contrast_matrix)
    return grid.add_group_labels(
        len(grid.levels), level=levels, mean=centres, std_error=std_errors, lower=lower, upper=upper
    )


def compute_pairwise_contrasts(fit: FitResult, name: str, by: Sequence[str], level: float) -> pl.DataFrame:
    """The p-values and intervals have Tukey's adjustment for all the pairs in a group."""
    grid, inference = _build_reference_grid(fit, name, by), fit.inference
    pair_count = len(grid.contrast_matrix) * math.comb(len(grid.levels), 2)
    require(pair_count, f"{quote_text(name)} has one level, so there is nothing to compare.")
    require(
        pair_count <= MAX_PAIRS, f"That makes {pair_count:,} pairs; the limit is {MAX_PAIRS:,}. Use means, or test."
    )
    first, second = np.array(list(combinations(range(len(grid.levels)), 2))).T
    differences = grid.contrast_matrix[:, first] - grid.contrast_matrix[:, second]
    contrast_matrix = np.concatenate(differences)
    results = compute_inference_columns(
        inference,
        estimate_contrasts(fit.predictor, contrast_matrix),
        compute_contrast_variances(inference, contrast_matrix),
        level,
    )

    if inference and inference.df_resid:
        is_estimable = ~np.isnan(results["estimate"]).reshape(-1, len(first))
        family_sizes = np.repeat([len({*first[mask], *second[mask]}) for mask in is_estimable], len(first))
        for size in set(family_sizes.tolist()) - {0, 2}:  # for two levels it is the t test
            in_family = family_sizes == size
            margin = (
                tukey.compute_critical_range(level, size, inference.df) / math.sqrt(2) * results["std_error"][in_family]
            )
            results["p"][in_family] = tukey.compute_tail_probability(
                math.sqrt(2) * np.abs(results["t"][in_family]), size, inference.df
            )
            results["lower"][in_family], results["upper"][in_family] = (
                results["estimate"][in_family] - margin,
                results["estimate"][in_family] + margin,
            )
    sides = {"level": first, "versus": second}
    level_columns = {
        side: [grid.levels[i] for i in indices] * len(grid.contrast_matrix) for side, indices in sides.items()
    }
    return grid.add_group_labels(len(first), **level_columns, **results)


def _build_reference_grid(fit: FitResult, name: str, by: Sequence[str]) -> _ReferenceGrid:
    factors = [_find_category(fit, category) for category in (*by, name)]
    require(len(set(factors)) == len(factors), "by must name other categories, each once.")
    levels = [fit.design.levels[factor.text] for factor in factors]
    mean_count = math.prod(map(len, levels))
    require(
        mean_count <= MAX_COLUMNS,
        f"That makes {mean_count:,} means; the limit is {MAX_COLUMNS:,}. Use fewer columns in by.",
    )

    level_indices = np.indices([len(factor_levels) for factor_levels in levels]).reshape(len(factors), mean_count)
    weights = {
        factor: indices[:, None] == np.arange(len(factor_levels))
        for factor, indices, factor_levels in zip(factors, level_indices, levels, strict=True)
    }
    contrast_matrix = build_averaging_matrix(fit.design, _evaluate_at_means(fit), weights)
    columns = [column for term in fit.design.terms if factors[-1] in term.factors for column in term.columns]
    if columns and fit.predictor.left_out[columns].all():
        raise LeastwiseError(f"{quote_text(name)} was left out as redundant, so its levels cannot be compared.")
    cells = list(product(*levels[:-1]))
    groups = {factor.columns[0]: [cell[i] for cell in cells] for i, factor in enumerate(factors[:-1])}
    return _ReferenceGrid(groups, levels[-1], contrast_matrix.reshape(len(cells), len(levels[-1]), -1))


def _find_category(fit: FitResult, name: str) -> Expr:
    spec = fit.design.spec
    require(isinstance(name, str), "Give a category by its column's name.")
    for normalize in (str, casefold_name):
        for factor in spec.categories.values():
            if normalize(name) in map(normalize, (*factor.columns, factor.label, factor.text)):
                return factor
    if name in spec.numeric_inputs:
        raise LeastwiseError(
            f"{quote_text(name)} is a number in this model. For its levels, fit C({make_column(name).text})."
        )
    category_names = [factor.columns[0] for factor in spec.categories.values()]
    hint = suggest_names(name, category_names, "categories") if category_names else "It has none."
    raise LeastwiseError(f"The model has no category {quote_text(name)}. {hint}")


def _evaluate_at_means(fit: FitResult) -> dict[NumericComponent, float]:
    spec = fit.design.spec
    evaluator = Evaluator(
        {name: np.array([compute_column_mean(fit, name)]) for name in spec.numeric_inputs}, spec.transform_state
    )
    components = {component: expr for component, expr in spec.parts.items() if component.role is not Role.GAP}
    return {ONE: 1.0} | {
        component: float(to_float64(evaluator.evaluate(expr))[0]) for component, expr in components.items()
    }
