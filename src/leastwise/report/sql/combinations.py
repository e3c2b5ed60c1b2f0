"""A linear combination of a model's shifted columns as SQL.

A database has only float64, in which the powers of a large number would cancel. So the powers of one base are expanded
about a central value, in exact fractions, and are then evaluated by Horner's rule.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from leastwise.design.columns import CodedTerm
from leastwise.design.keys import is_indicator
from leastwise.design.rows import MISSING_LEVEL
from leastwise.formula.categories import POOLED_LEVEL
from leastwise.formula.functions import MAX_OPERAND
from leastwise.formula.tree import Expr, get_literal
from leastwise.numerics.double_double import DoubleDouble
from leastwise.report.sql.dialects import render_float
from leastwise.report.sql.spline_expressions import render_spline_product
from leastwise.report.sql.values import CategorySql, ValueRenderer
from leastwise.sufficient_statistics.normal_equations import INTERCEPT, NormalEquations

_INTEGER_EXPONENTS = range(2, 33)
_MAX_NESTED_STEPS = 4  # of Horner's rule in one expression


class _Power(NamedTuple):
    base: Expr
    exponent: int

    @classmethod
    def from_expression(cls, expr: Expr) -> _Power:
        if expr.op == "^":
            base, exponent = expr.args
            if (constant := get_literal(exponent)) is not None and constant in _INTEGER_EXPONENTS:
                return cls(base, int(constant))
        return cls(expr, 1)


class _Polynomial(NamedTuple):
    constant: Fraction
    text: str  # SQL of the non-constant terms


@dataclass(frozen=True)
class LinearCombinationRenderer:
    equations: NormalEquations
    values: ValueRenderer
    _categories: dict[Expr, CategorySql] = field(default_factory=dict)

    def render_combination(self, weights: DoubleDouble, offset: float = 0.0, include_zeros: bool = False) -> str:
        """With `include_zeros`, also render columns whose weight is 0, so that their NULLs propagate."""
        equations, sizes = self.equations, self.equations.columns.sizes
        # Most weights of a relation are 0, and a wide model can have thousands of relations.
        nonzero = np.flatnonzero(weights.high).tolist()
        exact_weights = [Fraction()] * len(sizes)
        for index in nonzero:
            exact_weights[index] = Fraction(weights.high[index]) + Fraction(weights.low[index])
        magnitudes = np.abs(weights.high) * sizes
        is_significant = (magnitudes > 1e-17 * magnitudes.max(initial=0)) | ((sizes == 0) & (weights.high != 0))
        constant = Fraction(offset) - sum(
            exact_weights[index] * Fraction(equations.columns.shift[index]) for index in nonzero
        )
        if equations.intercept:
            constant += exact_weights[INTERCEPT]

        operands = []
        powers: dict[Expr, dict[int, int]] = {}  # for each base, the column of each exponent
        for term in equations.design.terms:
            if not include_zeros and not is_significant[term.columns].any():
                continue
            if term.shape.categories or term.splines:
                operands.append(self._render_term(term, weights.high, include_zeros))
            else:
                base, exponent = _Power.from_expression(term.shape.products[0])
                powers.setdefault(base, {})[exponent] = term.columns.start
        for base, columns in powers.items():
            polynomial = self._render_polynomial(base, columns, exact_weights)
            constant += polynomial.constant
            operands.append(polynomial.text)
        return self.values.bindings.join_operands([render_float(float(constant)), *operands], "+")

    def _render_polynomial(
        self, base: Expr, columns: Mapping[int, int], exact_weights: Sequence[Fraction]
    ) -> _Polynomial:
        design = self.equations.design
        lowest = min(columns)
        degree = max(columns)
        mean = self.equations.columns.means[columns[lowest]]
        centre = Fraction(float(f"{math.copysign(abs(mean) ** (1 / lowest), mean):.12g}"))
        coefficients = [Fraction()] * (degree + 1)
        for exponent, column in columns.items():
            for k in range(exponent + 1):
                coefficients[k] += exact_weights[column] * math.comb(exponent, k) * centre ** (exponent - k)

        constant, *middle, highest = coefficients
        centred_base = (
            f"({self.values.render_arithmetic(base, MAX_OPERAND ** (1 / degree))} - {render_float(float(centre))})"
        )
        text = f"{render_float(float(highest))} * {centred_base}"
        for step_count, coefficient in enumerate(reversed(middle), 1):
            if step_count % _MAX_NESTED_STEPS == 0:
                text = self.values.bindings.bind_expression(f"({text})")
            text = f"({render_float(float(coefficient))} + {text}) * {centred_base}"
        if design.fills and not is_indicator(base):
            filled = sum(
                exact_weights[column] * Fraction(design.fills[design.keys[column].part]) for column in columns.values()
            )
            text = self.values.render_imputation(base, render_float(float(filled - constant)), text)
        return _Polynomial(constant, text)

    def _render_term(self, term: CodedTerm, weights: np.ndarray, include_zeros: bool) -> str:
        design, spec = self.equations.design, self.equations.design.spec
        basis_sizes = [len(spec.expand_factor(term_factor)) for term_factor in term.splines]
        # An axis for each category, then for each spline. A reference level gets the weight 0.
        categories = list(zip(term.shape.categories, term.shape.contrasts, strict=True))
        sizes = [len(design.levels[factor.text]) - contrast for factor, contrast in categories]
        cells = weights[term.columns].reshape(len(term.shape.parts), *sizes[::-1]).T
        cells = np.pad(cells, [*((int(contrast), 0) for _, contrast in categories), (0, 0)])
        crossed_categories = [self._get_category(factor) for factor in term.shape.categories]
        text = self._render_cases(
            crossed_categories, term.splines, cells.reshape((*cells.shape[:-1], *basis_sizes)), include_zeros
        )
        if numeric_factors := [
            term_factor for term_factor in term.factors if term_factor not in (*term.splines, *term.shape.categories)
        ]:
            (product,) = spec.expand_products(numeric_factors)
            text = f"{text} * {self.values.render_arithmetic(product, MAX_OPERAND)}"
        if not design.fills or not term.shape.products:
            return text
        imputed = self._render_cases(
            crossed_categories, (), cells @ [design.fills[part] for part in term.shape.parts], include_zeros
        )
        return self.values.render_imputation(term.shape.products[0], imputed, text)

    def _get_category(self, factor: Expr) -> tuple[Expr, CategorySql]:
        if factor not in self._categories:
            reserved = (MISSING_LEVEL, POOLED_LEVEL) if factor.op == "pool" else (MISSING_LEVEL,)
            levels = [level for level in self.equations.design.levels[factor.text] if level not in reserved]
            operand, literals = self.values.render_category(factor, levels)
            self._categories[factor] = CategorySql(self.values.bindings.shorten_expression(operand), literals)
        return factor, self._categories[factor]

    def _render_cases(
        self,
        categories: Sequence[tuple[Expr, CategorySql]],
        splines: Sequence[Expr],
        weights: np.ndarray,
        include_zeros: bool,
    ) -> str:
        """Nest a CASE for each category. With `include_zeros`, an unseen level is NULL; otherwise it is 0."""
        zero = render_float(0)
        if not include_zeros and not weights.any():
            return zero
        if not categories:
            return render_spline_product(self.values, splines, weights)
        ((factor, (operand, literals)), *others), design = categories, self.equations.design
        sql_by_level = {
            level: self._render_cases(others, splines, level_weights, include_zeros)
            for level, level_weights in zip(design.levels[factor.text], weights, strict=True)
        }
        unseen = "NULL" if include_zeros else zero
        if design.shares:
            unseen = self._render_cases(
                others, splines, np.tensordot(design.shares[factor.text], weights, 1), include_zeros
            )
        when_missing = sql_by_level.pop(MISSING_LEVEL, unseen)
        otherwise = sql_by_level.pop(POOLED_LEVEL, unseen) if factor.op == "pool" else unseen
        branches = [
            (level_literal, value)
            for level, value in sql_by_level.items()
            if value != otherwise
            for level_literal in literals[level]
        ]
        if when_missing == otherwise:
            if not branches:
                return otherwise
            cases = [operand, *(f"WHEN {level_literal} THEN {value}" for level_literal, value in branches)]
        else:
            cases = [f"WHEN {operand} IS NULL THEN {when_missing}"]
            cases += [f"WHEN {operand} = {level_literal} THEN {value}" for level_literal, value in branches]
        return f"CASE {' '.join(cases)}{'' if otherwise == 'NULL' else f' ELSE {otherwise}'} END"
