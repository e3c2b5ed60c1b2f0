"""Splines as SQL. A weighted sum of one spline's basis functions is one cubic on each knot interval."""

from collections.abc import Sequence

import numpy as np

from leastwise.formula.functions import MAX_OPERAND
from leastwise.formula.splines import build_spline_basis
from leastwise.formula.tree import Expr
from leastwise.report.sql.dialects import join_expressions, render_float
from leastwise.report.sql.values import ValueRenderer


def render_spline_product(values: ValueRenderer, splines: Sequence[Expr], weights: np.ndarray) -> str:
    """Render a tensor product of spline bases. `weights` has an axis for each spline."""
    if not splines:
        return render_float(float(weights))
    first, *others = splines
    if not others:
        return _render_spline(values, first, weights)
    basis_weights = zip(np.eye(len(weights)), weights, strict=True)
    bind = values.bindings.bind_expression
    products = [
        f"{bind(_render_spline(values, first, unit_vector))} * {render_spline_product(values, others, other_weights)}"
        for unit_vector, other_weights in basis_weights
    ]
    return join_expressions(products, "+")


def _render_spline(values: ValueRenderer, spline: Expr, weights: np.ndarray) -> str:
    basis = build_spline_basis(values.spec.transform_state[spline.text])
    cubics, operand = basis.cubics, values.render_arithmetic(spline.args[0], MAX_OPERAND)
    operand = values.bindings.bind_expression(
        f"(({operand} - {render_float(basis.low)}) / {render_float(basis.width)})"
    )
    cases = []
    for start, end, coefficients in zip(cubics.x[:-1], cubics.x[1:], (cubics.c @ weights).T, strict=True):
        highest, *lower = np.trim_zeros(coefficients, "f") if coefficients.any() else [0.0]
        text = render_float(highest)
        for coefficient in lower:
            text = f"({text} * ({operand} - {render_float(start)}) + {render_float(coefficient)})"
        condition = f">= {render_float(start)}" if end == cubics.x[-1] else f"< {render_float(end)}"
        cases.append(f"WHEN {operand} {condition} THEN {text}")
    return f"CASE {' '.join(cases)} END"
